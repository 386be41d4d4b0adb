"""Set aside a model that cannot be restored or processed, so that the others on its partition continue.

A placeholder state stands in for it. The placeholder holds the model's alerts and receives no events. The model's last
checkpoint is retained, and each later owner of the partition tries to resume from it.
"""

import msgspec
from msgspec.structs import replace

from trimtab.errors import InputError
from trimtab.monitor import MonitorOutput
from trimtab.monitor.reconfigure import create_state
from trimtab.monitor.state import MonitorState
from trimtab.protocol.problems import Fault, Loss, ProblemCause
from trimtab.settings import Settings

_MAX_DETAIL_LENGTH = 500


class ModelFailure(msgspec.Struct, frozen=True):
    """Why a model was set aside."""

    cause: str  # A ProblemCause.
    summary: str
    is_resumable: bool = False  # Whether `restore_partition` has replaced the placeholder with the retained state.

    @classmethod
    def from_restore_error(cls, error: Exception, epoch: int) -> ModelFailure:
        detail = "a chunk is missing" if isinstance(error, KeyError) else type(error).__name__
        return cls(ProblemCause.DAMAGED_CHECKPOINT, f"Its checkpoint of epoch {epoch} cannot be read ({detail}).")

    @classmethod
    def from_processing_error(cls, error: Exception) -> ModelFailure:
        """An unexpected error's message may quote a record, so it goes only to the log."""
        if isinstance(error, InputError):
            return cls(ProblemCause.MODEL_FAILURE, f"Its input is invalid: {str(error)[:_MAX_DETAIL_LENGTH]}")
        summary = f"Its monitor raised {type(error).__name__}, and the worker's log has the traceback."
        return cls(ProblemCause.MODEL_FAILURE, summary)

    def build_fault(self, model: str, wall_time: float) -> Fault:
        summary = (
            f"The model is set aside: its events are skipped, and guards keep their last policy. {self.summary} Its "
            f"checkpoint is kept, and is tried again when a worker restarts. To discard it and start afresh, run "
            f"`trimtab model reset {model} --yes`."
        )
        return Fault(cause=self.cause, summary=summary, time=wall_time)

    def build_loss(self, wall_time: float) -> Loss:
        """Return the report that replaces the fault when the model resumes."""
        summary = "The model was set aside, and has resumed from its checkpoint. It lacks the events since then."
        return Loss(cause=self.cause, summary=summary, time=wall_time)


def create_placeholder_state(model: str, failed_state: MonitorState | None) -> MonitorState:
    """The placeholder has the default settings, since the model's own may have caused the failure."""
    state = create_state(model, Settings())
    if failed_state:
        state.alerts = replace(failed_state.alerts, pending_changes=[])
        state.problems = failed_state.problems
    return state


def merge_placeholder_state(retained_state: MonitorState, placeholder: MonitorState) -> MonitorState:
    """Return `retained_state` with what was published while the model was set aside."""
    return replace(
        retained_state,
        alerts=replace(placeholder.alerts, states=retained_state.alerts.states | placeholder.alerts.states),
        problems=placeholder.problems,
        policy_version=max(retained_state.policy_version, placeholder.policy_version),
    )


def resolve_all_alerts(state: MonitorState, explanation: str, wall_time: float) -> MonitorOutput:
    """Return the resolutions of a state that is about to be discarded."""
    now = state.schedule.now if state.schedule.event_count else wall_time
    for alert in state.alerts.get_firing_alerts():
        state.alerts.resolve_alert(alert.kind, alert.model_version, now, explanation)
    alerts, incident = state.alerts.take_changes(now)
    return MonitorOutput(alerts=alerts, incidents=[incident] if incident else [])

"""Execute operators' commands."""

from trimtab.alerts.tracker import describe_unknown_kinds
from trimtab.calibration.reference import WINDOW_ROW_COUNT
from trimtab.calibration.thresholds import compute_thresholds, copy_rule_thresholds
from trimtab.monitor.reference import accept_errors, accept_inputs, select_live_inputs, select_live_labels
from trimtab.monitor.state import MonitorState
from trimtab.protocol.blocks import Command
from trimtab.protocol.naming import is_excluded
from trimtab.status import COMMAND_SUCCEEDED

_MAX_RESULT_COUNT = 16


def execute_command(state: MonitorState, command: Command) -> None:
    """Store COMMAND_SUCCEEDED, or the cause of the failure, in `command_results`. A repeated id has no effect."""
    if command.id in state.command_results:
        return
    match command.action:
        case "accept_inputs" | "accept_inputs_and_errors":
            result = _accept_reference(state, with_errors=command.action == "accept_inputs_and_errors")
        case "pin" | "unpin":
            result = _set_pinned_policy(state, command)
        case "silence":
            result = _add_silences(state, command)
        case "end_silences":
            state.alerts.end_silences(lambda silence: not command.kinds or silence.kind in command.kinds)
            result = COMMAND_SUCCEEDED
        # A worker's shard executes these two itself, and passes on only those that it refuses.
        case "remove":
            result = "it is in the configuration of the worker that owns it, so it was not removed"
        case "reset":
            result = "it is not set aside, so it was not reset"
        case _:
            result = f"the command {command.action!r} is unsupported by this worker's release; upgrade the worker"
    state.command_results = dict([*state.command_results.items(), (command.id, result)][-_MAX_RESULT_COUNT:])


def _add_silences(state: MonitorState, command: Command) -> str:
    if problem := describe_unknown_kinds(silence.kind for silence in command.silences if silence.kind is not None):
        return problem
    state.alerts.add_silences(command.silences)
    return COMMAND_SUCCEEDED


def _accept_reference(state: MonitorState, *, with_errors: bool) -> str:
    """Both row counts are checked before anything changes."""
    if with_errors and (label_count := len(select_live_labels(state))) < WINDOW_ROW_COUNT:
        cause = "" if state.settings.adapt else ". With adapt = false, labels after the reference's are not retained"
        return f"too few labels have been seen to make a reference: {label_count} of {WINDOW_ROW_COUNT}{cause}"
    if (request_count := len(select_live_inputs(state))) < WINDOW_ROW_COUNT or not (context := state.get_context()):
        return f"too few requests have been seen to make a reference: {request_count} of {WINDOW_ROW_COUNT}"
    if with_errors:
        accept_errors(state, context)
    accept_inputs(state)
    return COMMAND_SUCCEEDED


def _set_pinned_policy(state: MonitorState, command: Command) -> str:
    published_versions = [
        (version, version.serving.published)
        for name, version in state.versions.items()
        if command.version in (None, name) and version.serving.published
    ]
    if not published_versions or not (context := state.get_context()):
        return "there is no policy for that version"
    if command.rollback and command.rollback.estimator.task != context.task_name:
        return f"that policy is for {command.rollback.estimator.task}"
    rollback_features = command.rollback.list_features() if command.rollback else []
    if any(is_excluded(name, state.settings.exclude_features) for name in rollback_features):
        return "that policy contains a feature that is now in exclude_features"
    for version, published in published_versions:
        if command.action == "unpin":
            version.pinned_bundle = version.pinned_thresholds = None
        else:
            current = version.pinned_bundle or published
            version.pinned_bundle = command.rollback or current
            thresholds = version.pinned_thresholds or compute_thresholds(
                context, version.calibrator, current.policy, is_pinned=True
            )
            if thresholds.score == "trimtab":
                policy = version.pinned_bundle.policy
                thresholds = copy_rule_thresholds(thresholds, policy.rule, policy.classes)
            version.pinned_thresholds = thresholds
        version.has_new_rows = True
    return COMMAND_SUCCEEDED

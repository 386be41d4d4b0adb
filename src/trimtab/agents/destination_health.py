"""Turn the notifiers' failures into metrics, and into problems of the models whose notifications are affected."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from trimtab.agents.problem_reporter import ProblemReporter
from trimtab.outputs.notifiers.http_delivery import DeliveryFailure
from trimtab.outputs.snapshots import DestinationSnapshot
from trimtab.protocol.problems import Fault, Loss, ProblemCause, Recovery
from trimtab.status import Incident

_MIN_FAULT_SECONDS = 10.0  # A shorter failure only delays a notification.


class DestinationHealth:
    """Other models get no problem, because each would then send an incident to every other destination."""

    def __init__(self, names: Iterable[str], reporter: ProblemReporter) -> None:
        self._reporter = reporter
        self._failing_since: dict[str, float] = {}
        self.snapshots = dict.fromkeys(names, DestinationSnapshot())  # Replaced, never mutated.

    def record_delivery(
        self, name: str, incidents: Sequence[Incident], failure: DeliveryFailure | None, now: float
    ) -> None:
        """Record the result of one request that describes `incidents`. `now` is in monotonic seconds."""
        is_retrying = bool(failure and not failure.is_permanent)
        previous = self.snapshots[name]
        snapshot = replace(
            previous,
            is_retrying=is_retrying,
            failure_count=previous.failure_count + bool(failure),
            dropped_count=previous.dropped_count + bool(failure and failure.is_permanent),
        )
        self.snapshots = self.snapshots | {name: snapshot}
        if not is_retrying:
            self._report_recovery(name)
        if failure is None:
            return
        description = f"The destination {name} {failure.description}"
        if failure.is_permanent:
            summary = f"{description}, so a notification was dropped. Check its URL, and that it accepts messages."
            for incident in incidents:  # The same incident is sent to Alertmanager repeatedly.
                loss_id = f"{name}/{incident.id}/{incident.state}/{incident.severity}"
                loss = Loss(cause=ProblemCause.DESTINATION, subject=name, summary=summary, id=loss_id)
                self._reporter.report_loss([incident.model], loss)
        elif now + failure.retry_after_seconds - self._failing_since.setdefault(name, now) >= _MIN_FAULT_SECONDS:
            summary = f"{description}. All notifications to it wait until it accepts them."
            fault = Fault(cause=ProblemCause.DESTINATION, subject=name, summary=summary)
            self._reporter.report_fault({incident.model for incident in incidents}, fault)

    def close(self) -> None:
        """End the open faults. The next configuration may not have these destinations."""
        for name in self.snapshots:
            self._report_recovery(name)

    def _report_recovery(self, name: str) -> None:
        self._failing_since.pop(name, None)
        self._reporter.report_recovery(Recovery(cause=ProblemCause.DESTINATION, subject=name))

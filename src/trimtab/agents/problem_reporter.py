"""Send problem reports from any part of a worker to the models' monitors, which may run on other workers."""

import logging
from collections.abc import Iterable
from math import inf
from threading import Lock
from time import time

from msgspec.structs import replace

from trimtab.agents.delivery import Message
from trimtab.columnar.table import encode_msgpack
from trimtab.protocol.blocks import Block
from trimtab.protocol.problems import Fault, Loss, ProblemReport, Recovery

logger = logging.getLogger("trimtab.worker")
_RENEWAL_INTERVAL_SECONDS = 30.0
_LEASE_SECONDS = 3 * _RENEWAL_INTERVAL_SECONDS  # The faults of a worker that has stopped end after this.


def build_report_message(block_topic: str, model: str, reports: list[ProblemReport]) -> Message:
    return Message(topic=block_topic, key=model.encode(), value=encode_msgpack(Block(1, model, problems=reports)))


class ProblemReporter:
    """Queues reports for the block topic, and renews the lease of each open fault. Any thread may call it."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._pending_reports: dict[str, list[ProblemReport]] = {}  # By model.
        self._open_faults: dict[tuple[str, str], dict[str, Fault]] = {}  # By cause and subject, and then by model.
        self._renewed_at = -inf

    def report_loss(self, models: Iterable[str], loss: Loss) -> None:
        logger.warning("%s", loss.summary)
        with self._lock:
            self._queue_report(models, replace(loss, time=time()))

    def report_fault(self, models: Iterable[str], fault: Fault) -> None:
        """Open `fault` for `models`, until `report_recovery` or this worker's exit. A repeated call sends nothing."""
        fault = replace(fault, lease_seconds=_LEASE_SECONDS, time=time())
        with self._lock:
            faults = self._open_faults.setdefault((fault.cause, fault.subject), {})
            new_faults = dict.fromkeys(models, fault)
            self._queue_report([model for model in new_faults if model not in faults], fault)
            faults |= new_faults

    def report_recovery(self, recovery: Recovery) -> None:
        """End the fault for every model that it was reported for. It sends nothing if the fault is not open."""
        with self._lock:
            self._queue_report(self._open_faults.pop((recovery.cause, recovery.subject), {}), recovery)

    def _queue_report(self, models: Iterable[str], report: ProblemReport) -> None:
        for model in models:
            self._pending_reports.setdefault(model, []).append(report)

    def take_messages(self, block_topic: str, now: float) -> list[Message]:
        """Remove and return the queued reports, with the renewals that are due at `now` (monotonic seconds)."""
        with self._lock:
            if now - self._renewed_at >= _RENEWAL_INTERVAL_SECONDS:
                self._renewed_at = now
                for faults in self._open_faults.values():
                    for model, fault in faults.items():
                        self._queue_report([model], fault)
            reports_by_model, self._pending_reports = self._pending_reports, {}
        return [build_report_message(block_topic, model, reports) for model, reports in reports_by_model.items()]

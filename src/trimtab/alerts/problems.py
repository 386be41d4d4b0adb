"""A model's open problems, which together are its `telemetry` alert."""

from itertools import islice
from math import inf

import msgspec

from trimtab.detection.findings import Finding, Findings, Resolution
from trimtab.protocol.problems import LOSS_TIMEOUT_SECONDS, Fault, Loss, ProblemReport, Recovery
from trimtab.status import Problem, Totals

_MAX_PROBLEM_COUNT = 50
_MAX_PROBLEMS_IN_SUMMARY = 3
_MAX_LOSS_ID_COUNT = 1_000
_MAX_CAUSE_LENGTH, _MAX_SUBJECT_LENGTH, _MAX_SUMMARY_LENGTH = 50, 300, 1_000


class _OpenProblem(msgspec.Struct):
    """It ends when `remaining_seconds` have elapsed or when event time reaches `expires_at`, whichever is first.

    Replay has only event time, and an idle worker has only elapsed time. Times are epoch seconds.
    """

    cause: str
    subject: str
    started_at: float
    summary: str = ""
    record_count: int = 0
    remaining_seconds: float = inf
    expires_at: float = inf


class ProblemTracker(msgspec.Struct):
    problems: dict[str, _OpenProblem] = {}  # By "cause/subject", oldest first.
    loss_record_counts: dict[str, int] = {}  # By the `id` of each recent loss.
    reported_at: float = 0.0  # The latest `time` of any report. It dates the alerts of a model that has no event yet.

    def apply_report(self, report: ProblemReport, now: float, totals: Totals) -> bool:
        """Return whether a problem began or ended. `now` is the monitor's time, or 0 before its first event."""
        cause, subject = str(report.cause)[:_MAX_CAUSE_LENGTH], report.subject[:_MAX_SUBJECT_LENGTH]
        key = f"{cause}/{subject}"
        if isinstance(report, Recovery):
            return self.problems.pop(key, None) is not None
        new_record_count = self._count_loss(report, totals) if isinstance(report, Loss) else 0
        if new_record_count is None:
            return False
        is_new, time = key not in self.problems, report.time or now
        self.reported_at = max(self.reported_at, report.time)
        problem = self.problems.setdefault(key, _OpenProblem(cause, subject, min(time, now) if now else time))
        problem.summary = report.summary[:_MAX_SUMMARY_LENGTH]
        problem.record_count += new_record_count
        if isinstance(report, Fault):
            problem.remaining_seconds, problem.expires_at = report.lease_seconds or inf, inf
        else:
            # A backlog's events are older than the report, so reading them does not use up the timeout.
            problem.remaining_seconds = LOSS_TIMEOUT_SECONDS
            problem.expires_at = max(time, now) + LOSS_TIMEOUT_SECONDS if time else inf
        if len(self.problems) > _MAX_PROBLEM_COUNT:
            del self.problems[min(self.problems, key=lambda key: self.problems[key].remaining_seconds)]
        return is_new

    def _count_loss(self, loss: Loss, totals: Totals) -> int | None:
        """Add `loss` to `totals`, and return its records that no earlier report had. Returns None for a duplicate."""
        loss_id = loss.id[:_MAX_SUBJECT_LENGTH]
        previous_count = self.loss_record_counts.get(loss_id)
        if previous_count is not None and loss.record_count <= previous_count:
            return None
        if loss_id:
            self.loss_record_counts[loss_id] = loss.record_count
        if len(self.loss_record_counts) > _MAX_LOSS_ID_COUNT:
            del self.loss_record_counts[next(iter(self.loss_record_counts))]
        new_record_count = loss.record_count - (previous_count or 0)
        totals.losses += previous_count is None
        totals.records_lost += new_record_count
        return new_record_count

    def advance_time(self, elapsed_seconds: float) -> None:
        for problem in self.problems.values():
            problem.remaining_seconds -= elapsed_seconds

    def evaluate_problems(self, now: float) -> Findings:
        """Remove the problems that have expired, and return the finding for the others."""
        self.problems = {
            key: problem
            for key, problem in self.problems.items()
            if problem.remaining_seconds > 0 and now < problem.expires_at
        }
        if not self.problems:
            return {"telemetry": Resolution("No problem remains, and the totals keep any loss.")}
        newest_problems = islice(reversed(self.problems.values()), _MAX_PROBLEMS_IN_SUMMARY)
        sentences = [_describe_problem(problem) for problem in newest_problems]
        if omitted_count := len(self.problems) - len(sentences):
            sentences.append(f"The status lists {omitted_count} more.")
        started_at = min(problem.started_at for problem in self.problems.values())
        return {"telemetry": Finding("warning", " ".join(sentences), started_at=started_at or None)}

    def list_problems(self) -> list[Problem]:
        return [
            Problem(problem.cause, problem.subject, _describe_problem(problem), problem.record_count)
            for problem in self.problems.values()
        ]


def _describe_problem(problem: _OpenProblem) -> str:
    return f"{problem.summary} Records lost: {problem.record_count:,}." if problem.record_count else problem.summary

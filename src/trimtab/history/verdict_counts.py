"""Count a range's verdicts by their source, and by the policy that gave them."""

import numpy as np

from trimtab.columnar.table import Array
from trimtab.protocol.blocks import NO_REASON_CODE, ServedVerdicts
from trimtab.protocol.verdict import IS_REJECTED, WOULD_REJECT
from trimtab.streams.join.history_join import JoinedRows


class VerdictCounts:
    def __init__(self) -> None:
        self.shadow_count = self.missing_count = 0
        self.applied_rejection_count = self.unapplied_rejection_count = 0
        self.has_served_verdicts = False
        self._policy_counts = [np.empty((2, 0), np.int64)]  # For each chunk: policy versions, and their row counts.

    def add_rows(self, rows: JoinedRows) -> None:
        served = rows.predictions.served or ServedVerdicts.create_empty(len(rows))
        is_served = served.reason != NO_REASON_CODE
        reasons = np.where(is_served, served.reason, rows.shadow_reason)
        is_applied = is_served & IS_REJECTED[reasons]
        self.has_served_verdicts |= bool(is_served.any())
        self.shadow_count += int((~is_served & (reasons != NO_REASON_CODE)).sum())
        self.missing_count += int((reasons == NO_REASON_CODE).sum())
        self.applied_rejection_count += int(is_applied.sum())
        self.unapplied_rejection_count += int((WOULD_REJECT[reasons] & ~is_applied).sum())
        policy_versions = np.where(is_served, served.policy_version, rows.shadow_policy_version)
        self._policy_counts.append(np.array(np.unique(policy_versions[policy_versions > 0], return_counts=True)))

    @property
    def is_shadow(self) -> bool:
        return not self.has_served_verdicts or self.unapplied_rejection_count > self.applied_rejection_count

    def count_by_policy(self) -> tuple[Array, Array]:
        """Return the versions of the policies that gave a verdict, in ascending order, and their request counts."""
        policy_versions, counts = np.hstack(self._policy_counts)
        unique_versions, inverse = np.unique(policy_versions, return_inverse=True)
        return unique_versions, np.bincount(inverse, counts).astype(np.int64)

    def list_notes(self) -> list[str]:
        notes = []
        if self.shadow_count:
            notes.append(
                f"{self.shadow_count:,} requests had no guard, so their verdicts are those that workers recorded in "
                "shadow mode. These have no interval or class set, so they are not part of the coverage."
            )
        if self.applied_rejection_count and self.unapplied_rejection_count:
            notes.append(
                f"{self.applied_rejection_count:,} rejections were applied. {self.unapplied_rejection_count:,} others "
                "were not, because of shadow mode or `observe`. The rejection rate and the risk count both."
            )
        if self.missing_count:
            notes.append(
                f"{self.missing_count:,} requests have no recorded verdict, because no worker has processed them yet "
                "or the record was deleted. The rates leave them out, and the metrics count them as accepted."
            )
        return notes

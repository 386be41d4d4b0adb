"""The policies that a version's guards hold, and the verdicts that they gave or would have given."""

import msgspec
import numpy as np

from trimtab.calibration.calibrator import sample_traffic_indices
from trimtab.calibration.context import ModelContext
from trimtab.calibration.rolling_set import RollingSet
from trimtab.columnar.table import pad_columns
from trimtab.estimators.estimator import Estimates
from trimtab.estimators.inputs import DISTANCE_INDEX
from trimtab.protocol.blocks import NO_REASON_CODE, ServedVerdicts
from trimtab.protocol.policy import POLICY_DELAY_SECONDS, PolicyBundle
from trimtab.protocol.verdict import IS_FLAGGED, REASON_CODES, Reason
from trimtab.scoring.block_evaluator import Requests, Verdicts, compute_uncertainties, compute_verdicts
from trimtab.scoring.rejection import RejectionCounters
from trimtab.streams.rows import Rows


class ServingState(msgspec.Struct):
    """A shadow verdict is the one that a guard would have given, with the policy that it would have held then."""

    published: PolicyBundle | None = None
    previous: PolicyBundle | None = None  # Applies for POLICY_DELAY_SECONDS after `published` was made.
    counters: RejectionCounters = msgspec.field(default_factory=RejectionCounters)
    request_count: int = 0
    flagged_count: int = 0
    guard_policy_version: int = 0  # The latest that a guard reported.
    has_guard: bool = False
    # Every policy from this version on has a score rule and gives class sets. 0 if the latest does not.
    first_score_policy_version: int = 0

    def publish_bundle(self, bundle: PolicyBundle) -> None:
        """A policy that is published before any request applies at once."""
        self.previous, self.published = self.published if self.request_count else bundle, bundle
        policy = bundle.policy
        if policy.score_rule and all(rule.min_class_probability is not None for rule in policy.resolve_rules()):
            self.first_score_policy_version = self.first_score_policy_version or policy.version
        else:
            self.first_score_policy_version = 0

    def has_guard_without_scores(self, served: ServedVerdicts) -> bool:
        """Return whether a guard applied the rule that `Policy.hide_rules` gives to an earlier release."""
        if not self.first_score_policy_version:
            return False
        is_scored = (served.policy_version >= self.first_score_policy_version) & (
            served.reason == REASON_CODES[Reason.TRUSTED]
        )
        return bool((is_scored & ~served.classes.get_present_mask()).any())

    def compute_shadow_verdicts(
        self, draft: PolicyBundle | None, requests: Requests, rows: Rows
    ) -> tuple[RollingSet, Verdicts]:
        """Fill in the verdict columns of `rows`, which are in time order.

        Returns the rows as scored by the calibrator's `draft`, and the verdicts.
        """
        estimates_by_id: dict[str, Estimates] = {}

        def get_estimates(bundle: PolicyBundle) -> Estimates:
            estimator, estimator_id = bundle.estimator, bundle.policy.estimator_id
            if estimator_id not in estimates_by_id:
                estimates_by_id[estimator_id] = requests.estimate_errors(estimator)
            return estimates_by_id[estimator_id]

        row_count, first_number = len(rows), self.request_count + 1
        arrival_time = self.published.policy.time + POLICY_DELAY_SECONDS if self.published else np.inf
        arrival_index = int(rows.time.searchsorted(arrival_time))
        chunks = []
        for bundle, start, stop in ((self.previous, 0, arrival_index), (self.published, arrival_index, row_count)):
            if start == stop:
                continue
            if bundle is None:
                chunks.append(Verdicts.create_empty(stop - start))
                continue
            chunk_requests = requests if stop - start == row_count else requests[start:stop]
            estimates = get_estimates(bundle)[start:stop]
            chunks.append(compute_verdicts(bundle, chunk_requests, estimates, self.counters, first_number + start))
        verdicts = Verdicts.concat(chunks)
        scored = RollingSet.from_unscored(rows)
        if draft:
            estimates, uncertainty = get_estimates(draft), verdicts.uncertainty
            # The "error" measure depends only on the estimator, so the verdicts' values serve if that is the draft's.
            if len(estimates_by_id) > 1 or draft.policy.measure != "error" or np.isnan(uncertainty).any():
                uncertainty = compute_uncertainties(draft, requests, estimates)[0].uncertainty
            scored, rows.is_uncovered = RollingSet(uncertainty, estimates.distance, rows), estimates.distance > 1
        rows.reason, rows.uncertainty = verdicts.reason, verdicts.uncertainty.astype(np.float32)
        rows.lower, rows.upper = verdicts.lower, verdicts.upper
        rows.class_set, rows.has_class_set = verdicts.class_set, verdicts.has_class_set
        self._assign_sequence_numbers(rows)
        return scored, verdicts

    def score_served_rows(
        self, context: ModelContext, draft: PolicyBundle | None, requests: Requests, rows: Rows
    ) -> RollingSet:
        """Replace `compute_shadow_verdicts` where guards gave every verdict: score only the calibrator's sample."""
        scored = RollingSet.from_unscored(rows)
        if draft:
            vectors, sample = requests.build_vectors(draft.estimator), sample_traffic_indices(context, len(rows))
            scored.distance, rows.is_uncovered = vectors[:, DISTANCE_INDEX], vectors[:, DISTANCE_INDEX] > 1
            estimates = draft.estimator.estimate_errors(vectors[sample], requests.time[sample])
            scored.score[sample] = compute_uncertainties(draft, requests[sample], estimates)[0].uncertainty
        self._assign_sequence_numbers(rows)
        return scored

    def apply_served_verdicts(self, context: ModelContext, rows: Rows, served: ServedVerdicts) -> None:
        """Overwrite shadow verdicts with served ones. A service without a guard reports no interval or class set."""
        rows.reason = np.where(served.reason != NO_REASON_CODE, served.reason, rows.reason)
        is_from_guard = served.get_guard_mask()
        rows.lower = np.where(is_from_guard, served.lower, rows.lower)
        rows.upper = np.where(is_from_guard, served.upper, rows.upper)
        if classes := context.schema.classes:
            served_sets = context.schema.decode_class_sets(served.classes)
            rows.class_set = np.where(is_from_guard[:, None], served_sets, pad_columns(rows.class_set, len(classes)))
            rows.has_class_set = np.where(is_from_guard, served.classes.get_present_mask(), rows.has_class_set)
        if is_from_guard.any():
            self.guard_policy_version, self.has_guard = int(served.policy_version[is_from_guard][-1]), True

    def count_flagged_rows(self, rows: Rows) -> None:
        """Fill in `rows.flagged_count`, the running count from which label rates are estimated."""
        running_count = IS_FLAGGED[rows.reason].cumsum()
        rows.flagged_count = self.flagged_count + running_count
        self.flagged_count += int(running_count[-1])

    def _assign_sequence_numbers(self, rows: Rows) -> None:
        rows.sequence_number = np.arange(self.request_count + 1, self.request_count + 1 + len(rows))
        self.request_count += len(rows)

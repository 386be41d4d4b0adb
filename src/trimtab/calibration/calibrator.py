"""One model version's calibration: its rolling sets, its error estimator, and the policy that follows from them."""

import msgspec
import numpy as np
from msgspec.structs import replace

from trimtab.calibration.class_history import ClassHistory, retain_rare_rows
from trimtab.calibration.context import ModelContext
from trimtab.calibration.draft_policy import build_draft_policy
from trimtab.calibration.fitting.fitter import MIN_LABEL_COUNT, EstimatorFitter
from trimtab.calibration.label_rates import compute_label_weights, estimate_label_rate_ratio
from trimtab.calibration.prediction_sets import get_set_method
from trimtab.calibration.reference import MIN_REFERENCE_ROWS, WINDOW_ROW_COUNT
from trimtab.calibration.refit_schedule import CHANGE_ERROR_RATIO, RefitSchedule, compute_error_ratio
from trimtab.calibration.rolling_set import RollingSet, create_empty_set
from trimtab.calibration.segments import Segments
from trimtab.calibration.tuner import RiskModel
from trimtab.columnar.table import Array, Index
from trimtab.estimators.estimator import Estimates, Estimator
from trimtab.protocol.policy import PolicyBundle
from trimtab.scoring.block_evaluator import compute_uncertainties
from trimtab.streams.rows import Rows, create_empty_rows, sample_evenly

_TRAFFIC_ROW_COUNT = 2_000
_LOW_TARGET_REJECTION = 0.02  # Below it, the threshold's quantile needs twice as many traffic rows.
_MIN_BATCHES_PER_SET = 8  # Larger batches are sampled, so that a rolling set spans some time at any traffic rate.


class Calibrator(RefitSchedule):
    """Takes a version's scored requests and labeled rows, and maintains `draft`, the policy to publish next."""

    labeled: RollingSet = msgspec.field(default_factory=create_empty_set)  # The calibration set.
    traffic: RollingSet = msgspec.field(default_factory=create_empty_set)  # Recent requests, labeled or not.
    # These inputs count as covered without labels from this version, until it has this many more labels.
    trusted_rows: Rows = msgspec.field(default_factory=create_empty_rows)
    trusted_labels_remaining: int = 0
    fitter: EstimatorFitter = msgspec.field(default_factory=EstimatorFitter)
    segments: Segments = msgspec.field(default_factory=Segments)
    draft: PolicyBundle | None = None
    label_rate_ratio: float = 1.0  # See `estimate_label_rate_ratio`.
    requests_since_tuning: int = 0  # Counts only the requests that were added to `traffic`.
    is_frozen: bool = False  # If `adapt` is false, the calibration set takes no more rows.
    degraded_classes: list[str] = msgspec.field(default_factory=list)  # Exempt from `max_class_rejection`.
    # Rows that `labeled` and `traffic` have evicted, of the classes that are rare in them.
    rare_labeled: RollingSet = msgspec.field(default_factory=create_empty_set)
    rare_traffic: RollingSet = msgspec.field(default_factory=create_empty_set)

    def trust_rows(self, rows: Rows, label_count: int = MIN_REFERENCE_ROWS) -> None:
        """Count the inputs of `rows` as covered until `label_count` more labels have arrived."""
        self.trusted_rows = rows[sample_evenly(len(rows), _TRAFFIC_ROW_COUNT)]
        self.trusted_labels_remaining, self.needs_refit = label_count, True
        if not len(self.traffic):
            self.traffic = RollingSet.from_unscored(self.trusted_rows)

    def add_traffic(self, context: ModelContext, scored: RollingSet) -> None:
        sample = scored[sample_traffic_indices(context, len(scored))]
        previous, capacity = self.traffic, _get_traffic_capacity(context)
        self.traffic = previous.append_rows(sample, capacity)
        if context.task.has_classes:
            evicted = previous.get_evicted_rows(sample, capacity)
            self.rare_traffic = retain_rare_rows(self.rare_traffic, evicted, self.traffic, by_label=False)
        self.requests_since_tuning += len(sample)

    def add_labels(self, context: ModelContext, rows: Rows) -> None:
        """Add newly labeled `rows`, or a sample of them, to the calibration set."""
        if not context.settings.adapt and (self.is_frozen or len(self.labeled) >= MIN_REFERENCE_ROWS):
            return
        rows = rows[sample_evenly(len(rows), context.capacity // _MIN_BATCHES_PER_SET)]
        # Conformal scores use the estimator that is current when the label arrives. With delayed labels, scores from
        # the estimator that served the request would correct again for errors that later refits have already learned.
        scored, estimates = self._score_rows(context, rows)
        scored.rows = _attach_estimates(rows, estimates) if estimates else rows
        previous, self.labeled = self.labeled, self.labeled.append_rows(scored, context.capacity)
        evicted = previous.get_evicted_rows(scored, context.capacity)
        self.fitter.long_term.add_rows(evicted.rows, self.compute_weights(evicted.rows))
        if context.task.has_classes:
            self.rare_labeled = retain_rare_rows(self.rare_labeled, evicted, self.labeled, by_label=True)
        self.count_labels(rows)
        self.trusted_labels_remaining -= len(rows)
        if self.trusted_labels_remaining <= 0 and len(self.trusted_rows):
            self.trusted_rows = create_empty_rows()

    def load_reference(self, context: ModelContext, rows: Rows) -> None:
        """Replace the calibration set with labeled reference `rows`, which were not served under any policy."""
        reference = RollingSet.from_unscored(rows)
        sample = sample_evenly(len(rows), context.capacity) if context.settings.adapt else slice(None)
        self.labeled, self.rare_labeled = reference[sample], create_empty_set()
        omitted = reference[np.delete(np.arange(len(rows)), sample)]
        self.fitter.clear_history()
        self.fitter.long_term.add_rows(omitted.rows, omitted.rows.weight)
        if context.task.has_classes:
            self.rare_labeled = retain_rare_rows(self.rare_labeled, omitted, self.labeled, by_label=True)
        self.labels_since_fit = len(self.labeled)
        self.needs_refit = self.is_frozen = True

    def compute_weights(self, rows: Rows) -> Array:
        """Return the number of requests that each labeled row represents."""
        return compute_label_weights(rows, self.label_rate_ratio)

    def get_class_history(self) -> ClassHistory:
        label_weights = self.compute_weights(self.rare_labeled.rows)
        return ClassHistory(self.rare_traffic, self.rare_labeled, label_weights, self.degraded_classes)

    def estimate_bad_share(self, context: ModelContext) -> float | None:
        """Estimate the share of bad predictions in the latest requests, from labeled rows with similar scores.

        An uncovered input counts as bad. Returns None if there are too few labels or requests.
        """
        has_score, latest = ~np.isnan(self.labeled.score), self.traffic[-2 * WINDOW_ROW_COUNT :]
        latest = latest[~np.isnan(latest.score) & (latest.rows.sequence_number > 0)]
        if not context.baseline or has_score.sum() < MIN_LABEL_COUNT or len(latest) < WINDOW_ROW_COUNT:
            return None
        risk_model = RiskModel(
            max_risk=1,
            scores=self.labeled.score[has_score],
            is_bad=context.baseline.find_bad_rows(self.labeled.rows)[has_score],
            weights=self.compute_weights(self.labeled.rows)[has_score],
        )
        return float(np.where(latest.distance > 1, 1, risk_model.predict_bad_probability(latest.score)).mean())

    def update_draft(self, context: ModelContext, now: float) -> None:
        """Refit the estimator if that is due, then recalibrate the rules. `now` is the event time in seconds."""
        if self._should_fit(context, now):
            self._refit_estimator(context, now)
        elif not context.settings.adapt:
            return
        if self.draft:
            weights, history = self.compute_weights(self.labeled.rows), self.get_class_history()
            policy = self.segments.tune_policy(
                context, self.draft.policy, self.traffic, self.labeled, weights, self.requests_since_tuning, history
            )
            self.draft, self.requests_since_tuning = replace(self.draft, policy=policy), 0

    def _should_fit(self, context: ModelContext, now: float) -> bool:
        if self.draft is None:
            return len(self.labeled) >= MIN_LABEL_COUNT or bool(len(self.trusted_rows))
        return self.is_refit_due(context, now, self.labeled.rows, self.label_rate_ratio, self.fitter.fit_count)

    def _score_rows(
        self, context: ModelContext, rows: Rows, held_out_errors: Array | None = None
    ) -> tuple[RollingSet, Estimates | None]:
        """Score `rows` with the draft. The estimates are None if its estimator has no components.

        Pass `held_out_errors` for rows that the estimator was fitted to. They replace its expected errors.
        """
        if self.draft is None or not len(rows):
            return RollingSet.from_unscored(rows), None
        estimator, requests = self.draft.estimator, context.schema.build_requests(rows)
        estimates = estimator.estimate_errors(requests.build_vectors(estimator))
        if held_out_errors is not None:
            estimates.expected_error = held_out_errors
        estimates = estimator.apply_weekly_profile(estimates, rows.time)
        verdicts, *_ = compute_uncertainties(self.draft, requests, estimates)
        return RollingSet(verdicts.uncertainty, estimates.distance, rows), estimates if estimator.components else None

    def _refit_estimator(self, context: ModelContext, now: float) -> None:
        """Fit a new estimator, and score the rolling sets with it."""
        rows = self.labeled.rows
        self.label_rate_ratio = estimate_label_rate_ratio(rows)
        weights = self.compute_weights(rows)
        previous_estimator = self.draft.estimator if self.draft and self.draft.estimator.components else None
        error_ratio = 1.0
        if previous_estimator:
            held_out = slice(max(len(rows) - self.labels_since_fit, 0), None)
            self.fitter.evaluate_estimator(context, previous_estimator, rows[held_out], weights[held_out])
            error_ratio = compute_error_ratio(context, rows[held_out], weights[held_out])
        elif context.settings.adapt and len(rows) >= MIN_LABEL_COUNT * 3 // 2:
            rows = self._backfill_estimates(context, rows, weights)
        elif len(rows) >= MIN_LABEL_COUNT and context.settings.adapt and self.draft:
            return  # Keep the draft until there are enough rows for `_backfill_estimates`.
        estimator, held_out_errors = self._fit_or_update(context, previous_estimator, rows, weights, error_ratio)
        if not estimator.centroids.radii and self.draft:  # Every cluster is bad now, so keep the previous ones.
            estimator = self.draft.estimator
        policy = build_draft_policy(context, estimator, rows if len(rows) else self.trusted_rows)
        if policy.measure in ("width", "relative_width"):  # The scores below then depend on the margins.
            self.segments.reset_forecasts()
            policy = self.segments.calibrate_policy(context, policy, rows, weights)
        self.draft = PolicyBundle(policy, estimator)
        self.labeled, estimates = self._score_rows(context, rows, held_out_errors)
        self.traffic, _ = self._score_rows(context, self.traffic.rows)
        if estimates:
            self.labeled.rows = get_set_method(context.task).update_stored_estimates(context, rows, estimates)
        self.rare_traffic, _ = self._score_rows(context, self.rare_traffic.rows)
        self.rare_labeled, estimates = self._score_rows(context, self.rare_labeled.rows)
        if estimates:  # The estimator was not fitted to these rows, so its estimates for them are held out.
            self.rare_labeled.rows = _attach_estimates(self.rare_labeled.rows, estimates)
        self.segments.select_segments(context, self.traffic.rows if len(self.traffic) >= len(rows) // 2 else rows)
        self.segments.reset_forecasts()
        self.record_fit(now)

    def _fit_or_update(
        self, context: ModelContext, previous: Estimator | None, rows: Rows, weights: Array, error_ratio: float
    ) -> tuple[Estimator, Array | None]:
        """Return `previous` with updated leaves, or a new estimator if that is due, and the held-out errors."""
        if previous and self.fitter.forest_fitter.fitted and not self.is_full_fit_due(len(rows), error_ratio):
            return self.fitter.fit_components(context, previous, rows, weights, self.labels_since_fit)
        self.labels_since_full_fit, has_changed = 0, error_ratio >= CHANGE_ERROR_RATIO
        return self.fitter.fit_estimator(context, rows, weights, self.trusted_rows, has_changed=has_changed)

    def _backfill_estimates(self, context: ModelContext, rows: Rows, weights: Array) -> Rows:
        """Return `rows`, with estimates for the later ones from an estimator that is fitted to the earlier ones.

        A conformal score needs an estimator that was not fitted to the row, and before the first fit there is none.
        """
        split = max(len(rows) - context.conformal_row_count, len(rows) // 2, MIN_LABEL_COUNT)
        estimator, _ = self.fitter.fit_estimator(context, rows[:split], weights[:split], self.trusted_rows)
        if not estimator.components:
            return rows
        self.fitter.evaluate_estimator(context, estimator, rows[split:], weights[split:])
        estimates = context.schema.build_requests(rows).estimate_errors(estimator)
        rows = _attach_estimates(rows, estimates)
        rows.expected_error[:split] = np.nan
        return rows


def sample_traffic_indices(context: ModelContext, row_count: int) -> Index:
    """Return the indices of the requests that `Calibrator.add_traffic` keeps from a batch of `row_count`."""
    return sample_evenly(row_count, _get_traffic_capacity(context) // _MIN_BATCHES_PER_SET)


def _get_traffic_capacity(context: ModelContext) -> int:
    needs_more_rows = context.settings.segments or context.settings.target_rejection < _LOW_TARGET_REJECTION
    return 2 * _TRAFFIC_ROW_COUNT if needs_more_rows else _TRAFFIC_ROW_COUNT


def _attach_estimates(rows: Rows, estimates: Estimates) -> Rows:
    return replace(
        rows,
        expected_error=estimates.expected_error.astype(np.float32),
        residual_low=estimates.residual_low.astype(np.float32),
        residual_high=estimates.residual_high.astype(np.float32),
    )

"""Build one version's part of the status record."""

import numpy as np

from trimtab.calibration.context import ModelContext
from trimtab.calibration.recent_rates import RECENT_ROW_COUNT, compute_recent_rates
from trimtab.calibration.risk_curve import compute_risk_curve
from trimtab.drift.decisions import compute_model_share
from trimtab.monitor.version import ModelVersion
from trimtab.protocol.verdict import IS_REJECTED, Reason
from trimtab.status import VersionStatus
from trimtab.streams.rows import Rows

OTHER_LABEL = "(other)"
_MAX_IMPORTANCE_FEATURES = 20
_MAX_DECISION_COUNT = 10


def build_version_status(context: ModelContext, version: ModelVersion, is_serving: bool) -> VersionStatus:
    calibrator, serving = version.calibrator, version.serving
    traffic_rows, labeled_rows = calibrator.traffic.rows, calibrator.labeled.rows
    weights = calibrator.compute_weights(labeled_rows)
    status = VersionStatus(
        predictions=serving.request_count,
        recent=compute_recent_rates(context, traffic_rows, labeled_rows, weights),
        guard_policy_version=serving.guard_policy_version,
        guarded=serving.has_guard,
        calibration_rows=len(labeled_rows),
        label_rate_ratio=calibrator.label_rate_ratio,
        estimated_bad_share=calibrator.estimate_bad_share(context),
        fallback=version.fallback_statistics.compute_value(context, calibrator.labeled, weights),
        serving=is_serving,
        importance=select_largest(version.detectors.importance.latest_weights, _MAX_IMPORTANCE_FEATURES),
    )
    if len(recent_rows := traffic_rows[np.flatnonzero(traffic_rows.sequence_number)[-RECENT_ROW_COUNT:]]):
        shares = np.bincount(recent_rows.reason, minlength=len(Reason))[: len(Reason)] / len(recent_rows)
        status.verdicts = dict(zip(map(str, Reason), shares.tolist(), strict=True))
        status.recent.model_share = compute_model_share(context, recent_rows)
        status.decisions = _compute_decision_shares(context, recent_rows)
    segments = calibrator.segments
    if bundle := serving.published:
        status.policy_version, status.threshold = (
            bundle.policy.version,
            bundle.policy.rule.resolve_thresholds().threshold,
        )
        status.reason, status.estimator = bundle.policy.reason, bundle.estimator.description
        if version.pinned_bundle or not context.settings.adapt:
            status.limit = "pinned" if version.pinned_bundle else "frozen"
        elif constrained := segments.get_most_constrained():
            status.limit = constrained[1].constraint
    if context.baseline:
        is_bad = context.baseline.find_bad_rows(labeled_rows)
        status.risk_curve = compute_risk_curve(
            calibrator.traffic, calibrator.labeled, is_bad, weights, calibrator.label_rate_ratio
        )
    if len(segments.by_name) > 1:
        splits = [segments.split_rows(context, rows) for rows in (traffic_rows, labeled_rows)]
        names = [name or OTHER_LABEL for name in segments.by_name]
        names = context.schema.format_categories(context.settings.segments or "", names)
        for name, (*_, traffic_index), (*_, labeled_index) in zip(names, *splits, strict=True):
            status.segments[name] = compute_recent_rates(
                context, traffic_rows[traffic_index], labeled_rows[labeled_index], weights[labeled_index]
            )
    return status


def select_largest(values: dict[str, float], max_count: int) -> dict[str, float]:
    """Return the `max_count` largest entries, in descending order and rounded for display."""
    return {name: round(value, 4) for name, value in sorted(values.items(), key=lambda item: -item[1])[:max_count]}


def _compute_decision_shares(context: ModelContext, rows: Rows) -> dict[str, float]:
    """Return shares by `decision`, or else by predicted class, or else by model against fallback."""
    has_decisions = not np.isnan(rows.decision).all()
    if not has_decisions and not context.task.has_classes:
        rejection_rate = float(IS_REJECTED[rows.reason].mean())
        return {"model": 1 - rejection_rate, "fallback": rejection_rate}
    decisions = context.schema.decode_outcomes(rows.decision if has_decisions else rows.prediction).to_classes()
    counts = [] if decisions.codes is None else np.bincount(decisions.codes[decisions.codes >= 0]).tolist()
    shares = {name: count / len(rows) for name, count in zip(decisions.categories, counts, strict=False) if count}
    largest_shares = select_largest(shares, _MAX_DECISION_COUNT)
    if other_share := sum(share for name, share in shares.items() if name not in largest_shares):
        largest_shares[OTHER_LABEL] = largest_shares.get(OTHER_LABEL, 0) + round(other_share, 4)
    return largest_shares

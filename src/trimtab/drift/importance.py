"""The alert `importance_drift`: different features determine a version's predictions."""

from collections.abc import Mapping
from typing import ClassVar, Self, override

import numpy as np
from msgspec.structs import asdict

from trimtab.calibration.context import ModelContext
from trimtab.calibration.policy_reason import format_percent
from trimtab.calibration.reference import WINDOW_ROW_COUNT
from trimtab.columnar.column import Column
from trimtab.detection.control_limits import compute_control_limits
from trimtab.detection.descriptions import describe_causes, rank_causes
from trimtab.detection.detector import Detector, ReferenceChange
from trimtab.detection.findings import Finding, Findings
from trimtab.detection.observations import VersionTrafficWindow
from trimtab.drift.surrogate import FeatureWeights, compute_surrogate_weights, normalize_weights
from trimtab.status import Cause, Severity
from trimtab.streams.rows import Rows, sample_evenly

_FIT_ROW_COUNT = 4 * WINDOW_ROW_COUNT
_MIN_BASELINE_FITS = 3
_MAX_BASELINE_FITS = 10
_MIN_DIVERGENCE = 0.25  # The total variation distance between two sets of weights.
_CRITICAL_DIVERGENCE = 0.5
_MIN_LEADING_WEIGHT = 0.25
_MIN_REPORTED_WEIGHT_CHANGE = 0.05
_MIN_EXPLAINING_SHIFT = 0.2  # Too small for `feature_drift`, but enough to change a feature's weight.


class ImportanceDriftDetector(Detector[VersionTrafficWindow]):
    """Compares feature weights with a baseline. They come from the service's attributions, or else a surrogate."""

    observation_type: ClassVar[type] = VersionTrafficWindow
    alert_kinds: ClassVar[tuple[str, ...]] = ("importance_drift",)

    baseline_weights: list[FeatureWeights] = []
    uses_attributions: bool = False  # The source of `baseline_weights`.
    latest_weights: FeatureWeights = {}
    attribution_sums: FeatureWeights = {}  # Absolute values, since the last fit.
    windows: list[Rows] = []  # Since the last fit.
    explained_features: list[str] = []  # The features whose drift explained the latest change of weights.
    # For a new version, the only features whose drift may explain a change. None allows all.
    explainable_features: list[str] | None = None

    @override
    def fit_reference(self, context: ModelContext, reference_rows: Rows, change: ReferenceChange) -> None:
        if change is ReferenceChange.ACCEPTED:  # The next windows form a new baseline.
            for name, default in asdict(type(self)()).items():
                setattr(self, name, default)
        elif change is ReferenceChange.LOADED and not self.uses_attributions:
            row_count = len(reference_rows)
            chunks = np.array_split(np.arange(row_count), max(row_count // _FIT_ROW_COUNT, 1))
            full_chunks = [chunk for chunk in chunks if len(chunk) >= _FIT_ROW_COUNT]
            fits = [compute_surrogate_weights(context, reference_rows[chunk]) for chunk in full_chunks]
            self.baseline_weights = [weights for weights in fits if weights]

    @override
    def create_successor(self, is_degraded: bool) -> Self:
        """A model such as a ranker influences its own inputs, so a new version can cause the drift that it sees.

        Drift therefore explains its changed weights only for features where it explained the previous version's.
        A replacement for a degraded version is expected to adapt to drift, so there any drift explains them.
        """
        return type(self)(
            baseline_weights=self.baseline_weights,
            uses_attributions=self.uses_attributions,
            explainable_features=None if is_degraded else self.explained_features,
        )

    def add_attributions(self, attributions: Mapping[str, Column]) -> None:
        sums = self.attribution_sums
        for feature, column in attributions.items():
            sums[feature] = sums.get(feature, 0) + float(np.nansum(np.abs(column.numbers)))

    @override
    def evaluate_observation(self, observation: VersionTrafficWindow) -> Findings:
        self.windows.append(observation.rows[sample_evenly(len(observation.rows), WINDOW_ROW_COUNT)])
        if len(self.windows) * WINDOW_ROW_COUNT < _FIT_ROW_COUNT:
            return {}
        rows, attribution_weights = Rows.concat(self.windows), normalize_weights(self.attribution_sums)
        self.windows, self.attribution_sums, self.explained_features = [], {}, []
        if bool(attribution_weights) != self.uses_attributions:
            self.baseline_weights, self.uses_attributions = [], bool(attribution_weights)
        self.latest_weights = attribution_weights or compute_surrogate_weights(observation.context, rows)
        if not self.latest_weights:
            return {"importance_drift": None}
        extends_baseline = observation.is_baseline_version and not observation.has_final_reference
        if extends_baseline or len(self.baseline_weights) < _MIN_BASELINE_FITS:
            self.baseline_weights = [*self.baseline_weights[: _MAX_BASELINE_FITS - 1], self.latest_weights]
        elif change := self._find_weight_change():
            return {"importance_drift": self._report_change(observation, *change, started_at=float(rows.time[0]))}
        self.explainable_features = None
        return {"importance_drift": None}

    def _find_weight_change(self) -> tuple[float, list[Cause]] | None:
        """Return the divergence and its causes, if it exceeds its limit or a leading feature's weight has doubled."""
        fits = *self.baseline_weights, self.latest_weights
        features = list(dict.fromkeys(feature for weights in fits for feature in weights))
        matrix = np.array([[weights.get(feature, 0) for feature in features] for weights in fits])
        baseline, current = matrix[:-1], matrix[-1]
        baseline_mean = baseline.mean(axis=0)
        baseline_divergences = np.abs(baseline - baseline_mean).sum(axis=1, keepdims=True) / 2
        divergence = float(np.abs(current - baseline_mean).sum() / 2)
        has_doubled = (current >= _MIN_LEADING_WEIGHT) & (current >= 2 * baseline_mean)
        has_doubled &= current > compute_control_limits(baseline, _MIN_LEADING_WEIGHT / 2)
        if divergence <= compute_control_limits(baseline_divergences, _MIN_DIVERGENCE)[0] and not has_doubled.any():
            return None
        causes = [
            Cause(
                feature,
                float(abs(new - old)),
                f"{feature} has {format_percent(new)} of the weight, had {format_percent(old)}",
            )
            for feature, new, old in zip(features, current, baseline_mean, strict=True)
            if abs(new - old) >= _MIN_REPORTED_WEIGHT_CHANGE
        ]
        return divergence, rank_causes(causes)

    def _report_change(
        self, observation: VersionTrafficWindow, divergence: float, causes: list[Cause], started_at: float
    ) -> Finding:
        explained = _list_drifted_features(observation) & {cause.feature for cause in causes}
        if self.explainable_features is not None:
            explained &= set(self.explainable_features)
        self.explained_features = sorted(explained)
        severity: Severity = "critical" if divergence > _CRITICAL_DIVERGENCE else "warning"
        if explained:
            severity, advice = "info", "The values of those features have changed too, which may explain it."
        elif self.explainable_features is None:
            advice = "The features' distributions are unchanged, so check for a new model or swapped columns."
        else:
            advice = "The change came with this version: roll it back, unless the change was intended."
        summary = f"Feature importance changed: {describe_causes(causes)}. {advice}"
        return Finding(severity, summary, causes, started_at)


def _list_drifted_features(observation: VersionTrafficWindow) -> set[str]:
    """Return the features that have drifted or have invalid values, either of which changes their weight."""
    alerts = [*map(observation.alerts.get_firing_alerts, ("feature_drift", "data_quality"))]
    shifts = observation.features.shifts if observation.features else {}
    alerted = {cause.feature for kind_alerts in alerts for alert in kind_alerts for cause in alert.causes}
    return alerted | {feature for feature, shift in shifts.items() if shift > _MIN_EXPLAINING_SHIFT}

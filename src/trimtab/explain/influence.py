"""Attribute a request's uncertainty to features by ablation: replace one at a time with its typical value."""

from collections.abc import Iterator

import msgspec
import numpy as np
from msgspec.structs import replace

from trimtab.columnar.column import Column
from trimtab.columnar.table import Array
from trimtab.detection.descriptions import get_source_feature
from trimtab.estimators.estimator import Estimator
from trimtab.protocol.blocks import Predictions
from trimtab.protocol.policy import PolicyBundle
from trimtab.scoring.block_evaluator import build_policy_requests, compute_uncertainties

type CellValue = float | str | None

_MIN_OUTLIER_DEVIATIONS = 3.0
_MIN_UNCERTAINTY_SHARE = 0.1  # A feature is reported if its typical value removes more of the uncertainty than this.
_MAX_INFLUENCE_COUNT = 5


class FeatureInfluence(msgspec.Struct, frozen=True, kw_only=True):
    feature: str
    value: CellValue
    typical: CellValue  # None for a feature of several columns, such as an embedding.
    deviations: float | None  # The value minus `typical`, divided by the feature's spread in the labeled rows.
    new_category: bool
    uncertainty_if_typical: float

    @property
    def is_outlier(self) -> bool:
        return self.new_category or abs(self.deviations or 0) >= _MIN_OUTLIER_DEVIATIONS


def get_first_value(column: Column | None) -> CellValue:
    if column is None or not column.get_present_mask()[0]:
        return None
    if column.codes is not None and column.codes[0] >= 0:
        return str(column.categories[column.codes[0]])
    return float(column.numbers[0])


def compute_influences(bundle: PolicyBundle, row: Predictions) -> list[FeatureInfluence]:
    """Return the features of `row` that are outliers, are missing or raise its uncertainty.

    Outliers come first. Within each group, the feature whose replacement lowers the uncertainty most comes first.
    """
    typical_values, scales = {}, {}
    for name, typical, scale in _iter_typical_values(bundle.estimator):
        typical_values[name], scales[name] = typical, scale
    features = list(dict.fromkeys(map(get_source_feature, typical_values)))
    uncertainty, *ablated_uncertainties = _score_ablations(bundle, row, features, typical_values)
    influences = []
    for feature, ablated_uncertainty in zip(features, ablated_uncertainties, strict=True):
        value, typical = get_first_value(row.features.get(feature)), typical_values.get(feature)
        deviations = None
        if isinstance(value, float) and isinstance(typical, float):
            deviations = (value - typical) * scales[feature]
        encoding = bundle.estimator.inputs.category_encodings.get(feature)
        influence = FeatureInfluence(
            feature=feature,
            value=value,
            typical=typical,
            deviations=deviations,
            new_category=bool(encoding and isinstance(value, str) and value not in encoding.values),
            uncertainty_if_typical=float(ablated_uncertainty),
        )
        is_missing = value is None and typical is not None
        raises_uncertainty = uncertainty - ablated_uncertainty > _MIN_UNCERTAINTY_SHARE * abs(uncertainty)
        if influence.is_outlier or is_missing or raises_uncertainty:
            influences.append(influence)
    influences.sort(key=lambda influence: (not influence.is_outlier, influence.uncertainty_if_typical))
    return influences[:_MAX_INFLUENCE_COUNT]


def _score_ablations(
    bundle: PolicyBundle, row: Predictions, features: list[str], typical_values: dict[str, CellValue]
) -> Array:
    """Return the uncertainty of `row`, followed by its uncertainty with each of `features` replaced in turn.

    `typical_values` is keyed by column. All columns of one feature are replaced together.
    """
    row_indices = {feature: index for index, feature in enumerate(features, 1)}
    ablations = row[np.zeros(len(features) + 1, int)]
    ablations = replace(ablations, features=dict(ablations.features))
    for name, typical in typical_values.items():
        actual = row.features.get(name) or Column.create_empty(1)
        is_replaced = np.arange(len(ablations)) == row_indices[get_source_feature(name)]
        ablations.features[name] = Column.concat([actual, Column.from_values([typical])])[is_replaced.astype(int)]
    requests = build_policy_requests(ablations, bundle.policy)
    estimates = requests.estimate_errors(bundle.estimator)
    verdicts, _, _ = compute_uncertainties(bundle, requests, estimates)
    return verdicts.uncertainty


def _iter_typical_values(estimator: Estimator) -> Iterator[tuple[str, CellValue, float]]:
    """Yield each column's name, its median or most frequent category, and the inverse of its spread (0 if none)."""
    inputs, centroids = estimator.inputs, estimator.centroids
    for name, scaled_median, scale in zip(
        inputs.numeric_features, centroids.imputed_values, centroids.scale, strict=False
    ):
        if scale:
            yield name, scaled_median / scale, scale
    if projected := inputs.projected_features:
        yield from zip(projected.names, projected.center, projected.scale, strict=True)
    for name, encoding in inputs.category_encodings.items():
        if encoding.values and name not in inputs.numeric_features:
            yield name, next(iter(encoding.values)), 0.0

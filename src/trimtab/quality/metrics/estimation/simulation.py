"""Compute a window's metrics repeatedly, with each missing label drawn from a label model."""

from collections.abc import Mapping
from copy import copy
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from trimtab.calibration.context import ModelContext
from trimtab.columnar.table import Array
from trimtab.quality.metrics.samples import Samples
from trimtab.quality.metrics.slices import compute_slice_table, group_versions
from trimtab.quality.metrics.statistics import divide_or_nan
from trimtab.quality.metrics.window import MetricWindow

DRAW_COUNT = 12


class LabelDraws(NamedTuple):
    samples: Samples  # Encoded, without labels.
    labels: Array  # Draws by rows.


class SimulatedMetrics(NamedTuple):
    """The arrays are slices by metrics. They are NaN where a metric is undefined in half of the draws or more."""

    slice_names: list[str]
    means: Array
    standard_deviations: Array


def draw_stratified_uniforms(row_count: int, rng: np.random.Generator) -> Array:
    """Return a Latin hypercube of draws by rows. Rows are independent, and the mean over draws has little noise."""
    strata = rng.permuted(np.tile(np.arange(DRAW_COUNT)[:, None], row_count), axis=0)
    return np.asarray(np.minimum((strata + rng.random(strata.shape)) / DRAW_COUNT, np.nextafter(1, 0)))


def simulate_metrics(
    context: ModelContext, window: MetricWindow, draws_by_version: Mapping[str, LabelDraws]
) -> dict[str, SimulatedMetrics]:
    """Return the metrics of each version in `draws_by_version`, and of all versions together if it has them all."""
    names: dict[str, list[str]] = {}
    values: dict[str, list[Array]] = {}
    for draw_index in range(DRAW_COUNT):
        versions = {}
        for name, (samples, labels) in draws_by_version.items():
            version = window.versions[name]
            # Statistics replace their arrays and never write into them, so a shallow copy is enough.
            versions[name] = replace(version, by_verdict=copy(version.by_verdict), by_segment=copy(version.by_segment))
            versions[name].add_samples(context, replace(samples, label=labels[draw_index]), len(window.segment_names))
        for name, parts in group_versions(replace(window, versions=versions)).items():
            if len(parts) in (1, len(window.versions)):
                table = compute_slice_table(context, parts, window.positive_class)
                names[name] = table.names
                values.setdefault(name, []).append(table.values)
    return {name: SimulatedMetrics(names[name], *_summarize_draws(np.array(values[name]))) for name in names}


def _summarize_draws(values: Array) -> tuple[Array, Array]:
    defined_counts = (~np.isnan(values)).sum(axis=0)
    defined_counts[2 * defined_counts <= len(values)] = 0
    means = divide_or_nan(np.nansum(values, axis=0), defined_counts)
    return means, np.sqrt(divide_or_nan(np.nansum((values - means) ** 2, axis=0), defined_counts - 1))

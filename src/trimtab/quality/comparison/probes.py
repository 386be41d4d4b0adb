"""Extreme requests. Adding one to the data shows how much a single request can change a metric."""

import numpy as np
from msgspec.structs import replace

from trimtab.calibration.context import ModelContext
from trimtab.columnar.table import Array
from trimtab.quality.metrics.samples import Samples

_LARGE_ERROR_RATIO = 5.0  # An error of this many times the mean is assumed possible, even if none has occurred.

type RequestSamples = tuple[Array, Samples]  # The result of `WeightedRequests.select_samples`.


def build_probes(context: ModelContext, versions: list[RequestSamples]) -> list[Samples]:
    """Return each version's row of each probe. Its weight is 0 if the probe does not involve that version."""
    all_samples = [samples for _, samples in versions]
    build_errors = _build_wrong_classes if context.task.has_classes else _build_large_errors
    predictions, labels = build_errors(context, all_samples)
    probes = []
    for version_index, samples in enumerate(all_samples):
        # Each error occurs once in version A alone, and once in version B alone.
        is_involved = np.repeat(np.arange(2) == version_index, len(labels))
        synthetic = replace(
            samples[np.zeros(len(is_involved), int)],
            prediction=np.tile(predictions, 2),
            label=np.tile(labels, 2),
            weight=samples.weight.max() * is_involved,
            model_uncertainty=np.zeros(len(is_involved), np.float32),
        )
        probes.append(synthetic)
    if context.task.has_classes:
        return probes
    return [Samples.concat(pair) for pair in zip(probes, _select_extreme_requests(versions), strict=True)]


def _build_wrong_classes(context: ModelContext, all_samples: list[Samples]) -> tuple[Array, Array]:
    """Return the predictions and labels of confusing the rarest class with the most frequent, in both directions."""
    counts = np.bincount(np.concatenate([samples.label for samples in all_samples]).astype(int))
    classes = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    pair = np.array([classes[0], classes[-1] if len(classes) > 1 else classes[0] == 0], float)
    return pair, pair[::-1]


def _build_large_errors(context: ModelContext, all_samples: list[Samples]) -> tuple[Array, Array]:
    mean_error = max(np.abs(samples.prediction - samples.label).mean() for samples in all_samples)
    label = all_samples[0].label.mean(keepdims=True)
    return label + _LARGE_ERROR_RATIO * mean_error, label


def _select_extreme_requests(versions: list[RequestSamples]) -> list[Samples]:
    """Return the requests with the largest weighted difference of the absolute errors, and of the squared errors."""
    differences = np.zeros((2, max(request_indices[-1] for request_indices, _ in versions) + 1))
    for sign, (request_indices, samples) in zip((-1, 1), versions, strict=True):
        errors = np.abs(samples.prediction - samples.label)
        differences[:, request_indices] += sign * samples.weight * np.array([errors, errors**2])
    extreme_indices, selections = np.abs(differences).argmax(axis=1), []
    for request_indices, samples in versions:
        positions = np.minimum(request_indices.searchsorted(extreme_indices), len(samples) - 1)
        is_involved = request_indices[positions] == extreme_indices
        selections.append(replace(samples[positions], weight=samples.weight[positions] * is_involved))
    return selections

"""Verdicts for a table of requests, from the block evaluator that a worker uses."""

from collections.abc import Iterable
from functools import cache
from itertools import islice, repeat
from typing import Any

import numpy as np

from trimtab.columnar.table import Array
from trimtab.guard.served_verdicts import build_class_set_column
from trimtab.protocol.blocks import Predictions, ServedVerdicts
from trimtab.protocol.policy import PolicyBundle
from trimtab.protocol.verdict import IS_REJECTED, NO_QUANTILES, Quantiles, Reason, Verdict
from trimtab.scoring.block_evaluator import Verdicts, build_policy_requests, compute_verdicts
from trimtab.scoring.row_evaluator import SharedCounters, convert_class_names

_REASONS_BY_CODE = np.array(list(Reason), object)


def compute_batch_verdicts(
    bundle: PolicyBundle, shared_counters: SharedCounters, table: Predictions, raw_predictions: list[Any]
) -> list[Verdict]:
    """Return a verdict for each row of `table`, and update `shared_counters` as `Guard.check` would.

    The verdicts are also stored in `table.served`. `raw_predictions` are the values that the service passed. A class
    set holds strings if its row's value is one.
    """
    classes = bundle.policy.classes
    requests = build_policy_requests(table, bundle.policy)
    estimates = requests.estimate_errors(bundle.estimator)
    with shared_counters.lock:
        last_sequence_number = next(islice(shared_counters.sequence_numbers, len(table) - 1, None))
        first_sequence_number = last_sequence_number - len(table) + 1
        verdicts = compute_verdicts(bundle, requests, estimates, shared_counters.counters, first_sequence_number)
    is_scored = ~np.isnan(verdicts.uncertainty)
    predicted_indices = requests.class_probabilities.predicted_index
    lower, upper = np.where(is_scored, verdicts.lower, np.nan), np.where(is_scored, verdicts.upper, np.nan)
    class_sets = _build_class_sets(classes, verdicts, predicted_indices, raw_predictions, is_scored)
    table.served = ServedVerdicts(
        verdicts.reason, lower, upper, build_class_set_column(class_sets), verdicts.policy_version
    )
    return list(
        map(
            Verdict,
            (~IS_REJECTED[verdicts.reason]).tolist(),
            _REASONS_BY_CODE[verdicts.reason].tolist(),
            _to_optional_floats(verdicts.uncertainty),
            _to_optional_floats(lower),
            _to_optional_floats(upper),
            class_sets,
            repeat(bundle.policy.version),
            _build_quantiles(verdicts, is_scored),
        )
    )


def _to_optional_floats(values: Array) -> Any:
    """Return `values` as a list, with None for NaN."""
    is_missing = np.isnan(values)
    return (np.where(is_missing, np.array(None), values) if is_missing.any() else values).tolist()


def _build_quantiles(verdicts: Verdicts, is_scored: Array) -> Iterable[Quantiles]:
    """Return each row's quantiles, without the levels that its segment has not calibrated."""
    if not verdicts.quantiles:
        return repeat(NO_QUANTILES)
    columns = [
        _to_optional_floats(np.where(is_scored, column.numbers, np.nan)) for column in verdicts.quantiles.values()
    ]
    return [
        frozendict({level: value for level, value in zip(verdicts.quantiles, row, strict=True) if value is not None})
        for row in zip(*columns, strict=True)
    ]


def _build_class_sets(
    classes: list[str], verdicts: Verdicts, predicted_indices: Array, raw_predictions: list[Any], is_scored: Array
) -> list[tuple[Any, ...] | None]:
    """Return each row's class set, with the predicted class first, or None if the row has no set."""
    if not verdicts.has_class_set.any():
        return [None] * len(verdicts)

    @cache
    def decode_class_set(membership_mask: bytes, predicted_index: int, is_string: bool) -> tuple[Any, ...]:
        class_indices = np.flatnonzero(np.frombuffer(membership_mask, bool)).tolist()
        class_indices.sort(key=predicted_index.__ne__)
        return convert_class_names("" if is_string else 0, tuple(classes[index] for index in class_indices))

    # As bytes, each row's mask can be a cache key.
    masks = np.ascontiguousarray(verdicts.class_set).view(f"V{len(classes)}").ravel().tolist()
    rows = zip(
        (verdicts.has_class_set & is_scored).tolist(), masks, predicted_indices.tolist(), raw_predictions, strict=True
    )
    return [
        decode_class_set(mask, predicted_index, isinstance(prediction, str)) if has_class_set else None
        for has_class_set, mask, predicted_index, prediction in rows
    ]

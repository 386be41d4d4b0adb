"""Summarize a model's decoded sample for `trimtab check`."""

from collections.abc import Iterator

import numpy as np

from trimtab.columnar.column import Column
from trimtab.columnar.values import format_number
from trimtab.config import ModelConfig
from trimtab.discovery.decoded_sample import DecodedSample
from trimtab.protocol.blocks import Predictions
from trimtab.streams.clock import format_timestamp
from trimtab.streams.inference.sample import SampleInference

_SECONDS_BY_UNIT = frozendict(d=86_400, h=3_600, min=60, s=1)
_MAX_SHOWN_PROBABILITY_COUNT = 4


def summarize_sample(
    model: ModelConfig, sample: DecodedSample, inference: SampleInference | None
) -> Iterator[tuple[str, str]]:
    """Yield the title and the text of each line."""
    for binding in model.build_bindings():
        topic_sample = sample.topics[binding.topic]
        row_count = topic_sample.row_counts[binding.role]
        scope = f"{'all' if topic_sample.is_complete else 'a sample of'} {topic_sample.record_count:,} records"
        yield binding.source_key, f"{row_count:,} from {binding.topic} ({binding.format_name}), in {scope}"
    if sample.response_count:
        matched_count = sample.response_count - sample.unmatched_response_count
        yield "paired", f"{matched_count:,} of {sample.response_count:,} responses match a request"
    if inference and (predictions := sample.predictions):
        yield "task", inference.task_summary
        yield "features", inference.feature_summary
        yield from (("note", note) for note in inference.notes)
        yield "latest", _format_prediction(predictions[predictions.time.argsort()[-1:]])
    if sample.labels and (joined := sample.join_labels()):
        joined_predictions, joined_labels = joined
        joined_count = len(joined_labels)
        label_count = len(np.unique(sample.labels.ids[sample.labels.label.get_present_mask()]))
        counts = f"{joined_count:,} of {label_count:,} labels ({joined_count / label_count:.0%})"
        yield "joined", f"{'' if sample.is_complete else 'at least '}{counts} match a prediction"
        median, p90 = map(_format_duration, np.quantile(joined_labels.time - joined_predictions.time, [0.5, 0.9]))
        yield "label delay", f"half come within {median}, and 90% within {p90}"


def _format_prediction(row: Predictions) -> str:
    """`row` is a table with one row."""
    columns = {
        "prediction": row.prediction,
        "version": row.version,
        "uncertainty": row.uncertainty,
        "decision": row.decision,
    }
    columns |= {f"p({name})": column for name, column in list(row.probabilities.items())[:_MAX_SHOWN_PROBABILITY_COUNT]}
    values = [
        f"{name} {value}"
        for name, column in columns.items()
        if column is not None and (value := _format_first_value(column))
    ]
    request_id = bytes(row.ids[0]).decode(errors="replace")
    return f"id {request_id} at {format_timestamp(row.time[0])[:19]}Z: {', '.join(values)}"


def _format_first_value(column: Column) -> str | None:
    if column.codes is not None and column.codes[0] >= 0:
        return column.categories[int(column.codes[0])]
    return None if np.isnan(number := column.numbers[0]) else format_number(float(f"{number:.6g}"))


def _format_duration(seconds: float) -> str:
    """Use the largest unit in which the value is at least 2."""
    unit = next((unit for unit, unit_seconds in _SECONDS_BY_UNIT.items() if abs(seconds) >= 2 * unit_seconds), "s")
    return f"{seconds / _SECONDS_BY_UNIT[unit]:.3g} {unit}"

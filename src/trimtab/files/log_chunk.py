"""Convert rows that were fetched from a loaded log file to a block's tables."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec.structs import replace

from trimtab.columnar.column import Column
from trimtab.columnar.hashing import MAX_EMBEDDING_WIDTH, project_vectors
from trimtab.columnar.table import Array
from trimtab.columnar.values import to_class_name, to_feature_name
from trimtab.errors import InputError
from trimtab.files.column_layout import ACCEPTED_NAME, ATTRIBUTION_PREFIX, FALLBACK_NAMES
from trimtab.protocol.blocks import MAX_CLASS_COUNT, NO_REASON_CODE, Fallbacks, Labels, Predictions, ServedVerdicts
from trimtab.protocol.events import (
    EMBEDDING_NAMES,
    build_optional_columns,
    build_text_column,
    encode_ids,
    to_class_probabilities,
)
from trimtab.protocol.probabilities import (
    MAX_PROBABILITY,
    MIN_PROBABILITY,
    SCALE_REQUIREMENT,
    rescale_probabilities,
)
from trimtab.protocol.verdict import REASON_CODES, Reason
from trimtab.streams.decoding.extraction import convert_columns_to_rows
from trimtab.streams.decoding.outcomes import derive_prediction, parse_container_text, parse_outcomes

OUTCOME_NAMES = ("prediction", "label", FALLBACK_NAMES[0])


class ProbabilityColumns(msgspec.Struct, frozen=True, kw_only=True):
    """How to read a file's probabilities."""

    class_by_column: dict[str, str] = {}
    positional_classes: list[str] = []  # The classes of the items of a list.
    has_score: bool = False  # Whether the column `probabilities` has one number for each row.
    score_class: str | None = None  # None if the score is the probability of each row's predicted class.
    known_classes: list[str] = []
    complement_class: str | None = None  # It has the rest of a single probability, which other classes would share.
    threshold_classes: list[str] | None = None  # See `derive_prediction`.


class FileSchema(msgspec.Struct, frozen=True, kw_only=True):
    path: Path
    column_names: list[str]  # The keys of `ColumnLayout.columns`.
    headers: dict[str, str]  # Each column's name in the file.
    feature_names: dict[str, str]  # For each column that is a feature, unless it is a probability.


class LogChunk:
    """Rows of a file.

    For the column `schema.column_names[i]`, `arrays` has its numbers as `number_{i}` (NaN for any other value), its
    strings as `text_{i}` and its embeddings as `vector_{i}`. An array is absent if the column has no such values.
    `row_number` counts from 1, and stands for the id and the time in a file without them.
    """

    def __init__(self, schema: FileSchema, arrays: dict[str, Any]) -> None:
        self._schema, self._arrays, self._row_count = schema, arrays, len(arrays["row_number"])
        self._column_indices = {name: index for index, name in enumerate(schema.column_names)}

    def get_column(self, name: str) -> Column | None:
        """Return None if the file has no such column."""
        if (index := self._column_indices.get(name)) is None:
            return None
        numeric_column = Column.from_numbers(np.asarray(self._arrays[f"number_{index}"], float))
        if f"text_{index}" not in self._arrays:
            return numeric_column
        column = (Column.from_outcomes if name in OUTCOME_NAMES else Column.from_values)(self._get_values("text", name))
        column.numbers = np.fmax(column.numbers, numeric_column.numbers)
        return column

    def get_outcomes(self, name: str, classes: Sequence[str]) -> Column | None:
        """Return the predictions or the labels. A list of probabilities becomes its most probable class."""
        return self._parse_outcomes(name, classes)[0]

    def get_scores(self) -> Column | None:
        """Return the column `probabilities` if it has single numbers, and None if it is absent or has lists."""
        column = self.get_column("probabilities")
        return None if column is None or self._parse_probability_lists(()) else column

    def build_labels(self, classes: Sequence[str]) -> Labels:
        labels = self.get_outcomes("label", classes) or Column.create_empty(self._row_count)
        return Labels(self._encode_ids(), self._get_timestamps(), labels)

    def build_fallbacks(self) -> Fallbacks | None:
        answers, costs = map(self._get_column_or_empty, FALLBACK_NAMES)
        if not (has_fallback := answers.get_present_mask() | costs.get_present_mask()).any():
            return None
        return Fallbacks(self._encode_ids(), answers, costs.numbers, Column(self._get_timestamps()))[has_fallback]

    def build_predictions(self, probability_columns: ProbabilityColumns) -> Predictions:
        prediction, implied_rows = self._parse_outcomes("prediction", probability_columns.positional_classes)
        probabilities = self._build_probabilities(probability_columns, prediction, implied_rows)
        if prediction is None or (implied_rows and all(implied_rows) and probability_columns.threshold_classes):
            prediction = Column.create_empty(self._row_count)  # A list of probabilities is not a logged class.
        self._validate_class_names(prediction, [*probabilities])
        if probabilities and not prediction.get_present_mask().all():
            classes = probability_columns.positional_classes or probability_columns.known_classes
            rows = _convert_to_rows(probabilities, slice(None))
            values = [derive_prediction(row, classes, probability_columns.threshold_classes) for row in rows]
            prediction = prediction.fill_missing(Column.from_outcomes(values))
        if probability_columns.complement_class is not None:
            probabilities[probability_columns.complement_class] = Column(1 - next(iter(probabilities.values())).numbers)
        predictions = Predictions(
            ids=self._encode_ids(),
            time=self._get_timestamps(),
            prediction=prediction,
            features={
                to_feature_name(feature_name): self._get_column_or_empty(name)
                for name, feature_name in self._schema.feature_names.items()
                if name not in probability_columns.class_by_column
            },
            probabilities=probabilities,
            uncertainty=self.get_column("uncertainty"),
            version=build_text_column(self._get_values("text", "model_version")),
            decision=self.get_column("decision"),
            attributions={
                to_feature_name(name.removeprefix(ATTRIBUTION_PREFIX)): self._get_column_or_empty(name)
                for name in self._column_indices
                if name.startswith(ATTRIBUTION_PREFIX)
            },
        )
        predictions.features |= self._project_embeddings()
        if accepted := self.get_column(ACCEPTED_NAME):
            reasons = [REASON_CODES[Reason.TRUSTED], REASON_CODES[Reason.UNCERTAIN]]
            codes = np.select([accepted.numbers == 1, accepted.numbers == 0], reasons, NO_REASON_CODE)
            predictions.served = replace(ServedVerdicts.create_empty(self._row_count), reason=codes.astype(np.uint8))
        return predictions

    def _validate_class_names(self, prediction: Column, probability_classes: list[str]) -> None:
        """Raise InputError if no predicted class is among several that have a probability."""
        if len(probability_classes) < 2 or (prediction.numbers % 1 > 0).any():  # A prediction may be a score.
            return
        if (predicted_classes := prediction.list_classes()) and set(predicted_classes).isdisjoint(probability_classes):
            raise InputError(
                f"{self._schema.path} predicts classes such as {predicted_classes[0]!r}, but its probabilities are of "
                f"classes such as {probability_classes[0]!r}. Set classes to the predicted names, in the order of a "
                "list of probabilities, or use --probability-column CLASS=NAME."
            )

    def _parse_outcomes(self, name: str, classes: Sequence[str]) -> tuple[Column | None, list[Any] | None]:
        """Return a column, and the probabilities that its lists hold. Raises InputError for any other long list."""
        column = self.get_column(name)
        try:
            outcomes, probability_rows = parse_outcomes(self._get_values("text", name), classes)
        except ValueError as error:
            header = self._schema.headers[name]
            json_hint = " If the file is one JSON object of columns, write one object for each row instead."
            raise InputError(
                f"{self._schema.path}: column {header!r}: {error}. "
                f"In `trimtab replay`, use --{name}-column '{header}[0]'."
                + (json_hint if self._arrays["row_number"].tolist() == [1] else "")
            ) from error
        if column is None or probability_rows is None:
            return column, None
        return Column.from_outcomes(outcomes).fill_missing(Column(column.numbers)), probability_rows

    def _parse_probability_lists(self, classes: Sequence[str]) -> list[Any]:
        """Return each row's probabilities by class, or an empty list if the column `probabilities` has no list."""
        values = map(parse_container_text, self._get_values("text", "probabilities"))
        rows = [value if isinstance(value, list | dict) else None for value in values]
        try:
            return [row and to_class_probabilities(row, classes) for row in rows] if any(rows) else []
        except ValueError as error:
            raise self._build_scale_error("probabilities", "a list that is not a probability vector") from error

    def _build_probabilities(
        self, columns: ProbabilityColumns, prediction: Column | None, implied_rows: list[Any] | None
    ) -> dict[str, Column]:
        if columns.has_score:
            (scores,) = self._read_rescaled_columns(["probabilities"])
            if columns.score_class is not None:
                return {columns.score_class: scores}
            names = (prediction or Column.create_empty(self._row_count)).to_classes()
            return {
                names.categories[code]: Column(np.where(names.codes == code, scores.numbers, np.nan))
                for code in ([] if names.codes is None else np.unique(names.codes).tolist()[:MAX_CLASS_COUNT])
                if code >= 0
            }
        if class_by_column := columns.class_by_column:
            return dict(zip(class_by_column.values(), self._read_rescaled_columns([*class_by_column]), strict=True))
        rows = self._parse_probability_lists(columns.positional_classes) or implied_rows or ()
        return build_optional_columns(rows, to_class_name, MAX_CLASS_COUNT)

    def _read_rescaled_columns(self, names: list[str]) -> list[Column]:
        """Convert percentages to probabilities. Raises InputError for any other scale."""
        columns = {name: self._get_column_or_empty(name) for name in names}
        for name, column in columns.items():
            if column.categories and np.isnan(column.numbers).all() and len(column.categories) > 1:
                raise self._build_scale_error(name, repr(column.categories[0]))
        matrix = np.array([column.numbers for column in columns.values()]).T
        is_out_of_range = (matrix < MIN_PROBABILITY) | (matrix > MAX_PROBABILITY)
        row_indices = np.flatnonzero(is_out_of_range.any(axis=1))
        for row_index, row in zip(row_indices.tolist(), _convert_to_rows(columns, row_indices), strict=True):
            try:
                rescaled_row = rescale_probabilities(row)
            except ValueError as error:
                name = names[is_out_of_range[row_index].argmax()]
                description = f"{row[name]:g} in data row {self._arrays['row_number'][row_index]}"
                raise self._build_scale_error(name, description) from error
            matrix[row_index] = [rescaled_row.get(name, np.nan) for name in names]
        return [*map(Column, matrix.T.copy())]

    def _build_scale_error(self, name: str, value_description: str) -> InputError:
        header = self._schema.headers[name]
        return InputError(f"{self._schema.path}: column {header!r} has {value_description}. {SCALE_REQUIREMENT}.")

    def _get_values(self, value_type: Literal["text", "vector"], name: str) -> list[Any]:
        """Return a column's strings or vectors, with None for a row that has none, or [] if `arrays` lacks them."""
        values = self._arrays.get(f"{value_type}_{self._column_indices.get(name)}")
        return [] if values is None else values.tolist()

    def _get_column_or_empty(self, name: str) -> Column:
        return self.get_column(name) or Column.create_empty(self._row_count)

    def _encode_ids(self) -> Array:
        has_ids = "id" in self._column_indices
        return encode_ids(self._get_values("text", "id") if has_ids else self._arrays["row_number"].tolist())

    def _get_timestamps(self) -> Array:
        timestamps = self.get_column("timestamp")
        return np.asarray(self._arrays["row_number"], float) if timestamps is None else timestamps.numbers

    def _project_embeddings(self) -> dict[str, Column]:
        """Return the embedding's random projection as features, or nothing if no row has an embedding."""
        vectors = self._get_values("vector", "embedding")
        widths = {len(vector) for vector in vectors if vector is not None}
        if not widths:
            return {}
        if len(widths) > 1 or max(widths) > MAX_EMBEDDING_WIDTH:
            raise InputError(
                f"{self._schema.path}: all embeddings must have the same length, at most {MAX_EMBEDDING_WIDTH}. "
                f"Their lengths are {sorted(widths)[:5]}."
            )
        missing_vector = np.full(widths.pop(), np.nan)
        matrix = np.array([missing_vector if vector is None else np.ma.filled(vector, np.nan) for vector in vectors])
        return dict(zip(EMBEDDING_NAMES, map(Column.from_numbers, project_vectors(matrix).T.copy()), strict=False))


def _convert_to_rows(columns: dict[str, Column], index: Array | slice) -> list[dict[str, float]]:
    return convert_columns_to_rows({name: column.numbers[index].tolist() for name, column in columns.items()})

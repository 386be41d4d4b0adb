"""The features, categories and classes seen in a model's traffic. Entries are only added, so stored rows stay valid."""

from collections.abc import Container, Iterable, Mapping, Sequence
from functools import partial
from itertools import compress

import msgspec
import numpy as np
from msgspec.structs import replace

from trimtab.columnar.column import Column
from trimtab.columnar.outcomes import CATEGORY_OUTCOME_UNIT
from trimtab.columnar.table import Array, pad_columns
from trimtab.columnar.values import has_trailing_zero, to_number
from trimtab.estimators.class_probabilities import ClassProbabilities
from trimtab.protocol.blocks import CLASS_SEPARATOR, MAX_CLASS_COUNT, MAX_FEATURE_COUNT, Predictions
from trimtab.protocol.naming import match_feature_name
from trimtab.protocol.policy import ScoreRule
from trimtab.scoring.block_evaluator import Requests
from trimtab.streams.feature_budget import FeatureBudget
from trimtab.streams.rows import Rows

MAX_CATEGORY_COUNT = 1_000
OVERFLOW_CATEGORY = "(other)"  # Replaces every category beyond the limit.
_MIN_FEATURE_SHARE = 0.02
_MAX_RARE_FEATURE_COUNT = 128
_HIDDEN_VALUE = "(hidden)"


class Vocabulary(msgspec.Struct):
    """An ordinal encoding of categories, in order of first occurrence."""

    codes: dict[str, int] = {}

    def encode_category(self, category: str, max_count: int = MAX_CATEGORY_COUNT) -> int:
        if category not in self.codes and len(self.codes) >= max_count:
            category = OVERFLOW_CATEGORY
        return self.codes.setdefault(category, len(self.codes))


class StoredColumn(msgspec.Struct):
    """One column of `Rows.features`. A feature with both numeric and text values has two."""

    name: str
    vocabulary: Vocabulary | None = None  # None for a numeric column.


class Schema(msgspec.Struct):
    """Converts between the named columns of a block and the float arrays of `Rows`."""

    stored_columns: list[StoredColumn] = []
    feature_has_values: dict[str, bool] = {}  # Every feature, in order, and whether it has ever had a value.
    outcome_vocabulary: Vocabulary = msgspec.field(default_factory=Vocabulary)
    classes: list[str] = []
    hidden_name_hashes: list[str] = []  # Of the setting `hide_values`.
    feature_budget: FeatureBudget = msgspec.field(default_factory=FeatureBudget)
    # `trimtab.streams.inference` sets the fields below.
    score_rule: ScoreRule | None = None  # Stored predictions are the classes that it gave.
    code_widths: dict[str, int] = {}  # The features whose numbers are categories. See `Column.to_categories`.
    time_features: dict[str, str] = {}  # Each with a description. They are stored, but are read as missing values.
    likely_codes: list[str] = []  # Numeric features that may belong in `categorical_features`.
    # `record_label_signs` sets it, from the labels of all versions. Until then, bounds and quantiles are clipped at 0.
    has_negative_label: bool = False

    def record_label_signs(self, rows: Rows) -> None:
        self.has_negative_label = self.has_negative_label or bool((rows.label < 0).any())

    def select_features[T: Predictions](self, predictions: T) -> T:
        """Return `predictions` with only the features that have a column or may get one, all in dense form."""
        return self.feature_budget.select_features(predictions, self.feature_has_values.keys())

    def encode_features(self, features: Mapping[str, Column], row_count: int) -> Array:
        """Add any new columns and categories, and return `features` as a float32 matrix."""
        features = {name: self._apply_feature_type(name, column) for name, column in features.items()}
        self._add_stored_columns(features)
        matrix = np.full((len(self.stored_columns), row_count), np.nan, np.float32)
        for index, stored in enumerate(self.stored_columns):
            if (column := features.get(stored.name)) is not None:
                vocabulary = stored.vocabulary
                matrix[index] = column.map_categories(vocabulary.encode_category) if vocabulary else column.numbers
        return np.ascontiguousarray(matrix.T)

    def _apply_feature_type(self, name: str, column: Column) -> Column:
        """Make each number a category if the feature holds codes. Otherwise a numeric string is only a number."""
        if name in self.code_widths:
            return column.to_categories(self.code_widths[name])
        return column if column.codes is None else replace(column.to_categories(None), numbers=column.numbers)

    def _add_stored_columns(self, features: Mapping[str, Column]) -> None:
        numeric_names = {stored.name for stored in self.stored_columns if stored.vocabulary is None}
        categorical_names = {stored.name for stored in self.stored_columns if stored.vocabulary is not None}
        for name, column in sorted(features.items()):  # Sorted, so that the order of keys changes no result.
            if name not in self.feature_has_values and len(self.feature_has_values) >= MAX_FEATURE_COUNT:
                continue
            has_category = np.False_ if column.codes is None else column.codes >= 0
            if name not in numeric_names and (~np.isnan(column.numbers) & ~has_category).any():
                self.stored_columns.append(StoredColumn(name))
                numeric_names.add(name)
            if name not in categorical_names and column.codes is not None and has_category.any():
                self.stored_columns.append(StoredColumn(name, Vocabulary()))
                categorical_names.add(name)
            self.feature_has_values[name] = name in numeric_names or name in categorical_names

    def get_feature_matrix(self, rows: Rows) -> Array:
        """Return the features of `rows`, with NaN for `time_features` and for columns that are newer than they are."""
        matrix = pad_columns(rows.features, len(self.stored_columns))
        if not self.time_features:
            return matrix
        return np.where([stored.name in self.time_features for stored in self.stored_columns], np.nan, matrix)

    def find_rare_features(self, rows: Rows) -> set[str]:
        """Return the features that too few of `rows` have to learn from, if there are enough to slow a fit."""
        if rows.features.shape[1] <= _MAX_RARE_FEATURE_COUNT:
            return set()
        is_frequent = (~np.isnan(rows.features)).sum(axis=0) >= _MIN_FEATURE_SHARE * len(rows)
        frequent_names = {stored.name for stored in compress(self.stored_columns, is_frequent)}
        rare_names = {stored.name for stored in self.stored_columns} - frequent_names
        return rare_names if len(rare_names) > _MAX_RARE_FEATURE_COUNT else set()

    def decode_features(
        self, rows: Rows, only_feature: str | None = None, skipped_names: Container[str] = ()
    ) -> dict[str, Column]:
        columns: dict[str, Column] = {}
        indices = [
            index
            for index, stored in enumerate(self.stored_columns)
            if only_feature in (None, stored.name) and stored.name not in skipped_names
        ]
        matrix, all_missing = self.get_feature_matrix(rows).T, np.full(len(rows), np.nan)
        selected = (matrix if len(indices) == len(matrix) else matrix[indices]).astype(float, "C")
        for index, values in zip(indices, selected, strict=True):
            stored = self.stored_columns[index]
            column = columns.setdefault(stored.name, Column(all_missing))
            if stored.vocabulary is None:
                column.numbers = values
            else:
                column.codes, column.categories = _to_codes(values), tuple(stored.vocabulary.codes)
                if stored.name in self.code_widths:
                    column.numbers = column.map_categories(to_number)
        return columns

    def has_hidden_values(self, feature: str) -> bool:
        return bool(self.hidden_name_hashes) and match_feature_name(feature, frozenset(self.hidden_name_hashes))

    def format_categories(self, feature: str, categories: Sequence[str]) -> list[str]:
        """Return `categories` as alerts, the status and metrics show them. Distinct categories stay distinct.

        A hidden category shows its order of first occurrence, since a hash of it could be reversed by trying values.
        One that has no code, such as a number, shows only its index in `categories`.
        """
        if not self.has_hidden_values(feature):
            return list(categories)
        vocabularies = (stored.vocabulary for stored in self.stored_columns if stored.name == feature)
        codes = next(filter(None, vocabularies), Vocabulary()).codes

        def format_category(index: int, category: str) -> str:
            if category in codes:
                return f"(hidden {codes[category] + 1})"
            return f"(hidden #{index})" if len(categories) > 1 else _HIDDEN_VALUE

        return [
            category if category == OVERFLOW_CATEGORY else format_category(index, category)
            for index, category in enumerate(categories)
        ]

    def format_category(self, feature: str, category: str) -> str:
        return self.format_categories(feature, [category])[0]

    def format_number(self, feature: str, number: float, digit_count: int) -> str:
        """Return a value of a numeric feature as alerts show it, with `digit_count` significant digits."""
        return _HIDDEN_VALUE if self.has_hidden_values(feature) else f"{number:.{digit_count}g}"

    def encode_outcomes(self, column: Column) -> Array:
        """Encode predictions, labels or decisions. "1.10" is a category only if the model has classes."""
        if column.codes is None:
            return column.numbers
        is_category = np.isnan(column.numbers)
        if not is_category.all():
            if self.classes:
                is_category |= column.map_categories(has_trailing_zero, 0) > 0
            column = replace(column, codes=np.where(is_category, column.codes, -1))
        codes = column.map_categories(partial(self.outcome_vocabulary.encode_category, max_count=MAX_CLASS_COUNT))
        return np.where(is_category, (codes + 1) * CATEGORY_OUTCOME_UNIT, column.numbers)

    def decode_outcomes(self, outcomes: Array) -> Column:
        is_category = outcomes >= CATEGORY_OUTCOME_UNIT
        if not is_category.any():
            return Column(outcomes)
        codes = _to_codes(np.where(is_category, np.round(outcomes / CATEGORY_OUTCOME_UNIT) - 1, np.nan))
        return Column(np.where(is_category, np.nan, outcomes), codes, tuple(self.outcome_vocabulary.codes))

    def add_classes(self, names: Iterable[str]) -> None:
        known_names = set(self.classes)
        if new_names := [name for name in dict.fromkeys(names) if name not in known_names]:
            # A new list, since published policies refer to the old one.
            self.classes = [*self.classes, *new_names][:MAX_CLASS_COUNT]

    def get_class_indices(self, outcomes: Array) -> Array:
        """Return each outcome's index in `classes`, or -1."""
        indices = {name: index for index, name in enumerate(self.classes)}
        names = self.decode_outcomes(outcomes).to_classes()
        return names.map_categories(lambda name: indices.get(name, -1), -1).astype(np.int32)

    def decode_class_sets(self, class_sets: Column) -> Array:
        """Convert class sets, as a guard sends them, to a boolean matrix of rows by classes."""
        masks = np.zeros((len(class_sets.categories) + 1, len(self.classes)), bool)  # The last is for code -1.
        for code, joined_names in enumerate(class_sets.categories):
            masks[code] = np.isin(self.classes, joined_names.split(CLASS_SEPARATOR))
        return masks[np.full(len(class_sets), -1) if class_sets.codes is None else class_sets.codes]

    def build_requests(self, rows: Rows) -> Requests:
        """Convert stored rows back to the form that estimators score."""
        class_probabilities = ClassProbabilities(
            self.get_class_indices(rows.prediction) if self.classes else np.full(len(rows), -1),
            rows.model_uncertainty.astype(float),
            pad_columns(rows.other_class_shares, len(self.classes)),
        )
        return Requests(
            ids=rows.ids,
            time=rows.time,
            prediction=self.decode_outcomes(rows.prediction),
            features=self.decode_features(rows),
            reported_uncertainty=rows.reported_uncertainty,
            class_probabilities=class_probabilities,
        )


def _to_codes(values: Array) -> Array:
    return np.where(np.isnan(values), -1, values).astype(np.int32)

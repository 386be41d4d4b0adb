"""Encode a request as the input vector that an estimator's components read.

The vector holds the numeric features, the projected features, the categorical features, and then the four entries
whose indices are defined here.
"""

from collections.abc import Callable, Mapping
from math import hypot, nan
from operator import itemgetter
from struct import Struct
from typing import Annotated, Any

import msgspec
import numpy as np

from trimtab.columnar.column import Column
from trimtab.columnar.hashing import PROJECTED_WIDTH, project_vectors
from trimtab.columnar.table import Array
from trimtab.columnar.values import (
    MAX_CATEGORY_LENGTH,
    MAX_MAGNITUDE,
    coerce_value,
    format_code,
    to_feature_name,
    to_number,
)
from trimtab.estimators.packed_features import FeaturePacker, Features, PackedFeatures

type EncodedRow = tuple[list[float], Array | None, bool, bool]

PREDICTION_INDEX = -4
MODEL_UNCERTAINTY_INDEX = -3  # One minus the probability of the predicted class.
REPORTED_UNCERTAINTY_INDEX = -2  # The `uncertainty` that the service passed.
DISTANCE_INDEX = -1
_TRAILING_INPUT_COUNT = 4
_MAX_STANDARDIZED_VALUE = MAX_MAGNITUDE / 1e3  # A projection sums thousands of them, and stays within MAX_MAGNITUDE.


class CategoryEncoding(msgspec.Struct, frozen=True):
    """The target encoding of one feature: each category maps to a number derived from its labeled errors."""

    values: dict[str, float]
    # Whether an unknown category makes a request novel. False for a feature in which rare categories are usual.
    is_closed_set: bool = msgspec.field(name="closed")
    # See `Column.to_categories`. None if the feature's numbers are quantities.
    code_width: Annotated[int, msgspec.Meta(ge=0, le=MAX_CATEGORY_LENGTH)] | None = None

    def encode_category(self, category: str) -> float:
        """Return infinity for an unknown category, to distinguish it from a missing value."""
        return self.values.get(category, np.inf)


class ProjectedFeatures(msgspec.Struct, frozen=True):
    """The numeric features that have no input of their own. They are standardized, then randomly projected."""

    names: list[str]
    center: list[float] = msgspec.field(name="centre")
    scale: list[float]

    def compile_packed_encoder(self, direct_count: int) -> Callable[[bytes], tuple[Array, bool]]:
        """Return a function from `PackedFeatures.numbers` to the numeric inputs, and whether none of them is NaN.

        The first `direct_count` numbers are inputs of their own, and the others belong to `names`.
        """
        center, scale = np.array(self.center), np.array(self.scale)
        project = project_vectors(np.diag(scale)).T.copy().dot
        # Below this squared norm, no value needs clipping.
        max_squared_norm = np.clip(_MAX_STANDARDIZED_VALUE / max(*self.scale, 1) - np.abs(center).max(), 0, None) ** 2
        frombuffer, vdot, concatenate = np.frombuffer, np.vdot, np.concatenate

        def encode_numbers(data: bytes) -> tuple[Array, bool]:
            numbers = frombuffer(data)
            if vdot(numbers, numbers) < max_squared_norm:
                return concatenate((numbers[:direct_count], project(numbers[direct_count:] - center))), True
            direct_numbers, other_numbers = np.split(Column.from_numbers(numbers).numbers, [direct_count])
            inputs = concatenate((direct_numbers, _standardize_and_project(other_numbers, center, scale)))
            return inputs, not np.isnan(direct_numbers).any()

        return encode_numbers


class InputEncoder(msgspec.Struct, frozen=True):
    """Encodes features. A missing value becomes NaN.

    A request is novel if it has an unknown category in a closed set, or has none of the features. A novel request is
    uncovered at any distance.
    """

    numeric_features: list[str] = msgspec.field(name="numbers")
    category_encodings: dict[str, CategoryEncoding] = msgspec.field(name="categories")  # By feature.
    class_encodings: dict[str, float] = msgspec.field(name="classes")  # The target encoding of the predicted class.
    projected_features: ProjectedFeatures | None = msgspec.field(default=None, name="spill")
    # If true, a request with none of the features is usual. It is not encoded otherwise, so older ids stay valid.
    allows_empty_rows: bool | msgspec.UnsetType = msgspec.UNSET

    @property
    def numeric_width(self) -> int:
        """The number of leading inputs that come from numeric features. Distances use only these."""
        projected_width = min(len(self.projected_features.names), PROJECTED_WIDTH) if self.projected_features else 0
        return len(self.numeric_features) + projected_width

    def encode_block(self, features: Mapping[str, Column], row_count: int) -> tuple[Array, Array]:
        """Return the input vectors, with NaN in the four trailing entries, and whether each row is novel."""
        feature_width = self.numeric_width + len(self.category_encodings)
        matrix = np.full((feature_width + _TRAILING_INPUT_COUNT, row_count), np.nan)  # One row for each input.
        missing_column = Column.create_empty(row_count)
        for input_index, name in enumerate(self.numeric_features):
            matrix[input_index] = features.get(name, missing_column).numbers
        if projected := self.projected_features:
            numbers = np.array([features.get(name, missing_column).numbers for name in projected.names]).T
            projection = _standardize_and_project(numbers, projected.center, projected.scale)
            matrix[len(self.numeric_features) : self.numeric_width] = projection.T
        is_novel = np.zeros(row_count, bool)
        for input_index, (name, encoding) in enumerate(self.category_encodings.items(), self.numeric_width):
            categories = features.get(name, missing_column).to_categories(encoding.code_width)
            values = categories.map_categories(encoding.encode_category)
            is_unknown = np.isinf(values)
            matrix[input_index] = np.where(is_unknown, np.nan, values)
            is_novel |= is_unknown & encoding.is_closed_set
        if feature_width and not self.allows_empty_rows:
            is_novel |= np.isnan(matrix[:feature_width]).all(axis=0)
        return matrix.T, is_novel

    def compile_feature_copier(self) -> Callable[[dict[Any, Any]], Features]:
        """Return a function that copies one request's features, to the form that the row encoder reads fastest."""
        if not self.projected_features:
            return dict.copy
        return FeaturePacker([*self.numeric_features, *self.projected_features.names]).copy_features

    def compile_row_encoder(self) -> Callable[[Features], EncodedRow]:
        """Return a function from one request's features to `(vector, array, is_complete, is_novel)`.

        `vector` lacks the four trailing entries. `array` is None, or holds its numeric inputs. `is_complete` means that
        none of those is NaN.
        """
        names, projected = self.numeric_features, self.projected_features
        get_values: Callable[[Any], Any] = (  # `itemgetter` returns a tuple only for two or more names.
            itemgetter(*names) if len(names) > 1 else lambda features: [features[name] for name in names]
        )
        float_struct = Struct(f"{len(names)}d")  # It converts every type of real number to a float, and no string.
        encodings = [
            (name, encoding.values, encoding.is_closed_set, encoding.code_width)
            for name, encoding in self.category_encodings.items()
        ]
        if projected:
            encode_packed = projected.compile_packed_encoder(len(names))
            center, scale = np.array(projected.center), np.array(projected.scale)

        def encode_row(features: Features) -> EncodedRow:
            if type(features) is PackedFeatures:
                array, is_complete = encode_packed(features.numbers)
                vector = array.tolist()
            else:
                array = None
                try:
                    numbers = get_values(features)
                    is_complete = hypot(*numbers) < MAX_MAGNITUDE  # It checks each value's type, size and finiteness.
                    if is_complete and type(sum(numbers, 0.0)) is not float:  # A float32 would lose precision.
                        numbers = float_struct.unpack(float_struct.pack(*numbers))
                    vector = [*numbers]
                except Exception:
                    is_complete = False
                if not (is_complete and names):
                    features = {
                        key if type(key) is str and len(key) <= MAX_CATEGORY_LENGTH else to_feature_name(key): value
                        for key, value in features.items()
                    }
                    vector = [to_number(features.get(name)) for name in names]
                    is_complete = (total := sum(vector)) == total
                if projected:
                    numbers = Column.from_values([*map(features.get, projected.names)]).numbers
                    vector += _standardize_and_project(numbers, center, scale).tolist()
            is_novel = False
            for name, values, is_closed_set, code_width in encodings:
                category = features.get(name)
                if type(category) is not str or category not in values:
                    number, category = coerce_value(category)
                    if code_width is not None and category is None and number == number:
                        category = format_code(number, code_width)
                    is_novel |= is_closed_set and category is not None and category not in values
                vector.append(values.get(category, nan))  # type: ignore[arg-type]
            if not (is_complete and names) and vector and not self.allows_empty_rows:
                is_novel |= all(value != value for value in vector)
            return vector, array, is_complete, is_novel

        return encode_row


def _standardize_and_project(numbers: Array, center: Array | list[float], scale: Array | list[float]) -> Array:
    """`numbers` is one row or a matrix of rows. A missing value is imputed as its feature's center."""
    standardized = (numbers - center) * scale
    standardized[np.isnan(standardized)] = 0
    limit = _MAX_STANDARDIZED_VALUE
    if standardized.ndim == 1:
        return project_vectors(standardized.clip(-limit, limit, out=standardized))
    if standardized.min(initial=0) > -limit and standardized.max(initial=0) < limit:
        return project_vectors(standardized)
    projection = project_vectors(standardized.clip(-limit, limit, out=standardized))
    # Two clipped values can cancel exactly, and the remainder then depends on the order of summation. Such rows are
    # projected one at a time, so that they equal the one-row result.
    for row_index in np.flatnonzero((np.abs(standardized) == limit).sum(axis=1) > 1).tolist():
        projection[row_index] = project_vectors(standardized[row_index].copy())
    return projection

"""The distance from an input to the regions that labels have covered."""

from collections.abc import Callable
from itertools import repeat
from math import dist, inf, sqrt
from operator import mul
from struct import Struct

import msgspec
import numpy as np
from numpy import frombuffer

from trimtab.columnar.table import Array

_MAX_OFFSET_COUNT = 16_000  # In one step of `compute_distances`. They fit in the CPU's cache.


class Centroids(msgspec.Struct, frozen=True):
    """Cluster centers, each with a radius. Distance is measured in radii, so an input above 1 is uncovered.

    With `whitening` the distance is Mahalanobis. Without it the distance is Euclidean, and omits missing values.
    """

    scale: list[float]
    # In scaled, and then whitened, coordinates. The largest cluster is first.
    centers: list[list[float]] = msgspec.field(name="centres")
    radii: list[float]
    whitening: list[list[float]] | None = None
    # In scaled coordinates. Whitening mixes the axes, so a missing value must be imputed first.
    imputed_values: list[float] = msgspec.field(default_factory=list, name="typical")

    def transform_points(self, numbers: Array) -> Array:
        """Convert numeric inputs to the coordinates of `centers`."""
        points: Array = numbers * self.scale
        if self.whitening is None:
            return points
        return np.asarray(np.where(np.isnan(points), self.imputed_values, points) @ np.array(self.whitening))

    def compute_distances(self, numbers: Array) -> Array:
        """Return the smallest distance to any center, in that center's radii, for each row of numeric inputs."""
        coordinates = self.transform_points(numbers).T
        centers, squared_radii = np.array(self.centers)[..., None], np.square(self.radii)[:, None]
        is_missing = np.isnan(coordinates)
        has_missing_values, min_squared_distances = is_missing.any(), np.full(len(numbers), np.inf)
        center_count = max(_MAX_OFFSET_COUNT // max(coordinates.size, 1), 1)  # A small block takes all in one step.
        for start in range(0, len(centers), center_count):
            offsets = coordinates - centers[start : start + center_count]
            if has_missing_values:
                np.copyto(offsets, 0.0, where=is_missing)
            squared_distances = np.einsum("cir,cir->cr", offsets, offsets) / squared_radii[start : start + center_count]
            np.minimum(min_squared_distances, squared_distances.min(axis=0), out=min_squared_distances)
        return np.asarray(np.sqrt(min_squared_distances))

    def compile_row_distance(self, early_stop_distance: float) -> Callable[[list[float], Array | None, bool], float]:
        """Return a function from `(vector, array, is_complete)`, as InputEncoder gives them, to the distance.

        The search returns the first distance below `early_stop_distance`, so 0 gives the exact minimum.
        The vector's categorical inputs are ignored.
        """
        scale, width = self.scale, len(self.scale)
        centers, inverse_radii = [*map(tuple, self.centers)], [1 / radius for radius in self.radii]
        clusters = list(zip(centers, inverse_radii, strict=True))
        is_exact = bool(clusters) and not early_stop_distance
        whiten_point = None if self.whitening is None else (np.array(self.whitening).T * scale).dot
        float_struct = Struct(f"{width}d")  # Faster than numpy's conversions from and to a list.
        pack_floats, unpack_floats = float_struct.pack, float_struct.unpack
        may_stop_early = bool(clusters and early_stop_distance) and not whiten_point
        scale_array, first_center = np.array(scale), np.array(centers[0] if centers else ())

        def compute_distance(vector: list[float], array: Array | None, is_complete: bool) -> float:
            if array is not None and may_stop_early:  # For a wide input, numpy is faster than the search below.
                offsets = array * scale_array - first_center
                if (distance := sqrt(offsets.dot(offsets)) * inverse_radii[0]) < early_stop_distance:
                    return distance
            if not whiten_point:
                point = tuple(map(mul, vector, scale))
            elif is_complete:
                point = unpack_floats(whiten_point(frombuffer(pack_floats(*vector[:width]))))
            else:
                point, is_complete = tuple(self.transform_points(np.array(vector[:width], float)).tolist()), True
            if is_complete and is_exact:
                return min(map(mul, map(dist, repeat(point), centers), inverse_radii))  # type: ignore[no-any-return]
            min_distance = inf
            for center, inverse_radius in clusters:
                distance = dist(point if is_complete else _impute_missing(point, center), center) * inverse_radius
                if distance < min_distance:
                    if distance < early_stop_distance:
                        return distance
                    min_distance = distance
            return min_distance

        return compute_distance


def _impute_missing(point: tuple[float, ...], center: tuple[float, ...]) -> list[float]:
    """Replace each NaN with the center's coordinate, so that it adds no distance."""
    return [value if value == value else center_value for value, center_value in zip(point, center, strict=True)]

"""Convert the features of queued requests, which may be dicts or packed, to columns."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from trimtab.columnar.column import Column
from trimtab.columnar.sparse import SparseColumns
from trimtab.columnar.table import Array, Table
from trimtab.columnar.values import to_feature_name
from trimtab.estimators.packed_features import FeaturePacker, Features, PackedFeatures
from trimtab.protocol.events import unpack_matrix
from trimtab.protocol.sparse_features import build_mixed_columns


class _FeatureTable(Table):
    row_indices: Array
    dense: dict[str, Column]
    sparse: SparseColumns | None


def build_queued_columns(rows: Sequence[Features]) -> tuple[dict[str, Column], SparseColumns | None]:
    """Return what `build_mixed_columns` would for the rows as dicts."""
    if PackedFeatures not in set(map(type, rows)):
        return build_mixed_columns(rows, to_feature_name)  # type: ignore[arg-type]
    indices_by_packer: dict[FeaturePacker | None, list[int]] = {}
    for index, row in enumerate(rows):
        indices_by_packer.setdefault(row.packer if type(row) is PackedFeatures else None, []).append(index)
    tables = [
        _FeatureTable(np.array(indices), *_build_group_columns(packer, [*map(rows.__getitem__, indices)]))
        for packer, indices in indices_by_packer.items()
    ]
    table = _FeatureTable.concat(tables)
    if len(tables) > 1:
        table = table[table.row_indices.argsort()]
    return table.dense, table.sparse


def _build_group_columns(
    packer: FeaturePacker | None, rows: list[Any]
) -> tuple[dict[str, Column], SparseColumns | None]:
    """`rows` are all from `packer`, or are all dicts if it is None."""
    if packer is None:
        return build_mixed_columns(rows, to_feature_name)
    matrix = unpack_matrix(map(attrgetter("numbers"), rows), len(packer.names))
    other_rows = [*map(attrgetter("other_features"), rows)]
    columns, sparse_columns = build_mixed_columns(other_rows, to_feature_name, len(packer.names))
    columns.update(zip(packer.names, map(Column, matrix), strict=True))
    ordered_columns = {name: columns[name] for name in map(to_feature_name, packer.key_order) if name in columns}
    return ordered_columns | columns, sparse_columns

import tracemalloc

import numpy as np
import pytest

from trimtab.columnar.column import Column
from trimtab.columnar.table import Array, Table, compact_tables, encode_msgpack

ROW_COUNT = 20_000


class ExampleTable(Table):
    key: Array
    matrix: Array
    constant: Array
    signed_zeros: Array
    names: Column


def build_table(row_count, seed=0):
    rng, signed_zeros = np.random.default_rng(seed), np.zeros(row_count)
    signed_zeros[row_count // 2] = -0.0
    names = Column(np.full(row_count, np.nan), rng.integers(2, size=row_count, dtype=np.int32), ("a", f"b{seed}"))
    return ExampleTable(
        rng.random(row_count), rng.random((row_count, 2)), np.full(row_count, np.nan), signed_zeros, names
    )


@pytest.mark.parametrize(
    "index",
    [slice(1, 3), np.array([3, -1, 3]), np.array([2, 0], np.int32), np.array([1], np.uint64), np.arange(5) % 2 == 0],
)
@pytest.mark.parametrize("order", "CF")
def test_table_selects_the_same_rows_as_numpy(index, order):
    table = build_table(5)
    table.matrix = np.asarray(table.matrix, order=order)
    selected = table[index]
    assert selected.key.tolist() == table.key[index].tolist()
    assert selected.matrix.tolist() == table.matrix[index].tolist()


def test_mask_of_another_length_raises_an_error():
    with pytest.raises(IndexError):
        build_table(5)[np.ones(4, bool)]


@pytest.mark.parametrize("indices", [None, np.arange(0, 2 * ROW_COUNT, 2)])
def test_compacted_table_equals_the_concatenation_and_stores_a_constant_once(indices):
    tables = [build_table(ROW_COUNT, seed) for seed in range(2)]
    expected = ExampleTable.concat(tables)[slice(None) if indices is None else indices]
    compacted = compact_tables(tables, indices)
    assert encode_msgpack(compacted) == encode_msgpack(expected)
    assert compacted.constant.strides == (0,)


def test_compaction_does_not_hold_two_copies_of_the_rows():
    tracemalloc.start()
    try:
        tables = [build_table(ROW_COUNT, seed) for seed in range(2)]
        for table in tables:
            table.names = None
        del table
        input_bytes, _ = tracemalloc.get_traced_memory()
        tracemalloc.reset_peak()
        compact_tables(tables)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 1.5 * input_bytes  # The largest column is 0.4 of the input.

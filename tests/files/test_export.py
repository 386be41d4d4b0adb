"""The table that `trimtab samples` writes, as CSV and as Parquet."""

import csv
import io

import duckdb
import numpy as np
import pytest

from trimtab.columnar.column import Column
from trimtab.columnar.sparse import SparseColumns
from trimtab.errors import InputError
from trimtab.files.csv_export import write_csv_table
from trimtab.files.export_table import ExportTable
from trimtab.files.parquet_export import write_parquet_table
from trimtab.files.reference import read_reference
from trimtab.protocol.blocks import Predictions
from trimtab.protocol.events import encode_ids
from trimtab.settings import Settings

TIME = 1_772_444_700.123456


def build_chunk(ids, labels, **features):
    columns = {name: Column.from_values(values) for name, values in features.items()}
    predictions = Predictions(encode_ids(ids), np.full(len(ids), TIME), Column(np.full(len(ids), 0.1 + 0.2)), columns)
    return predictions, Column.from_outcomes(labels)


@pytest.fixture
def table():
    """Its second chunk lacks some columns, adds others, and has text in a column that was numeric."""
    first = build_chunk(["007", "=a"], [1, None], mixed=[1.5, None], flag=[True, None], code=["0042", "=1+1"])
    second = build_chunk(["é"], [2.5], mixed=["x"], label=[3], **{'a"b': [None]})
    second[0].sparse_features = SparseColumns.from_rows([{"rare": 4}], {"rare": "rare"})
    return ExportTable(lambda: [first, second], with_labels=True)


def test_parquet_has_exact_typed_values_and_nulls(table, tmp_path):
    write_parquet_table(path := tmp_path / "it's.parquet", table)
    with duckdb.connect() as database:
        rows = database.read_parquet(str(path)).select("* REPLACE (epoch_us(timestamp) AS timestamp)")
        columns = dict(zip(rows.columns, zip(*rows.fetchall(), strict=True), strict=True))
    assert columns == {
        "id": ("007", "=a", "é"),
        "timestamp": (1_772_444_700_123_456,) * 3,
        "mixed": ("1.5", None, "x"),
        "flag": (True, None, None),
        "code": ("0042", "=1+1", None),
        "features.label": (None, None, 3.0),
        'a"b': (None, None, None),
        "rare": (None, None, 4.0),
        "prediction": (0.1 + 0.2,) * 3,
        "label": (1.0, None, 2.5),
    }
    assert columns["flag"][0] is True
    predictions, labels = read_reference(path, Settings())
    assert (predictions.features["label"].numbers[2], labels.numbers[2]) == (3, 2.5)


def test_csv_has_one_header_for_all_chunks_and_escapes_formulas(table):
    write_csv_table(file := io.StringIO(), table)
    timestamp = "2026-03-02T09:45:00.123456Z"
    assert list(csv.reader(io.StringIO(file.getvalue()))) == [
        ["id", "timestamp", "mixed", "flag", "code", "features.label", 'a"b', "rare", "prediction", "label"],
        ["007", timestamp, "1.5", "true", "0042", "", "", "", "0.3", "1"],
        ["'=a", timestamp, "", "", "'=1+1", "", "", "", "0.3", ""],
        ["é", timestamp, "x", "", "", "3", "", "4", "0.3", "2.5"],
    ]


@pytest.mark.parametrize("row_count", [0, 4_001])
def test_parquet_has_every_batch_in_order(row_count, tmp_path):
    chunk = build_chunk([str(index) for index in range(row_count)], range(row_count))
    write_parquet_table(path := tmp_path / "rows.parquet", ExportTable(lambda: [chunk], with_labels=True))
    with duckdb.connect() as database:
        rows = database.read_parquet(str(path)).select("id, label").fetchall()
    assert rows == [(str(index), index) for index in range(row_count)]


def test_parquet_refuses_names_that_duckdb_would_rename(tmp_path):
    chunk = build_chunk(["a"], [1], km=[1], KM=[2])
    with pytest.raises(InputError, match=r"differ only in letter case.*'km', 'KM'"):
        write_parquet_table(tmp_path / "rows.parquet", ExportTable(lambda: [chunk], with_labels=True))

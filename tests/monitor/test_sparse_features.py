"""Events that each have a few of many feature names."""

import json

import numpy as np
import pytest
from msgspec.structs import replace
from producers.messages import Message
from support.traffic import START_TIMESTAMP

from trimtab.columnar.column import Column
from trimtab.columnar.table import encode_msgpack
from trimtab.config import parse_config
from trimtab.explain.lookup import build_trace
from trimtab.guard.local import LocalGuard
from trimtab.monitor import Monitor
from trimtab.protocol.blocks import Block, Predictions, decode_block, encode_block
from trimtab.protocol.events import build_columns
from trimtab.protocol.naming import apply_naming
from trimtab.protocol.sparse_features import expand_features
from trimtab.settings import Settings
from trimtab.streams.decoding.decoders import ModelDecoder
from trimtab.streams.decoding.documents import parse_documents
from trimtab.streams.join.fingerprints import hash_predictions

NAME_COUNT, VALUES_PER_ROW = 2_000, 6


def generate_features(row_count, values=(0.0, -1.5, 7, "red", "blue", True, None)):
    rng = np.random.default_rng(0)
    return [
        {f"f{name}": values[rng.integers(len(values))] for name in rng.integers(NAME_COUNT, size=VALUES_PER_ROW)}
        for _ in range(row_count)
    ]


def decode_features(rows, first_index=0):
    events = [
        {"id": index, "timestamp": START_TIMESTAMP + index, "prediction": index % 7 + 0.5, "features": row}
        for index, row in enumerate(rows, first_index)
    ]
    model = parse_config({"models": {"m": {"predictions": {"topic": "p"}}}}, None).models["m"]
    records = [Message("p", 0, json.dumps(event).encode()) for event in events]
    decoder = ModelDecoder("m", model.build_bindings(), model.build_naming([]))
    return decoder.decode_documents(*parse_documents("p", records, "json", None)).block


def list_values(columns):
    """Return each value as its row, its feature, its number or None, and its category or None."""
    return {
        (index, name, None if np.isnan(number) else number, column.categories[code] if code >= 0 else None)
        for name, column in columns.items()
        for index in np.flatnonzero(column.get_present_mask()).tolist()
        for number, code in [(column.numbers[index], -1 if column.codes is None else column.codes[index])]
    }


def test_sparse_table_equals_the_dense_one_after_slicing_merging_and_encoding():
    rows = [row | {"always": 1.5} for row in generate_features(300)]
    sparse = decode_features(rows).predictions
    dense = replace(sparse, features=build_columns(rows, str, NAME_COUNT + 1), sparse_features=None)
    assert [*sparse.features] == ["always"]
    order = np.random.default_rng(0).permutation(300)
    mixed = Predictions.concat([sparse[order[:200]], dense[order[200:250]], sparse[:0], sparse[order[250:]]])
    mixed = decode_block(encode_msgpack(Block(1, "m", mixed))).predictions
    assert list_values(expand_features(mixed).features) == list_values(dense[order].features)
    np.testing.assert_array_equal(hash_predictions(mixed).input_hash, hash_predictions(dense[order]).input_hash)
    assert len(set(hash_predictions(mixed).input_hash)) == 300


def test_decoder_and_guard_send_bytes_in_proportion_to_the_values():
    rows, guard = generate_features(4_000), LocalGuard("m", Settings().build_naming([]))
    for index, row in enumerate(rows):
        guard.check(index, row, 1.5)
    for block in (decode_features(rows), *guard.drain_blocks()):
        messages = list(encode_block(block))
        assert sum(map(len, messages)) < 300 * len(rows)
        features = build_trace(map(decode_block, messages), b"3999").prediction.features
        assert list_values(features) == list_values(build_columns(rows[-1:], str, NAME_COUNT))


def test_nested_and_excluded_features_apply_to_sparse_columns():
    rows = generate_features(200)
    rows[5] |= {"rider": {"age": 30, "email": "a@example.com"}}
    predictions = decode_features(rows).predictions
    assert expand_features(predictions).features["rider.age"].numbers[5] == 30
    assert b"a@example.com" in encode_msgpack(predictions)
    apply_naming(predictions, Settings(exclude_features=["email"]).build_naming([]))
    assert b"email" not in encode_msgpack(predictions)
    assert b"a@example.com" not in encode_msgpack(predictions)
    assert expand_features(predictions).features["rider.age"].numbers[5] == 30


@pytest.mark.parametrize("field", ["entry_counts", "names", "values"])
def test_inconsistent_sparse_columns_are_refused(field):
    block = decode_features(generate_features(100))
    sparse = block.predictions.sparse_features
    invalid_values = {
        "entry_counts": sparse.entry_counts + 1,
        "names": Column(sparse.names.numbers),
        "values": sparse.values[1:],
    }
    setattr(sparse, field, invalid_values[field])
    with pytest.raises(ValueError, match="must have"):
        decode_block(encode_msgpack(block))


def test_columns_are_bounded_and_a_frequent_feature_still_gets_one():
    monitor, rows = Monitor("m", Settings()), generate_features(1_200, values=(0.0, 1.0, 2.5))
    monitor.process_block(block := decode_features(rows[:1_000]))
    monitor.process_block(decode_features([row | {"late": 1.0} for row in rows[1_000:]], 1_000))
    monitor.process_block(Block(1, "m", expand_features(block.predictions[:50])))  # As a guard of an earlier release.
    status, names = monitor.get_status(), [column.name for column in monitor.state.schema.stored_columns]
    assert (status.predictions, status.duplicate_predictions, len(names), names[-1]) == (1_200, 50, 257, "late")
    ignored_count = len({name for row in rows for name in row}) - 256
    assert any(note.startswith(f"{ignored_count:,} features are ignored") for note in status.notes)


@pytest.mark.parametrize("values", [(0.5, 1.0, 2.5), ("red", "blue")])
def test_steady_sparse_traffic_is_covered_and_raises_no_alert(values):
    monitor, rows = Monitor("m", Settings(estimator="euclidean")), generate_features(3_000, values)
    reference = decode_features(rows[:2_000]).predictions
    errors = np.random.default_rng(0).normal(size=2_000)
    monitor.set_reference(reference, Column(reference.prediction.numbers + errors))
    output = monitor.process_block(decode_features(rows[2_000:], 2_000))
    status = monitor.get_status()
    assert (len(status.missing), max(status.missing.values())) == (50, 1)  # The detector ran, on absent features.
    assert not [alert.summary for alert in output.alerts if alert.severity != "info"]
    assert status.uncovered < 100
    assert status.rejection_rate == pytest.approx(0.1, abs=0.03)


def test_wide_dense_model_keeps_every_feature():
    monitor = Monitor("m", Settings())
    monitor.process_block(decode_features([{f"f{name}": 1.5 for name in range(600)}] * 20))
    assert (len(monitor.state.schema.stored_columns), monitor.get_status().notes) == (600, [])

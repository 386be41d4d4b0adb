import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from support import traffic

from trimtab.columnar.column import Column
from trimtab.columnar.table import encode_msgpack
from trimtab.protocol.blocks import Block, Labels, Origin, Predictions, SkippedRecords, decode_block, encode_block

BROKER_MAX_MESSAGE_BYTES = 1_000_000


def test_large_block_is_split_into_messages_without_loss():
    frame = traffic.make_regression_log(60_000)
    frame["note"] = frame.id * 5
    block = Block(1, "m", traffic.build_predictions(frame), traffic.build_labels(frame, 5), dropped=3)
    messages = list(encode_block(block))
    blocks = [decode_block(message) for message in messages]
    assert len(messages) > 5
    assert max(map(len, messages)) < BROKER_MAX_MESSAGE_BYTES
    predictions = Predictions.concat([block.predictions for block in blocks if block.predictions])
    notes = predictions.features["note"]
    assert np.array(notes.categories)[notes.codes].tolist() == frame.note.tolist()
    assert Labels.concat([block.labels for block in blocks]).label.numbers.tolist() == frame.label.tolist()
    assert sum(block.dropped for block in blocks) == 3


def test_many_skipped_records_and_an_oversized_row_fit_in_messages():
    oversized_row = traffic.build_predictions(traffic.make_regression_log(1))
    oversized_row.features = {f"{index:é<96}": Column.from_values(["é" * 96]) for index in range(2_048)}
    oversized_row.attributions = oversized_row.features
    offsets, zeros = np.arange(200_000), np.zeros(200_000, np.uint16)
    origin = Origin(partition=offsets, offset=offsets, row=zeros, kafka_timestamp=offsets, topic=zeros, topics=("t",))
    skipped = SkippedRecords(tombstone=np.zeros(len(offsets), bool), origin=origin)
    messages = list(encode_block(Block(1, "m", oversized_row, skipped=[skipped])))
    blocks = [decode_block(message) for message in messages]
    assert max(map(len, messages)) < BROKER_MAX_MESSAGE_BYTES
    assert sum(len(table) for block in blocks for table in block.skipped) == 200_000
    assert sum(len(block.predictions or ()) for block in blocks) == 1


@given(st.data())
def test_corrupted_message_decodes_to_a_consistent_block_or_raises_value_error(data):
    message = bytearray(encode_msgpack(Block(1, "m", traffic.build_predictions(traffic.make_regression_log(2)))))
    message[data.draw(st.integers(0, len(message) - 1))] = data.draw(st.integers(0, 255))
    try:
        predictions = decode_block(bytes(message)).predictions
    except ValueError:
        return
    assert predictions is None or {len(column) for column in predictions.features.values()} <= {len(predictions)}


@pytest.mark.parametrize(
    ("invalid_fields", "expected_message"),
    [
        ({"ids": np.arange(2)}, r"`labels.ids` must be byte strings, got int64"),
        ({"time": np.array([0, 1.78e12])}, r"`labels.time` must be Unix time in seconds, got 1780000000000"),
        ({"time": np.array([0, np.nan])}, r"`labels.time` must be Unix time in seconds, got nan"),
        ({"label": Column(np.zeros(3))}, r"must have shape \(2,\), got \(3,\)"),
        ({"label": Column(np.zeros(2), np.array([0, 1]), ("a",))}, r"an index into its 1 categories"),
    ],
)
def test_invalid_table_raises_value_error(invalid_fields, expected_message):
    labels = traffic.build_labels(traffic.make_regression_log(2))
    assert len(decode_block(encode_msgpack(Block(1, "m", labels=labels))).labels) == 2
    with pytest.raises(ValueError, match=expected_message):
        decode_block(encode_msgpack(Block(1, "m", labels=replace(labels, **invalid_fields))))

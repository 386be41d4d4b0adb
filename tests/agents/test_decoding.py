import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from producers import framed
from producers.messages import Message

from trimtab.agents.decoding import FetchDecoder
from trimtab.agents.fetch import Fetch
from trimtab.config import parse_config
from trimtab.protocol.blocks import decode_block
from trimtab.streams.applied_offsets import AppliedOffsets
from trimtab.streams.decoding import reorder_buffer

PARTITIONS = [(topic, index) for topic in "pl" for index in range(2)]
SINGLE_ROW_MODELS = {"m": {"predictions": {"topic": "p"}, "labels": {"topic": "l"}}}
# One model over both topics, with three rows and their labels in each record.
MULTI_ROW_MAPPING = {
    "id": "rows[*].id",
    "timestamp": "rows[*].timestamp",
    "prediction": "rows[*].value",
    "label": "rows[*].value",
}
MULTI_ROW_MODELS = {"m": {"predictions": {"topic": ["p", "l"]} | MULTI_ROW_MAPPING}}
MALFORMED_OFFSET = 3
FETCH_SIZES = st.lists(st.integers(0, 6), min_size=4, max_size=4)
FAULTS = st.sampled_from([None, None, "crash", "rewind"])


def create_decoder(models, **tables):
    config = parse_config({"models": models} | tables, None)
    return FetchDecoder(config, {name: model.build_naming([]) for name, model in config.models.items()})


def build_records(event_times, kafka_timestamp=0):
    """Return each partition's records, one for each of `event_times`. The one at MALFORMED_OFFSET is not JSON."""

    def encode_event(event_id, event_time, model):
        rows = [{"id": f"{event_id}-{index}", "timestamp": event_time + 7 * index, "value": 1} for index in range(3)]
        event = {"id": event_id, "timestamp": event_time, "prediction": 1, "label": 1, "rows": rows, "model": model}
        return json.dumps(event).encode()

    def build_record(topic, index, offset, event_time):
        value = encode_event(f"{topic}{index}-{offset}", event_time, f"m{index}")
        value = b"?" if offset == MALFORMED_OFFSET else value
        return Message(topic, kafka_timestamp, value, partition=index, offset=offset)

    return {
        partition: [build_record(*partition, offset, event_time) for offset, event_time in enumerate(event_times)]
        for partition in PARTITIONS
    }


def decode_blocks(decoded):
    return [decode_block(message.value) for messages in decoded.blocks for message in messages]


def consume_records(records, fetches, applied_offsets, models=SINGLE_ROW_MODELS):
    """Decode all `records`, and return the deduplicated blocks.

    Each of `fetches` is a record count for each partition, and the fault after its delivery: crash, rewind or None.
    """
    decoder, committed_offsets, blocks = create_decoder(models), dict.fromkeys(PARTITIONS, 0), []
    positions = dict(committed_offsets)
    for minute, (record_counts, fault) in enumerate([*fetches, ([100] * 4, None)]):
        batch = {
            partition: records[partition][positions[partition] :][:record_count]
            for partition, record_count in zip(PARTITIONS, record_counts, strict=True)
        }
        positions = {partition: positions[partition] + len(batch[partition]) for partition in PARTITIONS}
        lag = {partition: len(records[partition]) - positions[partition] for partition in PARTITIONS}
        decoded = decoder.decode_fetch(Fetch(1, 0, batch, lag), 60 * minute)
        blocks += [applied_offsets.remove_duplicates(block) for block in decode_blocks(decoded)]
        if fault == "crash":
            decoder = create_decoder(models)
        if fault:
            positions = dict(committed_offsets)
        else:
            committed_offsets |= decoder.get_committable_offsets()
    return blocks


def list_row_ids(blocks):
    return [
        (role, row_id)
        for block in blocks
        for role, table in block.get_tables().items()
        for row_id in table.ids.tolist()
    ]


@pytest.mark.parametrize(("models", "rows_per_record"), [(SINGLE_ROW_MODELS, 1), (MULTI_ROW_MODELS, 6)])
@given(st.lists(st.integers(0, 50), min_size=12, max_size=12), st.lists(st.tuples(FETCH_SIZES, FAULTS), max_size=10))
def test_each_row_counts_once_across_any_fetches_crashes_and_rewinds(models, rows_per_record, event_times, fetches):
    blocks = consume_records(build_records(event_times), fetches, AppliedOffsets(), models)
    row_ids = list_row_ids(blocks)
    assert len(row_ids) == len(set(row_ids)) == 4 * 11 * rows_per_record
    assert sum(len(skipped) for block in blocks for skipped in block.skipped) == 4


@given(st.lists(FETCH_SIZES, max_size=10), st.sampled_from([1, 30 * 86_400]))
def test_backlog_is_released_in_event_time_order(fetch_sizes, step_seconds):
    """This holds however much event time the backlog spans, and however slowly the worker fetches."""
    records = build_records(range(0, 60 * step_seconds, step_seconds))
    fetches = [(record_counts, None) for record_counts in [[30, 25, 0, 0], *fetch_sizes]]
    block_times = [
        np.sort(np.concatenate([[], *[table.time for table in (block.predictions, block.labels) if table]]))
        for block in consume_records(records, fetches, AppliedOffsets())
    ]
    assert (np.diff(np.concatenate(block_times)) >= 0).all()


def test_records_of_a_recreated_topic_are_not_dropped_as_duplicates():
    applied_offsets = AppliedOffsets()
    assert len(list_row_ids(consume_records(build_records(range(12)), [], applied_offsets))) == 44
    assert not list_row_ids(consume_records(build_records(range(12)), [], applied_offsets))
    assert len(list_row_ids(consume_records(build_records(range(3), kafka_timestamp=5), [], applied_offsets))) == 12


def test_models_on_separate_partitions_do_not_block_each_other(monkeypatch):
    monkeypatch.setattr(reorder_buffer, "_MAX_BUFFERED_ROWS", 4)
    decoder = create_decoder({name: {"predictions": {"topic": "p", "model": "model"}} for name in ("m0", "m1")})
    records, fetch_sizes = build_records(range(40)), {("p", 0): 3, ("p", 1): 6}
    positions, row_count = dict.fromkeys(fetch_sizes, 0), 0
    for fetch_index in range(30):
        paused_partitions = decoder.get_paused_partitions()
        batch = {
            partition: [] if partition in paused_partitions else records[partition][offset:][: fetch_sizes[partition]]
            for partition, offset in positions.items()
        }
        positions = {partition: offset + len(batch[partition]) for partition, offset in positions.items()}
        lag = {partition: 40 - offset for partition, offset in positions.items()}
        decoded = decoder.decode_fetch(Fetch(1, 0, batch, lag), now=fetch_index / 20)
        row_count += len(list_row_ids(decode_blocks(decoded)))
        assert len(decoded.dead_letters) <= 2  # One for each malformed record, however many models read it.
    assert row_count == 2 * 39


def test_unavailable_registry_pauses_only_the_topics_that_need_it(registry):
    encode_prediction, _ = framed.build_json_schema_serializers(registry.url)
    value = encode_prediction("a", 0, {}, 1.5)[0]
    mapping = {"topic": "p", "format": "json-schema", "id": "request_id", "prediction": "estimate"}
    models = {"m": {"predictions": mapping}, "n": {"labels": {"topic": "l"}}}
    decoder = create_decoder(models, registry={"url": registry.url})
    unknown_schema_record = Message("p", 0, b"\0\0\0\0\x09{}", offset=1)
    first_batch = {("p", 0): [Message("p", 0, value), unknown_schema_record], ("l", 0): build_records([1])["l", 0]}

    def decode_batch(batch, now):
        decoded = decoder.decode_fetch(Fetch(1, 0, batch, dict.fromkeys(batch, 0)), now)
        causes = [json.loads(dead_letter.value)["cause"] for dead_letter in decoded.dead_letters]
        return list_row_ids(decode_blocks(decoded)), causes

    registry.down = True
    assert decode_batch(first_batch, now=0) == ([("labels", b"l0-0")], [])
    assert decoder.get_committable_offsets() == {("l", 0): 1}
    assert decoder.get_paused_partitions() == {("p", 0)}
    registry.down = False
    empty_batch = {partition: [] for partition in first_batch}
    assert decode_batch(empty_batch, now=60) == ([("predictions", b"a")], ["the registry has no schema 9"])
    assert decoder.get_committable_offsets() == {("l", 0): 1, ("p", 0): 2}
    assert decoder.get_paused_partitions() == set()

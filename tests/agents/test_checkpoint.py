import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import traffic

from trimtab.agents.checkpoint import CheckpointWriter, ModelCheckpoint, restore_partition
from trimtab.agents.migrations import CHECKPOINT_FORMAT
from trimtab.columnar.table import encode_msgpack
from trimtab.errors import BrokerError
from trimtab.protocol.blocks import Block
from trimtab.streams.applied_offsets import AppliedOffsets


def apply_records(topic, records):
    """`topic` is a dictionary that stands for a compacted topic."""
    for key, value in records:
        if value is None:
            topic.pop(key, None)
        else:
            topic[key] = value


def write_checkpoint(topic, writer, monitor, offset):
    records = [
        *writer.build_chunk_records("m", ModelCheckpoint(monitor.state, AppliedOffsets())),
        writer.build_manifest_record(offset, []),
        *writer.build_tombstones(),
    ]
    apply_records(topic, records)
    return records


def test_large_state_is_chunked_and_only_changed_chunks_are_written_again():
    monitor, frame = traffic.MonitorHarness.from_reference().monitor, traffic.make_regression_log(100_100, rate=10_000)
    monitor.process_block(Block(1, "m", traffic.build_predictions(frame[:100_000])))
    topic, writer = {}, CheckpointWriter(1, [])
    assert max(len(value) for _, value in write_checkpoint(topic, writer, monitor, 1)) < 1_000_000
    first_checkpoint_bytes = writer.bytes_written
    monitor.process_block(Block(1, "m", traffic.build_predictions(frame[100_000:]), traffic.build_labels(frame[:100])))
    write_checkpoint(topic, writer, monitor, 2)
    assert writer.bytes_written - first_checkpoint_bytes < first_checkpoint_bytes / 5
    restored_join = restore_partition(topic).checkpoints["m"].state.label_join
    assert len(restored_join.pending_predictions) == 100_000
    assert encode_msgpack(restored_join) == encode_msgpack(monitor.state.label_join)


def test_former_owner_cannot_overwrite_its_successors_checkpoint():
    harness, topic, former_writer = traffic.MonitorHarness.from_reference(), {}, CheckpointWriter(5, [])
    harness.run_traffic(traffic.make_regression_log(400))
    write_checkpoint(topic, former_writer, harness.monitor, 10)
    write_checkpoint(topic, CheckpointWriter(6, list(topic)), harness.monitor, 11)
    harness.run_traffic(traffic.make_regression_log(400, first_index=400))
    write_checkpoint(topic, former_writer, harness.monitor, 12)
    epoch, manifest, checkpoints = restore_partition(topic)
    assert (epoch, manifest.offset, checkpoints["m"].state.totals.predictions) == (6, 11, 400)


def simulate_owner(topic, assigned_at):
    """Restore, then write checkpoints forever. It yields before each write, where a real worker could be suspended."""
    highest_epoch, _, checkpoints = restore_partition(topic)
    writer = CheckpointWriter(max(highest_epoch + 1, assigned_at), list(topic))
    state = checkpoints["m"].state if checkpoints else traffic.MonitorHarness.from_reference().monitor.state
    while True:
        for build_records in (
            lambda: writer.build_chunk_records("m", ModelCheckpoint(state, AppliedOffsets())),
            lambda: [writer.build_manifest_record(0, [])],
            writer.build_tombstones,
        ):
            yield
            apply_records(topic, build_records())
        state.totals.predictions += 1


@given(st.lists(st.integers(1, 4), min_size=4, max_size=4), st.lists(st.integers(0, 3), min_size=30, max_size=60))
def test_any_interleaving_of_owners_leaves_a_complete_checkpoint(assignment_times, owner_indices):
    topic, has_written_manifest = {}, False
    owners = [simulate_owner(topic, assigned_at) for assigned_at in assignment_times]
    for owner_index in owner_indices:
        next(owners[owner_index])
        has_written_manifest |= any(key.endswith(b"manifest") for key in topic)
        assert bool(restore_partition(topic).checkpoints) == has_written_manifest


def test_corrupt_manifest_or_one_of_a_later_format_raises_an_error():
    topic = {}
    write_checkpoint(topic, CheckpointWriter(1, []), traffic.MonitorHarness.from_reference().monitor, 0)
    with pytest.raises(BrokerError, match="corrupt"):
        restore_partition(topic | {b"1/manifest": topic[b"1/manifest"][:-5]})
    with pytest.raises(BrokerError, match="later release"):
        restore_partition(topic | {b"1/manifest": msgspec.msgpack.encode({"format": CHECKPOINT_FORMAT + 1})})

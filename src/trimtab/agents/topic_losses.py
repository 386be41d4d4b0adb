"""Describe the records that a worker can no longer read, because Kafka deleted them or their topic."""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from trimtab.agents.checkpoint import Manifest, ModelCheckpoint, RestoredPartition
from trimtab.agents.fetch import Fetch
from trimtab.protocol.blocks import Block, Partition, StartOffset
from trimtab.protocol.problems import Loss, ProblemCause
from trimtab.streams.applied_offsets import AppliedOffsets


def build_deletion_loss(partition: Partition, topic_id: str, offsets: range, wall_time: float) -> Loss:
    """The count includes any transaction markers among `offsets`, since nothing can tell them apart any more."""
    topic, index = partition
    return Loss(
        cause=ProblemCause.RECORDS_DELETED,
        subject=topic,
        summary=f"Kafka deleted records of topic {topic} before a worker had read them.",
        record_count=len(offsets),
        id=f"{topic_id}/{index}/{offsets.start}/{topic}",
        time=wall_time,
    )


def build_recreation_loss(topic: str, loss_id: str, wall_time: float) -> Loss:
    return Loss(
        cause=ProblemCause.TOPIC_RECREATED,
        subject=topic,
        summary=f"The topic {topic} was recreated or truncated. Any records that no worker had read by then are lost.",
        id=f"{loss_id}/{topic}",
        time=wall_time,
    )


def build_gap_blocks(fetch: Fetch, topics_by_model: Mapping[str, tuple[str, ...]], wall_time: float) -> Iterator[Block]:
    """Yield a block for each model that reads a source partition with a gap."""
    for model, topics in topics_by_model.items() if fetch.gaps else ():
        block = Block(1, model)
        for (topic, index), (expected_offset, resume_offset) in fetch.gaps.items():
            if topic not in topics:
                continue
            topic_id = fetch.get_topic_id(topic)
            if expected_offset is None:
                block.start_offsets.append(StartOffset(topic, topic_id, index, resume_offset))
            elif deleted_offsets := range(expected_offset, resume_offset):
                block.problems.append(build_deletion_loss((topic, index), topic_id, deleted_offsets, wall_time))
            else:
                block.problems.append(build_recreation_loss(topic, f"{topic_id}/{index}/{expected_offset}", wall_time))
        if block.problems or block.start_offsets:
            yield block


def add_source_losses(block: Block, applied_offsets: AppliedOffsets, wall_time: float) -> Block:
    """Return `block` with the losses that only a comparison with the model's `applied_offsets` can show.

    Kafka deletes a group's offsets with their topic, and also once the group has been empty for a week.
    """
    losses = [
        build_recreation_loss(topic, topic_id, wall_time)
        for topic, topic_id in block.get_topic_ids().items()
        if applied_offsets.register_topic_id(topic, topic_id)
    ]
    for start in block.start_offsets:
        next_offset = applied_offsets.get_next_offset(start.topic, start.topic_id, start.partition)
        if next_offset is not None and (unread_offsets := range(next_offset, start.offset)):
            loss = build_deletion_loss((start.topic, start.partition), start.topic_id, unread_offsets, wall_time)
            summary = (
                f"The workers had no committed offset for topic {start.topic}. They did not read the records that "
                "Kafka had deleted, or that precede `kafka.start`."
            )
            losses.append(replace(loss, summary=summary))
    return replace(block, problems=[*block.problems, *losses]) if losses else block


def rebase_offsets(restored: RestoredPartition, topic_id: str, end_offset: int) -> bool:
    """Move a checkpoint's offsets into the block topic's log. Returns whether that was recreated or truncated."""
    holders: list[Manifest | ModelCheckpoint] = [restored.manifest, *restored.checkpoints.values()]
    stored_id = restored.manifest.topic_id
    has_ids = bool(stored_id and topic_id)
    is_beyond_end = any(holder.offset > end_offset for holder in holders)
    is_recreated = stored_id != topic_id if has_ids else is_beyond_end
    for holder in holders:
        holder.offset = 0 if is_recreated else min(holder.offset, end_offset)
    return is_recreated or is_beyond_end

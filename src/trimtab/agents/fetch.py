"""What the consumer delivers to an agent."""

from typing import Any, NamedTuple

import msgspec

from trimtab.broker.topic_identity import TopicIdentity, get_topic_id
from trimtab.protocol.blocks import Partition

NO_RECORD_OFFSET = -1


class OffsetGap(NamedTuple):
    """Reading continues at `resume_offset`, because the partition has no `expected_offset`."""

    expected_offset: int | None  # None if the group has no committed offset.
    resume_offset: int


class Fetch(msgspec.Struct):
    """One poll's records for one agent. It is delivered even when empty, so it also serves as the agent's timer."""

    generation: int  # It changes with every rebalance, after which reading restarts from the committed offsets.
    sequence_number: int  # From 0, within its generation.
    records: dict[Partition, list[Any]]  # With an entry for every assigned partition of the agent's topics.
    lag: dict[Partition, int | None]  # In records. None until the broker has reported the end offset.
    gaps: dict[Partition, OffsetGap] = {}  # Each precedes its partition's `records`.
    # The offsets from after this generation's last record, or from NO_RECORD_OFFSET, to the consumer's position.
    # They hold transaction markers, aborted records or gaps.
    empty_ranges: dict[Partition, range] = {}
    topics: dict[str, TopicIdentity] = {}  # Constant within a generation.

    def get_topic_id(self, topic: str) -> str:
        return get_topic_id(self.topics, topic)

    def select_partitions(self, partitions: list[Partition]) -> Fetch:
        return msgspec.structs.replace(
            self,
            records={partition: self.records.get(partition, []) for partition in partitions},
            lag={partition: self.lag[partition] for partition in partitions},
            gaps={partition: self.gaps[partition] for partition in partitions if partition in self.gaps},
            empty_ranges={
                partition: self.empty_ranges[partition] for partition in partitions if partition in self.empty_ranges
            },
        )

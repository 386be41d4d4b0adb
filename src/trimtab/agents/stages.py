"""What each of the two agents does with a fetch."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from time import monotonic, time
from typing import override

from trimtab.agents.checkpoint_reader import read_checkpoints
from trimtab.agents.configuration.handover import OffsetLimiter
from trimtab.agents.decoding import FetchDecoder
from trimtab.agents.delivery import deliver_messages
from trimtab.agents.driver import KafkaClients
from trimtab.agents.fetch import Fetch
from trimtab.agents.partition_owner import PartitionOwner
from trimtab.agents.setup import WorkerSetup, publish_namings
from trimtab.broker.config_log import EndOffsets
from trimtab.protocol.blocks import Partition

_COMMIT_INTERVAL_SECONDS = 1.0
_FINAL_COMMIT_TIMEOUT_SECONDS = 3.0


class Stage(ABC):
    """An agent's state, which lasts from one rebalance to the next. A fetch of an earlier generation is ignored."""

    def __init__(self, setup: WorkerSetup, clients: KafkaClients) -> None:
        self._setup = setup
        self._clients = clients
        self._lock = asyncio.Lock()
        self._is_closed = False
        self._has_failed = False  # The state may then be partly updated, and must be neither saved nor committed.
        self._last_fetch_id = (-1, -1)  # Its generation and sequence number.
        self.lag: dict[Partition, int | None] = {}

    async def handle_fetch(self, fetch: Fetch) -> None:
        async with self._lock:
            if fetch.generation != self._clients.consumer.generation or self._is_closed or self._has_failed:
                return
            self.lag = fetch.lag
            self._has_failed = True  # Cleared below, unless an exception or a cancellation comes first.
            if fetch.sequence_number and (fetch.generation, fetch.sequence_number - 1) != self._last_fetch_id:
                raise RuntimeError(
                    f"Faust dropped the fetch before number {fetch.sequence_number} of generation {fetch.generation}. "
                    "No later offset has been committed."
                )
            self._last_fetch_id = fetch.generation, fetch.sequence_number
            await self._process_fetch(fetch)
            self._has_failed = False

    async def release_partitions(self, is_shutdown: bool = False) -> None:
        """Save, commit and drop the state. With `is_shutdown`, also wait for the commits and ignore later fetches."""
        async with self._lock:
            self._is_closed |= is_shutdown
            commits = [] if self._has_failed else await self._flush_state()
            self.lag = {}
            if is_shutdown and commits:
                await asyncio.wait(commits, timeout=_FINAL_COMMIT_TIMEOUT_SECONDS)

    @abstractmethod
    async def _process_fetch(self, fetch: Fetch) -> None: ...

    @abstractmethod
    async def _flush_state(self) -> list[asyncio.Future[bool]]:
        """Save and drop the state, and return the futures of the commits that this started."""


class DecodeStage(Stage):
    """Reads the source topics and writes the block topic. It commits a record only after its rows are delivered."""

    _decoder: FetchDecoder | None = None
    _committed_offsets: dict[Partition, int] | None = None
    _committed_at = 0.0

    def __init__(
        self, setup: WorkerSetup, clients: KafkaClients, fetch_offset_limits: Callable[[], EndOffsets] = dict
    ) -> None:
        super().__init__(setup, clients)
        self._limiter = OffsetLimiter(fetch_offset_limits)

    @override
    async def _process_fetch(self, fetch: Fetch) -> None:
        setup = self._setup
        decoder = self._decoder = self._decoder or FetchDecoder(setup.config, setup.namings, setup.problem_reporter)
        # The limiter may block on Kafka, and the decoder on the registry.
        decoded = await asyncio.to_thread(lambda: decoder.decode_fetch(self._limiter.limit_fetch(fetch), monotonic()))
        self._clients.consumer.paused_partitions = decoder.get_paused_partitions() | self._limiter.finished_partitions
        await deliver_messages(self._clients.producer, decoded.dead_letters)
        # Each model has one block in flight at a time. If a block overtook one that failed, the rows of the failed
        # block would be dropped as duplicates when they are sent again.
        for block_index in range(max(map(len, decoded.blocks), default=0)):
            messages = [blocks[block_index] for blocks in decoded.blocks if block_index < len(blocks)]
            await deliver_messages(self._clients.producer, messages)
        if monotonic() - self._committed_at >= _COMMIT_INTERVAL_SECONDS:
            self._commit_offsets()

    def _commit_offsets(self) -> list[asyncio.Future[bool]]:
        offsets = self._decoder.get_committable_offsets() if self._decoder else {}
        if not offsets or offsets == self._committed_offsets:
            return []
        self._committed_offsets, self._committed_at = offsets, monotonic()
        return [self._clients.consumer.commit_offsets(offsets)]

    @override
    async def _flush_state(self) -> list[asyncio.Future[bool]]:
        commits = self._commit_offsets()
        if self._decoder:
            self._decoder.close()
        self._decoder = self._committed_offsets = None
        self._limiter.finished_partitions.clear()
        self._clients.consumer.paused_partitions = frozenset()
        return commits


class MonitorStage(Stage):
    """Reads the block topic, with one `PartitionOwner` for each assigned partition."""

    def __init__(self, setup: WorkerSetup, clients: KafkaClients) -> None:
        super().__init__(setup, clients)
        self.owners: dict[int, PartitionOwner] = {}  # By partition index.
        self._policy_topic_id: str | None = None

    @override
    async def _process_fetch(self, fetch: Fetch) -> None:
        if not self.owners:
            await self._follow_policy_topic(fetch)
            self.owners = await self._restore_owners([partition_index for _, partition_index in fetch.records])
        active_model_count = sum(owner.shard.count_active_models(monotonic()) for owner in self.owners.values())
        for partition, records in fetch.records.items():
            is_caught_up = fetch.lag[partition] == 0
            await self.owners[partition[1]].process_records(records, is_caught_up, active_model_count)

    async def _follow_policy_topic(self, fetch: Fetch) -> None:
        """Refill the policy topic if it was recreated or repartitioned. Each restored owner then adds its policies."""
        topic = self._setup.config.kafka.topics.policies
        if identity := fetch.topics.get(topic):
            is_recreated, self._policy_topic_id = self._policy_topic_id not in (None, identity.id), identity.id
            if is_recreated or identity.partition_count != self._setup.partition_counts[topic]:
                await asyncio.to_thread(publish_namings, self._setup)
                await self._clients.producer.refresh_metadata()

    async def _restore_owners(self, partition_indices: list[int]) -> dict[int, PartitionOwner]:
        assigned_at = time()
        records_by_partition = await read_checkpoints(self._setup.config.kafka, partition_indices)
        return {
            index: await PartitionOwner.from_checkpoint(
                self._setup, self._clients, index, records_by_partition.pop(index), assigned_at
            )
            for index in list(records_by_partition)
        }

    @override
    async def _flush_state(self) -> list[asyncio.Future[bool]]:
        owners, self.owners = self.owners, {}
        return [commit for owner in owners.values() if (commit := await owner.write_checkpoint(save_all_changes=True))]

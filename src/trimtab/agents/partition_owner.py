"""The I/O for one partition of the block topic: restoring, publishing, checkpointing and committing."""

import asyncio
from collections.abc import Sequence
from functools import partial
from time import monotonic, time
from typing import Any, Self

from trimtab.agents.checkpoint import CheckpointRecord, CheckpointWriter, ModelCheckpoint, restore_partition
from trimtab.agents.delivery import Message, deliver_messages
from trimtab.agents.driver import KafkaClients
from trimtab.agents.model_keys import find_unused_keys
from trimtab.agents.model_runtime import TICK_INTERVAL_SECONDS
from trimtab.agents.setup import WorkerSetup
from trimtab.agents.shard import Shard
from trimtab.agents.topic_losses import build_deletion_loss, build_recreation_loss, rebase_offsets
from trimtab.broker.topic_identity import get_topic_id

_COMMIT_TIMEOUT_SECONDS = 3.0
_STALL_SECONDS = 10.0  # An idle worker gets a fetch at least once a second.
_CHECKPOINT_POLL_INTERVAL_SECONDS = 1.0
_MIN_CHECKPOINT_INTERVAL_SECONDS = 3.0
_MAX_CHECKPOINT_INTERVAL_SECONDS = 120.0
# Shared by a worker's models. If they are large or many, each is saved less often, and more is reread after a crash.
_CHECKPOINT_BYTES_PER_SECOND = 500_000


async def _wait_for_commit(commit: asyncio.Future[bool]) -> bool:
    """Return whether `commit` succeeded within the timeout. A timeout does not cancel it."""
    completed, _ = await asyncio.wait([commit], timeout=_COMMIT_TIMEOUT_SECONDS)
    return bool(completed) and commit.result()


class PartitionOwner:
    """Feeds a `Shard` and delivers its messages. It commits an offset only after a checkpoint includes it."""

    def __init__(
        self, setup: WorkerSetup, clients: KafkaClients, partition_index: int, shard: Shard, writer: CheckpointWriter
    ) -> None:
        self.shard = shard
        self.checkpointed_at: float | None = None  # Unix seconds.
        self._setup = setup
        self._writer = writer
        self._clients = clients
        self._topics = setup.config.kafka.topics
        self._partition_index = partition_index
        self._block_partition = self._topics.blocks, partition_index
        self._processed_at = self._checkpoint_due_at = 0.0
        self._active_model_count = 1
        self._saved_offset = -1
        self._is_epoch_confirmed = False
        self._resume_offset: int | None = None  # Set after a seek, while fetches from before the seek still arrive.

    @classmethod
    async def from_checkpoint(
        cls,
        setup: WorkerSetup,
        clients: KafkaClients,
        partition_index: int,
        records: dict[bytes, bytes],
        assigned_at: float,
    ) -> Self:
        """Restore a partition from its checkpoint `records`, under a new fencing epoch.

        The epoch is at least `assigned_at` (Unix seconds), so it increases even if trimtab's topics are recreated.
        """
        highest_epoch, manifest, checkpoints = restored = await asyncio.to_thread(restore_partition, records)
        topic = setup.config.kafka.topics.blocks
        topic_id = get_topic_id(clients.consumer.topics, topic)
        retained_offsets = await clients.consumer.fetch_offset_range((topic, partition_index))
        is_recreated = rebase_offsets(restored, topic_id, retained_offsets.stop)
        if not records:  # With no checkpoint, nothing shows that the deleted blocks were unread.
            manifest.offset = retained_offsets.start
        epoch = max(highest_epoch + 1, int(assigned_at))
        shard = await asyncio.to_thread(Shard, setup, partition_index, epoch, manifest, checkpoints, monotonic())
        owner = cls(setup, clients, partition_index, shard, CheckpointWriter(epoch, list(records), topic_id, manifest))
        if is_recreated:
            await asyncio.to_thread(shard.report_loss, build_recreation_loss(topic, str(epoch), assigned_at))
        await owner._skip_deleted_records(retained_offsets.start)
        return owner

    async def _skip_deleted_records(self, start_offset: int) -> None:
        build_loss = partial(build_deletion_loss, self._block_partition, self._writer.topic_id, wall_time=time())
        await asyncio.to_thread(self.shard.skip_deleted_records, start_offset, build_loss)

    async def process_records(self, records: Sequence[Any], is_caught_up: bool, active_model_count: int) -> None:
        """Apply one fetch's `records`, which may be empty, deliver the results, and write a checkpoint if one is due.

        `active_model_count` is that of the whole worker.
        """
        now, shard = monotonic(), self.shard
        self._active_model_count = max(active_model_count, 1)
        # The first fetch's lag was measured before the restore, which may have taken a long time.
        is_caught_up &= self.checkpointed_at is not None
        # During an outage of Kafka or a stall of this worker, a lag of 0 is out of date. If that time counted as idle,
        # requests would expire before their responses could be read.
        if now - self._processed_at > _STALL_SECONDS or not self._clients.consumer.is_connected:
            is_caught_up = False
        # The group's offset can be ahead of the checkpoint, as when a former owner's commit arrives late.
        if records and records[0].offset > max(shard.offset, self._resume_offset or 0):
            if self._resume_offset is None:
                self._resume_offset = await self._clients.consumer.seek_to_offset(self._block_partition, shard.offset)
                await self._skip_deleted_records(self._resume_offset)
            records, is_caught_up = [], False
        elif records:
            self._resume_offset = None
        if not records and now - self._processed_at < TICK_INTERVAL_SECONDS and not shard.has_pending_blocks:
            return

        self._is_epoch_confirmed = self._is_epoch_confirmed or await self._confirm_epoch()

        def update_shard() -> list[Message]:
            shard.apply_records(records, now, active_model_count, is_caught_up)
            cleanups = shard.take_key_cleanups() if self._is_epoch_confirmed else {}
            tombstones = find_unused_keys(self._setup, cleanups)
            return tombstones + shard.collect_messages(now, time(), with_policies=self._is_epoch_confirmed)

        messages = await asyncio.to_thread(update_shard)
        self._processed_at = now
        await deliver_messages(self._clients.producer, messages)
        if shard.unsent_alerts or monotonic() >= self._checkpoint_due_at:
            await self.write_checkpoint()

    async def _confirm_epoch(self) -> bool:
        """Write a checkpoint and commit. Returns whether the commit succeeded, and so whether policies may be sent.

        Another worker may have chosen the same epoch. Any worker that takes over after a successful commit reads this
        checkpoint, and chooses a higher one.
        """
        if self.checkpointed_at is None:
            await self.write_checkpoint()
        return await _wait_for_commit(self._commit_saved_offset())

    def _commit_saved_offset(self) -> asyncio.Future[bool]:
        return self._clients.consumer.commit_offsets({self._block_partition: self._saved_offset})

    async def write_checkpoint(self, save_all_changes: bool = False) -> asyncio.Future[bool] | None:
        """Save the state, then commit its offset, then send its alerts. In this order, a crash loses nothing.

        With `save_all_changes`, models are saved even if their checkpoints are not yet due. Returns the future of the
        commit, or None if there was nothing to save.
        """
        shard, writer = self.shard, self._writer
        self._checkpoint_due_at = monotonic() + _CHECKPOINT_POLL_INTERVAL_SECONDS
        has_removals = writer.forget_other_models(shard.runtimes)
        if save_all_changes:
            extra_models = [model for model, runtime in shard.runtimes.items() if runtime.has_unsaved_changes]
        else:
            extra_models = writer.find_models_to_rewrite()
        checkpoints = shard.collect_checkpoints(monotonic(), extra_models)
        has_changes = checkpoints or has_removals or shard.unsent_alerts
        if not has_changes and shard.get_checkpointed_offset() == self._saved_offset:
            return None
        for model, checkpoint in checkpoints.items():
            bytes_before = writer.bytes_written
            await self._write_records(await asyncio.to_thread(self._build_chunk_records, model, checkpoint))
            interval_seconds = self._compute_checkpoint_interval_seconds(writer.bytes_written - bytes_before)
            shard.runtimes[model].checkpoint_due_at = monotonic() + interval_seconds
        offset = self._saved_offset = shard.get_checkpointed_offset()
        await self._write_records([writer.build_manifest_record(offset, shard.unsent_alerts)])
        commit = self._commit_saved_offset()
        # A former owner must not send an alert that its successor will raise under another id.
        if shard.unsent_alerts and await _wait_for_commit(commit):
            await deliver_messages(self._clients.producer, shard.unsent_alerts)
            shard.unsent_alerts = []
            await self._write_records([writer.build_manifest_record(offset, [])])
        await self._write_records(writer.build_tombstones())
        self.checkpointed_at = time()
        return commit

    def _build_chunk_records(self, model: str, checkpoint: ModelCheckpoint) -> list[CheckpointRecord]:
        """If `checkpoint` cannot be encoded, the model is set aside, and its placeholder is saved instead."""
        with self.shard.registry.isolate_failure(model, monotonic()):
            return self._writer.build_chunk_records(model, checkpoint)
        return self._writer.build_chunk_records(model, self.shard.runtimes[model].create_checkpoint())

    def _compute_checkpoint_interval_seconds(self, byte_count: int) -> float:
        """Return the time until the next checkpoint of a model whose last one wrote `byte_count` bytes."""
        interval_seconds = byte_count * self._active_model_count / _CHECKPOINT_BYTES_PER_SECOND
        return min(max(interval_seconds, _MIN_CHECKPOINT_INTERVAL_SECONDS), _MAX_CHECKPOINT_INTERVAL_SECONDS)

    async def _write_records(self, records: list[CheckpointRecord]) -> None:
        topic, partition_index = self._topics.checkpoints, self._partition_index
        messages = [Message(topic=topic, key=key, value=value, partition=partition_index) for key, value in records]
        await deliver_messages(self._clients.producer, messages)

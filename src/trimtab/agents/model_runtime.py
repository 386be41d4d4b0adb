"""One model in a shard."""

from collections.abc import Iterator
from math import inf
from time import time

from msgspec.structs import replace

from trimtab.agents.batching import MONITOR_RATE_LIMIT, compute_load
from trimtab.agents.checkpoint import ModelCheckpoint
from trimtab.agents.quarantine import ModelFailure
from trimtab.agents.topic_losses import add_source_losses
from trimtab.monitor import Monitor, MonitorOutput
from trimtab.protocol.blocks import Block
from trimtab.protocol.policy import PolicyBundle
from trimtab.protocol.problems import ProblemReport
from trimtab.streams.applied_offsets import AppliedOffsets
from trimtab.streams.coalescing import coalesce_blocks

TICK_INTERVAL_SECONDS = 0.5
_BLOCK_OVERHEAD_LOAD = 10  # The cost of holding a block, apart from its rows.
_BACKLOG_FLUSH_THRESHOLD = 16_000
_MIN_SINGLE_UPDATE_INTERVAL_SECONDS = 0.5  # With batches at least this far apart, each needs only one policy update.


class ModelRuntime:
    """A model's monitor, the blocks that wait for its next batch, and what is not yet published or saved.

    Times are monotonic seconds, and offsets are those of the block topic.
    """

    def __init__(self, monitor: Monitor, checkpoint: ModelCheckpoint | None, now: float) -> None:
        self.monitor = monitor
        self.totals_at_start = replace(monitor.state.totals)
        self._applied_offsets = checkpoint.applied_offsets if checkpoint else AppliedOffsets()
        self.next_offset = checkpoint.offset if checkpoint else 0  # The state includes every block before it.
        self._pending_blocks: list[tuple[int, Block]] = []  # Each with its offset.
        self._pending_load = self._pending_event_count = 0
        self.failure: ModelFailure | None = None  # If set, `monitor` is a placeholder, and events are skipped.
        self.received_at = self.processed_at = -inf
        self._ticked_at = now
        # Publishing.
        self.unpublished_policies: list[PolicyBundle] = []
        self.published_versions: set[str] = set()  # Those that may have keys on compacted topics.
        self.has_status_changes = self.has_alert_changes = True
        self.reported_at = -inf
        self.retrain_trigger_count = 0
        # Checkpointing.
        self.first_unsaved_offset: int | None = None
        self.has_unsaved_changes = self.must_save = True
        self.checkpoint_due_at = 0.0

    def enqueue_block(self, offset: int, block: Block, byte_count: int, now: float) -> None:
        """Queue `block` for the next batch, unless the restored state already includes its offset."""
        if offset < self.next_offset:
            return
        if self.failure:
            block, byte_count = Block(1, block.model, command=block.command, problems=block.problems), 0
        self._pending_blocks.append((offset, block))
        self._pending_event_count += (event_count := block.count_events())
        self._pending_load += _BLOCK_OVERHEAD_LOAD + compute_load(event_count, byte_count)
        if block.command:  # An operator is waiting for the result.
            self._pending_load += MONITOR_RATE_LIMIT.flush_threshold
        self.received_at = now
        if self.first_unsaved_offset is None:
            self.first_unsaved_offset = offset

    def count_events(self) -> int:
        """Return the number of events so far, including those of the pending blocks."""
        totals = self.monitor.state.totals
        return totals.predictions + totals.labels + self._pending_event_count

    @property
    def last_offset(self) -> int:
        return self._pending_blocks[-1][0] if self._pending_blocks else self.next_offset - 1

    @property
    def has_pending_blocks(self) -> bool:
        return bool(self._pending_blocks)

    @property
    def is_over_flush_threshold(self) -> bool:
        return self._pending_load >= MONITOR_RATE_LIMIT.flush_threshold

    def is_due(self, now: float, interval_seconds: float, is_caught_up: bool) -> bool:
        """Return whether to call `process_batch` now. `interval_seconds` is the rate limit's time between batches."""
        waited_seconds = now - self.processed_at
        is_small_batch = self._pending_load < _BACKLOG_FLUSH_THRESHOLD
        if not is_caught_up and is_small_batch and waited_seconds < TICK_INTERVAL_SECONDS:
            return False  # More blocks are about to arrive, and a large batch costs less for each row.
        has_work = self.has_pending_blocks or now - self._ticked_at >= TICK_INTERVAL_SECONDS
        return self.is_over_flush_threshold or (waited_seconds >= interval_seconds and has_work)

    def process_batch(self, now: float, interval_seconds: float, is_caught_up: bool) -> Iterator[MonitorOutput]:
        """Advance the monitor's time, process the pending blocks, and yield each output."""
        monitor, pending_blocks = self.monitor, self._pending_blocks
        if output := monitor.expire_silences(time()):
            self.has_status_changes = self.has_unsaved_changes = True
            yield output
        if (elapsed_seconds := now - self._ticked_at) >= TICK_INTERVAL_SECONDS:
            self._ticked_at = now
            # Neither time spent on a backlog nor time spent waiting for a batch counts as time without traffic.
            if is_caught_up:
                yield monitor.advance_time(elapsed_seconds) if pending_blocks else monitor.process_tick(elapsed_seconds)
        if not pending_blocks:
            return
        self._pending_blocks, self._pending_load, self._pending_event_count = [], 0, 0
        self.next_offset = pending_blocks[-1][0] + 1
        self.processed_at = now
        self.has_status_changes = self.has_unsaved_changes = True
        # No policy can have reached a guard since the last batch, so one update is enough for all of that time.
        single_update_seconds = 3 * interval_seconds if interval_seconds >= _MIN_SINGLE_UPDATE_INTERVAL_SECONDS else 0.0
        applied_offsets, wall_time = self._applied_offsets, time()
        new_blocks = (
            applied_offsets.remove_duplicates(add_source_losses(block, applied_offsets, wall_time))
            for _, block in pending_blocks
        )
        for block in coalesce_blocks(new_blocks):
            self.must_save |= bool(block.command)  # Otherwise a new owner would act without it until it caught up.
            yield monitor.process_block(block, single_update_seconds, is_lagging=not is_caught_up)

    def report_problem(self, report: ProblemReport) -> MonitorOutput:
        self.has_status_changes = self.has_unsaved_changes = self.must_save = True
        return self.monitor.report_problem(report)

    def create_checkpoint(self) -> ModelCheckpoint:
        """Mark the state as saved, and return it without copying. Encode it before the next batch."""
        self.first_unsaved_offset = self._pending_blocks[0][0] if self._pending_blocks else None
        self.has_unsaved_changes = self.must_save = False
        return ModelCheckpoint(self.monitor.state, self._applied_offsets, self.next_offset, self.failure)

"""The second stage's state: the monitors of one partition of the block topic."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from time import monotonic

from msgspec.structs import replace

from trimtab.agents.batching import ACTIVE_SECONDS, MONITOR_RATE_LIMIT
from trimtab.agents.checkpoint import Manifest, ModelCheckpoint
from trimtab.agents.dead_letters import build_dead_letter
from trimtab.agents.delivery import Message, require_deliverable
from trimtab.agents.model_registry import MAX_MODEL_COUNT, ModelRegistry
from trimtab.agents.model_runtime import ModelRuntime
from trimtab.agents.publishing import Publisher
from trimtab.agents.setup import WorkerSetup
from trimtab.connection.client import get_model_partition
from trimtab.monitor import MonitorOutput
from trimtab.outputs.snapshots import ModelSnapshot
from trimtab.outputs.text import escape_control_characters
from trimtab.protocol.blocks import Command, decode_block
from trimtab.protocol.problems import Loss
from trimtab.status import ModelStatus
from trimtab.streams.decoding.documents import KafkaRecord

logger = logging.getLogger("trimtab.worker")
_STATUS_INTERVAL_SECONDS = 1.0
_HEARTBEAT_INTERVAL_SECONDS = 15.0  # An unchanged status is published again this often.
# Batches or checkpoints that become due together are spread over several fetches, so that no busy model is delayed.
_MAX_MODELS_PER_FETCH = 8


class Shard:
    """Routes blocks to their models' monitors, and collects messages and checkpoints. `PartitionOwner` does the I/O.

    `now` is always in monotonic seconds.
    """

    def __init__(
        self,
        setup: WorkerSetup,
        partition_index: int,
        epoch: int,
        manifest: Manifest,
        checkpoints: Mapping[str, ModelCheckpoint],
        now: float,
    ) -> None:
        self._setup = setup
        self._publisher = Publisher(setup.config.kafka.topics, setup.partition_counts)
        self._pending_messages: list[Message] = []
        self.registry = ModelRegistry(setup, epoch, self._queue_output, self._forget_model)
        self.runtimes = self.registry.runtimes
        self.removed_models: tuple[str, ...] = ()  # The latest that an operator removed.
        # The releases that wrote format 1 left the keys of forgotten versions behind.
        self._models_to_clean = set(checkpoints) if manifest.format == 1 else set()
        self.offset = manifest.offset  # The next offset to read from the block topic.
        self.unsent_alerts = manifest.unsent  # These may be sent only after a checkpoint includes them.
        self.snapshots: dict[str, ModelSnapshot] = {}  # Replaced, never mutated: the metrics server reads it.
        self.block_count = self.unusable_block_count = 0
        partition_count = setup.partition_counts[setup.config.kafka.topics.blocks]
        configured_models = [
            model for model in setup.config.models if get_model_partition(model, partition_count) == partition_index
        ]
        for model in dict.fromkeys([*checkpoints, *configured_models]):
            self.registry.add_model(model, checkpoints.get(model), now)

    def _forget_model(self, model: str) -> None:
        self._publisher.forget_estimators(model)
        self.snapshots = {name: snapshot for name, snapshot in self.snapshots.items() if name != model}

    @property
    def has_pending_blocks(self) -> bool:
        return any(runtime.has_pending_blocks for runtime in self.runtimes.values())

    def count_active_models(self, now: float) -> int:
        return sum(now - runtime.received_at < ACTIVE_SECONDS for runtime in self.runtimes.values())

    def apply_records(
        self, records: Sequence[KafkaRecord], now: float, active_model_count: int, is_caught_up: bool
    ) -> None:
        """Queue each record's block, and process the batches that are due. `active_model_count` is the worker's."""
        interval_seconds = MONITOR_RATE_LIMIT.get_interval_seconds(active_model_count)
        for record in records:
            if record.offset >= self.offset:
                self._enqueue_record(record, now)
        due_runtimes = [
            runtime for runtime in self.runtimes.values() if runtime.is_due(now, interval_seconds, is_caught_up)
        ]
        deferrable_runtimes = [
            runtime for runtime in due_runtimes if runtime.has_pending_blocks and not runtime.is_over_flush_threshold
        ]
        deferrable_runtimes.sort(key=lambda runtime: runtime.processed_at)
        deferred_runtimes = set(deferrable_runtimes[_MAX_MODELS_PER_FETCH:])
        for runtime in due_runtimes:
            if runtime not in deferred_runtimes:
                with self.registry.isolate_failure(runtime.monitor.state.model, now):
                    for output in runtime.process_batch(now, interval_seconds, is_caught_up):
                        self._queue_output(runtime, output)

    def _enqueue_record(self, record: KafkaRecord, now: float) -> None:
        self.offset = record.offset + 1
        self.block_count += 1
        value = record.value or b""
        try:
            block = decode_block(value)
        except ValueError as error:
            self._reject_record(record, str(error))
            return
        if block.command and self._execute_command(block.model, block.command, record.offset, now):
            return
        if not (runtime := self.runtimes.get(block.model)):
            if (block.problems or block.start_offsets or block.command) and not block.count_events():
                return  # A report or a command must not recreate a removed model.
            if len(self.runtimes) >= MAX_MODEL_COUNT:
                if not (evicted_model := self.registry.evict_model()):
                    self._reject_record(record, f"its partition already has {MAX_MODEL_COUNT} models")
                    return
                self._pending_messages += self._publisher.build_model_tombstones(evicted_model)
            runtime = self.registry.add_model(block.model, None, now)
        runtime.enqueue_block(record.offset, block, len(value), now)

    def _reject_record(self, record: KafkaRecord, reason: str) -> None:
        self.unusable_block_count += 1
        kafka, cause = self._setup.config.kafka, f"not a usable block: {reason}"
        self._pending_messages.append(build_dead_letter(kafka, None, kafka.topics.blocks, record, cause))

    def _execute_command(self, model: str, command: Command, offset: int, now: float) -> bool:
        """Return whether `command` removed or reset the model. The model's monitor answers any other command."""
        runtime = self.runtimes.get(model)
        if runtime and offset < runtime.next_offset:
            return False
        if command.action == "remove" and model not in self._setup.config.models:
            self.registry.remove_model(model, "An operator removed the model.")
            self._pending_messages += self._publisher.build_model_tombstones(model)
            self.removed_models = (*self.removed_models, model)[-MAX_MODEL_COUNT:]
            logger.info("Removed %s.", model)
        elif command.action == "reset" and runtime and runtime.failure:
            self.registry.reset_model(model, command, offset, now)
        else:
            return False
        self._models_to_clean.add(model)
        return True

    def report_loss(self, loss: Loss) -> None:
        for model in self.runtimes:
            self._report_problem(model, loss)

    def _report_problem(self, model: str, loss: Loss) -> None:
        with self.registry.isolate_failure(model, monotonic()):
            self._queue_output(self.runtimes[model], self.runtimes[model].report_problem(loss))

    def skip_deleted_records(self, start_offset: int, build_loss: Callable[[range], Loss]) -> None:
        """Continue at the log's `start_offset`. Any of the partition's models may have had blocks before it."""
        for model, runtime in self.runtimes.items():
            if deleted_offsets := range(max(self.offset, runtime.next_offset), start_offset):
                self._report_problem(model, build_loss(deleted_offsets))
        self.offset = max(self.offset, start_offset)

    def _queue_output(self, runtime: ModelRuntime, output: MonitorOutput) -> None:
        if output.decisions:
            self._pending_messages += self._publisher.build_verdict_messages(runtime.monitor.state.model, output)
        runtime.unpublished_policies += output.policies
        runtime.retrain_trigger_count += len(output.retrains)
        if output.policies or output.alerts or output.incidents:
            runtime.has_status_changes = runtime.has_unsaved_changes = True
        if output.alerts or output.incidents:
            self.unsent_alerts += require_deliverable(list(self._publisher.build_alert_messages(output)))
            runtime.has_alert_changes = runtime.must_save = True
        for alert in output.alerts:
            summary = escape_control_characters(alert.summary)
            logger.info("%s: %s is %s (%s). %s", alert.model, alert.kind, alert.state, alert.severity, summary)

    def collect_messages(self, now: float, wall_time: float, with_policies: bool = True) -> list[Message]:
        """Remove and return every pending message except `unsent_alerts`. `wall_time` is in Unix seconds.

        They may be sent before a checkpoint includes them, because duplicates of them are harmless.
        """
        messages, self._pending_messages = self._pending_messages, []
        new_snapshots = {}
        for model, runtime in self.runtimes.items():
            interval_seconds = _STATUS_INTERVAL_SECONDS if runtime.has_status_changes else _HEARTBEAT_INTERVAL_SECONDS
            is_status_due = now - runtime.reported_at >= interval_seconds
            if not (is_status_due or runtime.unpublished_policies or runtime.has_alert_changes):
                continue
            with self.registry.isolate_failure(model, now):
                model_messages = self._collect_policy_messages(model, runtime, wall_time) if with_policies else []
                if runtime.has_alert_changes:
                    model_messages.append(self._publisher.build_open_alerts_message(runtime.monitor))
                runtime.has_alert_changes = False
                if snapshot := self._build_snapshot(model, runtime, wall_time) if is_status_due else None:
                    model_messages.append(self._publisher.build_status_message(snapshot.status))
                    runtime.has_status_changes, runtime.reported_at = False, now
                messages += require_deliverable(model_messages)
                if snapshot:
                    new_snapshots[model] = snapshot
        if new_snapshots:
            self.snapshots = self.snapshots | new_snapshots
        return messages

    def _collect_policy_messages(self, model: str, runtime: ModelRuntime, wall_time: float) -> list[Message]:
        """Return the tombstones of a reset, the new policies, and the tombstones of the forgotten versions."""
        bundles, runtime.unpublished_policies = runtime.unpublished_policies, []
        state, messages = runtime.monitor.state, []
        for version in state.obsolete_versions:  # Its estimator may contain a feature that is now excluded.
            messages += self._publisher.build_version_tombstones(model, version)
            runtime.published_versions.discard(version)
            runtime.has_unsaved_changes = True
        state.obsolete_versions = []
        messages += self._publisher.build_policy_messages(runtime.monitor, bundles, wall_time)
        runtime.published_versions.update(bundle.policy.model_version for bundle in bundles)
        versions = state.versions
        forgotten_versions = runtime.published_versions - versions.keys()
        # The first named version takes over the reference's policy, which still serves a guard that names no version.
        if forgotten_versions != {""} or not versions:
            runtime.published_versions -= forgotten_versions
            for version in sorted(forgotten_versions):
                messages += self._publisher.build_version_tombstones(model, version)
        return messages

    def _build_snapshot(self, model: str, runtime: ModelRuntime, wall_time: float) -> ModelSnapshot:
        snapshot = self.snapshots.get(model)
        is_unchanged = snapshot and runtime.has_pending_blocks and not runtime.has_status_changes
        status = replace(
            snapshot.status if snapshot and is_unchanged else runtime.monitor.get_status(),
            reported_at=wall_time,
            config_version=self._setup.config_version_number,
            configured=model in self._setup.config.models,
        )
        if status.task and (not snapshot or _describe_inference(snapshot.status) != _describe_inference(status)):
            logger.info("%s: %s", model, _describe_inference(status))
        snapshot = snapshot or ModelSnapshot(status, runtime.totals_at_start)
        return snapshot.apply_status(status, runtime.retrain_trigger_count)

    def take_key_cleanups(self) -> dict[str, set[str] | None]:
        """Return, once, the argument of `find_unused_keys` for each model that may have keys that it does not track."""
        models, self._models_to_clean = self._models_to_clean, set()
        runtimes = {model: self.runtimes.get(model) for model in models}
        return {
            model: {*runtime.monitor.state.versions, *runtime.published_versions} if runtime else None
            for model, runtime in runtimes.items()
            if not (runtime and runtime.failure)
        }

    def collect_checkpoints(self, now: float, extra_models: Collection[str]) -> dict[str, ModelCheckpoint]:
        """Return the checkpoints that are required or due, and those of `extra_models`, and mark them as saved."""
        due_models = [
            model
            for model, runtime in self.runtimes.items()
            if runtime.has_unsaved_changes and now >= runtime.checkpoint_due_at
        ]
        due_models.sort(key=lambda model: self.runtimes[model].checkpoint_due_at)
        required_models = [model for model, runtime in self.runtimes.items() if runtime.must_save]
        models = dict.fromkeys([*required_models, *due_models[:_MAX_MODELS_PER_FETCH], *extra_models])
        return {model: self.runtimes[model].create_checkpoint() for model in models}

    def get_checkpointed_offset(self) -> int:
        """Return the first offset of the block topic that some model's checkpoint does not include."""
        unsaved_offsets = (runtime.first_unsaved_offset for runtime in self.runtimes.values())
        return min((offset for offset in unsaved_offsets if offset is not None), default=self.offset)


def _describe_inference(status: ModelStatus) -> str:
    return escape_control_characters(f"Task: {status.task_summary.rstrip('.')}. Features: {status.feature_summary}.")

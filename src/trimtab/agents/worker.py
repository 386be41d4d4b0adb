"""A worker process: the Faust application, from its start to its exit."""

import asyncio
import faulthandler
import gc
import logging
import signal
from collections.abc import AsyncIterable, Awaitable
from contextlib import suppress
from functools import partial
from tempfile import TemporaryDirectory
from time import monotonic, time
from typing import Any

from aiokafka.errors import KafkaError

from trimtab.agents.allocator import use_single_malloc_arena
from trimtab.agents.configuration.follower import ConfigFollower
from trimtab.agents.configuration.handover import anchor_start_time
from trimtab.agents.delivery import deliver_messages
from trimtab.agents.destination_health import DestinationHealth
from trimtab.agents.driver import PassThroughSchema, create_app
from trimtab.agents.fetch import Fetch
from trimtab.agents.health import HealthState
from trimtab.agents.incident_source import WorkerIncidentSource
from trimtab.agents.setup import WorkerSetup
from trimtab.agents.stages import DecodeStage, MonitorStage
from trimtab.config import Config, ConfigFile
from trimtab.errors import BrokerError
from trimtab.outputs.endpoints import serve_endpoints
from trimtab.outputs.notifiers import create_notifiers
from trimtab.outputs.snapshots import PartitionSnapshot, WorkerSnapshot

logger = logging.getLogger("trimtab.worker")
_HEARTBEAT_INTERVAL_SECONDS = 0.5
_SHUTDOWN_STEP_TIMEOUT_SECONDS = 15.0
_CANCEL_TIMEOUT_SECONDS = 3.0


def run_worker(config: Config, file: ConfigFile | None) -> None:
    """Run until SIGINT or SIGTERM, then save all state and return. Any unexpected error is raised.

    Only the `kafka` and `metrics` of `config` are used. The rest is the group's, to which a new `file` is published.
    """
    faulthandler.enable()  # Otherwise a crash in a compiled library would print nothing.
    use_single_malloc_arena()
    worker = Worker()
    with serve_endpoints(config.metrics.host, config.metrics.port, worker.get_snapshot) as metrics_url:
        follower = ConfigFollower(config, file)
        # A fetch allocates many short-lived objects, and scanning them finds no reference cycles.
        gc.freeze()
        gc.set_threshold(50_000, 20, 100)
        with TemporaryDirectory(prefix="trimtab-") as temporary_directory:
            try:
                run_event_loop(worker.run_versions(follower, f"{temporary_directory}/faust", metrics_url))
            except (KafkaError, ConnectionError) as error:  # The CLI would mistake a broken pipe for a closed stdout.
                address = ",".join(config.kafka.servers)
                raise BrokerError(f"lost the connection to Kafka at {address}: {error!r}") from error


def run_event_loop(main: Awaitable[None], cancel_timeout_seconds: float = _CANCEL_TIMEOUT_SECONDS) -> None:
    """Run `main`, then cancel the remaining tasks and wait at most `cancel_timeout_seconds` for them.

    `asyncio.run` would wait for every task to end, and while Kafka is down some of Faust's tasks never do.
    """
    loop = asyncio.new_event_loop()
    try:
        loop.run_until_complete(main)
    finally:
        for task in (tasks := asyncio.all_tasks(loop)):
            task.cancel()
        if tasks:
            loop.run_until_complete(asyncio.wait(tasks, timeout=cancel_timeout_seconds))
        loop.set_exception_handler(lambda *_: None)  # The default would log each unfinished task after the real error.
        loop.close()


class Worker:
    """Runs the two stages and the notifiers, and provides snapshots for the metrics server."""

    def __init__(self) -> None:
        self._stages: tuple[DecodeStage, MonitorStage] | None = None
        self._follower: ConfigFollower | None = None
        self._config_version: int | None = None
        self._health = HealthState()
        self._destination_health: DestinationHealth | None = None

    def get_snapshot(self) -> WorkerSnapshot:
        """The metrics server's threads call this. The containers that it reads are replaced, never mutated."""
        if not self._stages:
            return WorkerSnapshot(unready_reason=self._health.get_unready_reason())
        decode_stage, monitor_stage = self._stages
        owners = monitor_stage.owners
        return WorkerSnapshot(
            models=[snapshot for owner in owners.values() for snapshot in owner.shard.snapshots.values()],
            consumer_lag={
                partition: lag for partition, lag in (decode_stage.lag | monitor_stage.lag).items() if lag is not None
            },
            partitions={
                partition_index: PartitionSnapshot(
                    block_count=owner.shard.block_count,
                    unusable_block_count=owner.shard.unusable_block_count,
                    checkpointed_at=owner.checkpointed_at,
                    evicted_model_count=owner.shard.registry.eviction_count,
                    removed_models=owner.shard.removed_models,
                )
                for partition_index, owner in owners.items()
            },
            destinations=self._destination_health.snapshots if self._destination_health else {},
            config_version=self._config_version,
            has_refused_config=bool(self._follower and self._follower.refused_version),
            unready_reason=self._health.get_unready_reason(),
            unhealthy_reason=self._health.get_unhealthy_reason(),
        )

    async def run_versions(self, follower: ConfigFollower, data_directory: str, metrics_url: str) -> None:
        """Run one Faust application for each version of the configuration, until a signal or the first error."""
        stop_event = asyncio.Event()
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(signal_number, stop_event.set)
        self._follower = follower
        follower.start_following(lambda: [snapshot.status.model for snapshot in self.get_snapshot().models])
        logger.info("Kafka is at %s. Metrics are at %s", ",".join(follower.setup.config.kafka.servers), metrics_url)
        while not stop_event.is_set():
            await self._run_agents(follower, stop_event, data_directory)
        logger.info("Stopped.")

    async def _run_agents(self, follower: ConfigFollower, stop_event: asyncio.Event, data_directory: str) -> None:
        """Run until `stop_event`, a new setup or an error, then shut down. The error is raised after the shutdown."""
        setup = follower.setup
        kafka, self._config_version = setup.config.kafka, setup.config_version_number
        if setup.config_version:
            logger.info("Using configuration version %d.", self._config_version)
        app = create_app(anchor_start_time(kafka, setup.config_version, time()), data_directory)
        decode_stage = DecodeStage(setup, app, partial(follower.fetch_offset_limits, setup.config_version))
        monitor_stage = MonitorStage(setup, app)
        self._stages = decode_stage, monitor_stage
        gc.collect()  # The previous application is in reference cycles, and holds its version's references.
        errors: list[BaseException] = []

        async def stop_on_error(operation: Awaitable[None]) -> None:
            """Faust would restart a failed agent, and continue after the records that it lost."""
            try:
                await operation
            except Exception as error:
                errors.append(error)
                stop_event.set()

        async def decode_events(fetches: AsyncIterable[Fetch]) -> None:
            async for fetch in fetches:
                with self._health.track_activity("decoder"):
                    await stop_on_error(decode_stage.handle_fetch(fetch))

        async def monitor_models(fetches: AsyncIterable[Fetch]) -> None:
            async for fetch in fetches:
                with self._health.track_activity("monitor"):
                    await stop_on_error(monitor_stage.handle_fetch(fetch))

        async def release_partitions(*_: Any, is_shutdown: bool = False, **__: Any) -> None:
            await stop_on_error(decode_stage.release_partitions(is_shutdown))
            await stop_on_error(monitor_stage.release_partitions(is_shutdown))

        topics_by_agent = {
            monitor_models: frozenset([kafka.topics.blocks]),
            decode_events: frozenset(setup.config.get_source_topics()),
        }
        for agent, topics in topics_by_agent.items():
            if topics:
                app.agent(app.topic(*topics, schema=PassThroughSchema(), acks=False), name=agent.__name__)(agent)
        app.on_partitions_revoked.connect(release_partitions)
        app.consumer.agent_topics = list(topics_by_agent.values())

        # Each notifier has its own task, so that a slow destination and its retries delay nothing else.
        notifiers = create_notifiers(setup.config.notify)
        destination_health = DestinationHealth([notifier.name for notifier in notifiers], setup.problem_reporter)
        self._destination_health = destination_health
        incident_source = WorkerIncidentSource(kafka, self.get_snapshot, destination_health)
        notifier_loops = [notifier.send_notifications(incident_source) for notifier in notifiers]
        operations = app.start(), _send_problem_reports(app, setup), *notifier_loops
        tasks = [asyncio.create_task(stop_on_error(operation)) for operation in operations]
        while follower.setup is setup and not (stop_event.is_set() or app.crashed or follower.error):
            self._health.record_heartbeat(_describe_pending_step(app, monitor_stage, kafka.topics.blocks))
            with suppress(TimeoutError):
                await asyncio.wait_for(stop_event.wait(), _HEARTBEAT_INTERVAL_SECONDS)

        next_step = "shutdown" if follower.setup is setup else "a new configuration"
        self._health.record_heartbeat(f"the final checkpoint before {next_step}")
        errors += filter(None, (app.crash_reason, follower.error))
        for shutdown_step in (release_partitions(is_shutdown=True), app.stop()):
            try:
                await asyncio.wait_for(shutdown_step, _SHUTDOWN_STEP_TIMEOUT_SECONDS)
            except TimeoutError:
                if not stop_event.is_set():  # The old consumer might stay in the group, and keep its partitions.
                    errors.append(BrokerError("Kafka did not respond while the worker left its group. Start it again."))
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=_CANCEL_TIMEOUT_SECONDS)
        app.on_partitions_revoked.disconnect(release_partitions)  # Faust keeps receivers in a class attribute.
        destination_health.close()
        if errors:
            raise errors[0]


async def _send_problem_reports(app: Any, setup: WorkerSetup) -> None:
    while True:
        await asyncio.sleep(_HEARTBEAT_INTERVAL_SECONDS)
        if app.rebalancing_count:  # The producer starts before the first rebalance.
            messages = setup.problem_reporter.take_messages(setup.config.kafka.topics.blocks, monotonic())
            await deliver_messages(app.producer, messages)


def _describe_pending_step(app: Any, monitor_stage: MonitorStage, block_topic: str) -> str | None:
    """Return what the worker is waiting for, or None if it is ready. A group member with no partitions is ready."""
    if app.rebalancing or not app.rebalancing_count:
        return "a partition assignment"
    if not app.consumer.is_connected:
        return "Kafka to respond"
    assigned_indices = {index for topic, index in app.consumer.assignment() if topic == block_topic}
    return "models to be restored from their checkpoints" if assigned_indices - set(monitor_stage.owners) else None

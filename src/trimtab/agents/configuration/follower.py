"""Keep a worker's setup at the current version of the group's configuration."""

import logging
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from threading import Lock, Thread
from time import monotonic, sleep, time

from trimtab.agents.configuration.handover import DRAIN_TIMEOUT_SECONDS, compute_offset_limits, wait_until_drained
from trimtab.agents.configuration.publisher import publish_config, validate_config
from trimtab.agents.configuration.shared import SharedConfig
from trimtab.agents.problem_reporter import ProblemReporter
from trimtab.agents.setup import WorkerSetup, prepare_worker
from trimtab.broker.cluster import TopicReader
from trimtab.broker.config_log import ConfigLog, ConfigVersion, EndOffsets, read_config_log
from trimtab.broker.group_progress import has_group_members
from trimtab.broker.provisioning import create_topics
from trimtab.config import Config, ConfigFile
from trimtab.errors import BrokerError, TrimtabError
from trimtab.protocol.problems import Fault, Loss, ProblemCause, Recovery

logger = logging.getLogger("trimtab.worker")
_POLL_INTERVAL_SECONDS = 1.0
_RETRY_INTERVAL_SECONDS = 15.0


class _ConfigLogReader:
    """Reads the configuration topic incrementally. Any thread may call it."""

    def __init__(self, local_config: Config, log: ConfigLog) -> None:
        self.log = log
        self._kafka = local_config.kafka
        self._lock = Lock()
        self._exit_stack = ExitStack()
        self._reader: TopicReader | None = None
        self._end_offset = 0

    def reconnect(self) -> None:
        """Read the whole topic with a new consumer, unless one is open. A failure leaves `log` unchanged."""
        if self._reader:
            return
        try:
            opened_reader = self._kafka.create_cluster_client().open_reader([self._kafka.topics.config])
            with ExitStack() as exit_stack:
                reader, log = exit_stack.enter_context(opened_reader), ConfigLog()
                end_offset = reader.sum_end_offsets()
                log.apply_records(reader.read_to_end())
                self._exit_stack = exit_stack.pop_all()
        except BrokerError as error:
            logger.debug("The configuration was not read: %s", error)
            return
        self.log, self._end_offset, self._reader = log, end_offset, reader

    def refresh_log(self) -> None:
        """Read the records that Kafka has acknowledged by now. After a failure, it does nothing until `reconnect`."""
        with self._lock:
            if not (reader := self._reader):
                return
            try:
                with self._exit_stack as exit_stack:
                    end_offset = reader.sum_end_offsets()
                    if end_offset < self._end_offset:
                        raise BrokerError("the topic was recreated")
                    if end_offset > self._end_offset:
                        self.log.apply_records(reader.read_to_end())
                    self._end_offset, self._exit_stack = end_offset, exit_stack.pop_all()
            except BrokerError as error:
                logger.debug("The configuration was not read: %s", error)
                self._reader = None


class ConfigFollower:
    """A background thread replaces `setup` when the worker should switch to a new version.

    `local_config` has the worker's own `kafka` and `metrics`. Construction publishes `file` if its content is new, and
    raises TrimtabError if this worker cannot run the group's current version.
    """

    def __init__(self, local_config: Config, file: ConfigFile | None) -> None:
        self._local_config, self._kafka = local_config, local_config.kafka
        self._base_directory = file.path.parent if file else Path()
        self._problem_reporter = ProblemReporter()
        self.error: Exception | None = None  # An unexpected error that ended the thread.
        self.refused_version: ConfigVersion | None = None
        self._retry_at = 0.0

        own_content = SharedConfig.from_file(file) if file else SharedConfig()
        log, own_hash = self._publish_if_new(own_content), own_content.compute_content_hash()
        self._reader = _ConfigLogReader(local_config, log)
        version = log.current_version
        is_own_version = not version or version.content_hash == own_hash
        content = SharedConfig.from_log(log, version) if version and not is_own_version else own_content
        self.setup = self._prepare_setup(content, version)
        if file and version and not is_own_version and (old_version := log.find_version(own_hash)):
            logger.warning(
                "%s is old: it was published as version %d, and the group has version %d. This worker follows the "
                "group. To roll back to the file, run `trimtab config apply`.",
                *(file.path, old_version.number, version.number),
            )
        if version and time() - version.published_at < DRAIN_TIMEOUT_SECONDS:
            is_group_reading = partial(has_group_members, self._kafka.create_cluster_client(), self._kafka.prefix)
            self._report_unread_records(wait_until_drained(self._kafka, version.end_offsets, is_group_reading))

    def _publish_if_new(self, content: SharedConfig) -> ConfigLog:
        """Create trimtab's topics, and return the log. A file with no shared table counts as no file."""
        cluster = self._kafka.create_cluster_client()
        log = read_config_log(cluster, self._kafka.topics.config)
        is_new = bool(content.tables) and not log.find_version(content.compute_content_hash())
        if is_new:
            config = content.build_config(self._local_config, self._base_directory)
            config.require_secrets()
            validate_config(config, content)
        self._partition_counts = create_topics(cluster, self._kafka)
        return publish_config(self._kafka, log, content, "run") if is_new else log

    def _prepare_setup(self, content: SharedConfig, version: ConfigVersion | None) -> WorkerSetup:
        config = content.build_config(self._local_config, self._base_directory)
        setup = WorkerSetup(
            config=config,
            references=content.references,
            namings=content.build_namings(config),
            partition_counts=self._partition_counts,
            problem_reporter=self._problem_reporter,
            config_version=version,
        )
        prepare_worker(setup)
        return setup

    def fetch_offset_limits(self, version: ConfigVersion | None) -> EndOffsets:
        """Return where decoding with `version` must stop. Call it between fetching records and decoding them."""
        self._reader.refresh_log()
        return compute_offset_limits(self._reader.log.list_versions_after(version))

    def start_following(self, list_owned_models: Callable[[], Iterable[str]]) -> None:
        """Start the thread. It is a daemon, because its requests block while Kafka is down."""

        def follow_log() -> None:
            try:
                while True:
                    self._reader.reconnect()
                    self._reader.refresh_log()
                    self._take_up_current_version(list_owned_models)
                    sleep(_POLL_INTERVAL_SECONDS)
            except Exception as error:
                self.error = error

        self._reader.reconnect()
        Thread(target=follow_log, name="trimtab-config", daemon=True).start()

    def _take_up_current_version(self, list_owned_models: Callable[[], Iterable[str]]) -> None:
        log, old_setup = self._reader.log, self.setup
        version = log.current_version
        is_retry = version == self.refused_version
        if not version or version == old_setup.config_version or (is_retry and monotonic() < self._retry_at):
            return
        limits = compute_offset_limits(log.list_versions_after(old_setup.config_version))
        limits = {topic: limits[topic] for topic in old_setup.config.get_source_topics() if topic in limits}
        try:
            new_setup = self._prepare_setup(SharedConfig.from_log(log, version), version)
            unread_counts = wait_until_drained(self._kafka, limits, is_group_reading=lambda: True)
        except TrimtabError as error:
            if log.current_version == version:  # Otherwise its chunks may just have been deleted.
                self._refuse_version(version, error, limits, [*old_setup.config.models, *list_owned_models()])
            return
        self._problem_reporter.report_recovery(Recovery(cause=ProblemCause.CONFIG_REFUSED))
        self.setup, self.refused_version = new_setup, None
        self._report_unread_records(unread_counts, old_setup.config)

    def _refuse_version(self, version: ConfigVersion, error: Exception, limits: EndOffsets, models: list[str]) -> None:
        summary = f"A worker cannot use configuration version {version.number}, and keeps its last one: {error}"
        if limits:
            summary += f" It has paused its partitions of {', '.join(limits)}, which that version reads differently."
        if version != self.refused_version:
            logger.error("%s", summary)
        self._problem_reporter.report_fault(models, Fault(cause=ProblemCause.CONFIG_REFUSED, summary=summary))
        self.refused_version, self._retry_at = version, monotonic() + _RETRY_INTERVAL_SECONDS

    def _report_unread_records(self, record_counts: dict[str, int], old_config: Config | None = None) -> None:
        """Report the records that remain in the topics that `setup` no longer reads."""
        old_models = old_config.models if old_config else {}
        for topic in record_counts.keys() - self.setup.config.get_source_topics().keys():
            loss = Loss(
                cause=ProblemCause.TOPIC_DROPPED,
                subject=topic,
                summary=f"The topic {topic} was dropped from the configuration before all of its records were read.",
                record_count=record_counts[topic],
                id=f"{topic}/{self.setup.config_version and self.setup.config_version.id}",
            )
            models = [
                name
                for name, model in old_models.items()
                if any(binding.topic == topic for binding in model.build_bindings())
            ]
            self._problem_reporter.report_loss(models, loss)

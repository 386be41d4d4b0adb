"""The models of one partition: how each is started, set aside, reset, evicted and removed."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import time

from trimtab.agents.checkpoint import ModelCheckpoint
from trimtab.agents.model_runtime import ModelRuntime
from trimtab.agents.quarantine import ModelFailure, create_placeholder_state, resolve_all_alerts
from trimtab.agents.setup import WorkerSetup
from trimtab.calibration.reference import WINDOW_ROW_COUNT
from trimtab.errors import InputError
from trimtab.monitor import Monitor, MonitorOutput
from trimtab.protocol.blocks import Command
from trimtab.settings import Settings
from trimtab.status import COMMAND_SUCCEEDED
from trimtab.streams.applied_offsets import AppliedOffsets

logger = logging.getLogger("trimtab.worker")
MAX_MODEL_COUNT = 1_000  # For each partition.
_DEFAULT_SETTINGS = Settings()
_MIN_RECURRING_EVENT_COUNT = 10  # More than one request gives.
_MAX_EVICTED_NAME_COUNT = 20_000


class ModelRegistry:
    """`queue_output` receives each output of a monitor, and `on_discard` each model whose runtime has been deleted.

    `now` is always in monotonic seconds, and offsets are those of the block topic.
    """

    def __init__(
        self,
        setup: WorkerSetup,
        epoch: int,
        queue_output: Callable[[ModelRuntime, MonitorOutput], None],
        on_discard: Callable[[str], None],
    ) -> None:
        self._setup = setup
        self._epoch = epoch
        self._queue_output = queue_output
        self._on_discard = on_discard
        self._min_policy_version = 0  # Guards would ignore a model's new state if its versions started lower.
        self.runtimes: dict[str, ModelRuntime] = {}
        self.eviction_count = 0
        self._evicted_event_counts: dict[str, int] = {}  # By model, the least recently evicted first.

    def add_model(self, model: str, checkpoint: ModelCheckpoint | None, now: float) -> ModelRuntime:
        """Start `model`, or its placeholder if it is set aside or fails to start."""
        if checkpoint and checkpoint.failure and not checkpoint.failure.is_resumable:
            return self._start_placeholder(checkpoint, checkpoint.failure, now)
        try:
            self._start_monitor(model, checkpoint, now)
        except Exception as error:
            self._set_aside(model, error, checkpoint, now)
        return self.runtimes[model]

    def _start_monitor(self, model: str, checkpoint: ModelCheckpoint | None, now: float) -> None:
        # A model that is not in the configuration keeps its settings, so that `observe` is never lifted by omission.
        state, model_config = checkpoint.state if checkpoint else None, self._setup.config.models.get(model)
        settings = model_config.settings if model_config else state.settings if state else _DEFAULT_SETTINGS
        published_versions = {*state.versions, ""} if state and state.versions else set()
        monitor, bindings = Monitor(model, settings, state), model_config.build_bindings() if model_config else []
        monitor.state.has_label_topic = any(binding.role == "labels" for binding in bindings)
        runtime = self._create_runtime(monitor, checkpoint, now)
        runtime.published_versions |= published_versions
        if reference := self._setup.references.get(model):
            try:
                output = runtime.monitor.set_reference(reference.predictions, reference.labels, reference.file_hash)
            except InputError as error:
                raise InputError(f"the reference of {model}: {error}") from error
            self._queue_output(runtime, output)
        if checkpoint and checkpoint.failure:
            self._queue_output(runtime, runtime.report_problem(checkpoint.failure.build_loss(time())))
        origin = f"a checkpoint of {state.totals.predictions:,} predictions" if state else "the start"
        logger.info("Monitoring %s, from %s.", model, origin)

    def _create_runtime(self, monitor: Monitor, checkpoint: ModelCheckpoint | None, now: float) -> ModelRuntime:
        runtime = self.runtimes[monitor.state.model] = ModelRuntime(monitor, checkpoint, now)
        self._queue_output(runtime, monitor.claim_epoch(self._epoch))
        monitor.state.policy_version = max(monitor.state.policy_version, self._min_policy_version)
        return runtime

    def _start_placeholder(self, checkpoint: ModelCheckpoint, failure: ModelFailure, now: float) -> ModelRuntime:
        model = checkpoint.state.model
        runtime = self._create_runtime(Monitor(model, _DEFAULT_SETTINGS, checkpoint.state), checkpoint, now)
        runtime.failure = failure
        self._queue_output(runtime, runtime.report_problem(failure.build_fault(model, time())))
        logger.error("%s is set aside. %s", model, failure.summary)
        return runtime

    @contextmanager
    def isolate_failure(self, model: str, now: float) -> Iterator[None]:
        """Set `model` aside if the `with` block raises. Its state may then be partly updated, and is never saved."""
        try:
            yield
        except Exception as error:
            if self.runtimes[model].failure:
                raise  # A placeholder holds nothing of the model, so its failure is the worker's.
            self._set_aside(model, error, None, now)

    def _set_aside(self, model: str, error: Exception, checkpoint: ModelCheckpoint | None, now: float) -> None:
        """`checkpoint` is needed if the model has no runtime yet."""
        logger.error("The monitor of %s failed.", model, exc_info=error)
        if runtime := self.runtimes.get(model):
            checkpoint = runtime.create_checkpoint()
            self._release_runtime(runtime)
        placeholder = create_placeholder_state(model, checkpoint.state if checkpoint else None)
        checkpoint = ModelCheckpoint(placeholder, AppliedOffsets(), checkpoint.offset if checkpoint else 0)
        self._start_placeholder(checkpoint, ModelFailure.from_processing_error(error), now)

    def _release_runtime(self, runtime: ModelRuntime) -> None:
        self._min_policy_version = max(self._min_policy_version, runtime.monitor.state.policy_version)
        self._on_discard(runtime.monitor.state.model)

    def remove_model(self, model: str, explanation: str) -> None:
        """Delete the model's state, if it has any, and resolve its alerts with `explanation`."""
        if runtime := self.runtimes.pop(model, None):
            self._queue_output(runtime, resolve_all_alerts(runtime.monitor.state, explanation, time()))
            self._release_runtime(runtime)

    def reset_model(self, model: str, command: Command, offset: int, now: float) -> None:
        """Replace a placeholder with a new state. `offset` is that of `command`."""
        self.remove_model(model, "An operator started the model afresh.")
        runtime = self.add_model(model, None, now)
        runtime.next_offset = offset + 1
        result = f"it was set aside again. {runtime.failure.summary.rstrip('.')}" if runtime.failure else None
        runtime.monitor.state.command_results[command.id] = result or COMMAND_SUCCEEDED

    def evict_model(self) -> str | None:
        """Remove and return the least recently used of the unconfigured models with too few events for a policy.

        Names that recur go last. Their events count across evictions, so that a slow model outlasts a fast flood.
        Returns None if there is no such model.
        """
        evicted_counts = self._evicted_event_counts
        candidates = {
            model: (event_count + evicted_counts.get(model, 0) >= _MIN_RECURRING_EVENT_COUNT, runtime.last_offset)
            for model, runtime in self.runtimes.items()
            if (event_count := runtime.count_events()) < WINDOW_ROW_COUNT
            and model not in self._setup.config.models
            and not runtime.failure
            and not runtime.published_versions
            and runtime.monitor.state.settings == _DEFAULT_SETTINGS
        }
        if model := min(candidates, key=candidates.__getitem__, default=None):
            evicted_counts[model] = evicted_counts.pop(model, 0) + self.runtimes[model].count_events()
            if len(evicted_counts) > _MAX_EVICTED_NAME_COUNT:
                del evicted_counts[next(iter(evicted_counts))]
            self.remove_model(model, "The model was evicted.")
            self.eviction_count += 1
            if self.eviction_count.bit_count() == 1:
                logger.warning(
                    "Evicted the model %s (%d in total), because its partition has %d models. Check that no guard is "
                    "named after a request.",
                    *(model, self.eviction_count, MAX_MODEL_COUNT),
                )
        return model

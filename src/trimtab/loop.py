"""The control loop in one process, with no Kafka: guards connected directly to a monitor."""

import logging
from collections import deque
from collections.abc import Callable
from pathlib import Path
from threading import Event, Lock, Thread
from time import time
from typing import Any, Self

import msgspec
from threadpoolctl import ThreadpoolController

from trimtab.alerts.retrain import RetrainEvent
from trimtab.columnar.values import to_feature_name
from trimtab.config import convert_config
from trimtab.errors import InputError
from trimtab.files.reference import read_reference
from trimtab.guard.guard import Guard
from trimtab.guard.kafka_thread import FLUSH_INTERVAL_SECONDS
from trimtab.guard.local import LocalGuard
from trimtab.monitor import Monitor, MonitorOutput
from trimtab.outputs.text import escape_control_characters
from trimtab.protocol.policy import POLICY_DELAY_SECONDS, PolicyBundle
from trimtab.protocol.topics import validate_model_name
from trimtab.settings import Settings
from trimtab.status import Alert, ModelStatus

log = logging.getLogger("trimtab.loop")


class Loop:
    """One model's monitor and its guards. docs/loop.md describes the parameters.

    A background thread calls `step`. With a `clock`, the loop is a simulation, and the caller must call `step`.
    """

    def __init__(
        self,
        model: str,
        *,
        reference: str | Path | None = None,
        clock: Callable[[], float] | None = None,
        on_alert: Callable[[Alert], object] | None = None,
        on_retrain: Callable[[RetrainEvent], object] | None = None,
        **settings: Any,
    ) -> None:
        self.model = validate_model_name(model)
        self._clock, self._is_simulation = clock or time, bool(clock)
        self._on_alert, self._on_retrain = on_alert, on_retrain
        model_settings = convert_config(settings, Settings)
        self._monitor = Monitor(model, model_settings)
        # On many threads, small fits are slower and not reproducible. OpenMP's limit affects only the calling thread.
        self._openmp = ThreadpoolController().select(user_api="openmp")
        self._guards: list[LocalGuard] = []
        self._pending_policies: deque[tuple[float, PolicyBundle]] = deque()  # Each with its delivery time.
        self._delivered_policies: dict[str, PolicyBundle] = {}  # The latest of each model version.
        self._last_step_time = self._clock()
        self._lock, self._close_requested = Lock(), Event()
        if reference is not None:
            with self._openmp.limit(limits=1):
                output = self._monitor.set_reference(*read_reference(Path(reference), model_settings))
            self._delivered_policies = {bundle.policy.model_version: bundle for bundle in output.policies}
        self._thread = None if clock else Thread(target=self._run_steps, name="trimtab-loop", daemon=True)
        if self._thread:
            self._thread.start()

    def guard(self, version: str | int = "", **options: Any) -> Guard:
        """Create a guard for a model version. `options` are its `feature_names`, `classes` and `queue_size`."""
        with self._lock:
            guard = LocalGuard(self.model, self._monitor.get_naming(), version=version, clock=self._clock, **options)
            if bundle := self._delivered_policies.get(to_feature_name(version)):
                guard.set_policy(bundle)
            guard.set_alerts(self._monitor.get_open_alerts())
            self._guards.append(guard)
        return guard

    def step(self) -> None:
        """Process the guards' queued events, deliver the policies that are due, and run the callbacks."""
        with self._lock, self._openmp.limit(limits=1):
            now = self._clock()
            blocks = [block for guard in self._guards for block in guard.drain_blocks()]
            outputs = []
            # A simulation's step may be long. If it has events, its duration must not count as time without traffic.
            if not (self._is_simulation and blocks):
                outputs.append(self._monitor.process_tick(max(now - self._last_step_time, 0.0)))
            outputs += map(self._monitor.process_block, blocks)
            self._last_step_time = now
            self._deliver_policies([bundle for output in outputs for bundle in output.policies], now)
            if any(output.alerts for output in outputs):
                for guard in self._guards:
                    guard.set_alerts(self._monitor.get_open_alerts())
        for output in outputs:
            self._dispatch_events(output)

    def status(self) -> ModelStatus:
        """Return what `trimtab status --json` would show, as of the last step."""
        with self._lock:
            return self._monitor.get_status()

    def save_policy(self, path: str | Path) -> None:
        """Write the current policy for `Guard.from_file`. Raises InputError if there is none."""
        with self._lock:
            bundle = self._monitor.get_policy()
        if bundle is None:
            raise InputError(f"{self.model} has no policy yet. It needs a reference, 200 predictions or 100 labels.")
        Path(path).write_bytes(msgspec.json.encode(bundle))

    def close(self) -> None:
        """Process the queued events, and stop. The guards keep their last policy, and stop reporting."""
        self._close_requested.set()
        if self._thread:
            self._thread.join()
        for guard in self._guards:
            guard.close()
        self.step()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _deliver_policies(self, new_policies: list[PolicyBundle], now: float) -> None:
        """Schedule `new_policies`, and give each guard the latest policy of its version that is due at `now`."""
        # A simulation has the delay of a worker's policy, so that its results are no better than a deployment's.
        delay_seconds = POLICY_DELAY_SECONDS if self._is_simulation else 0.0
        self._pending_policies += [(min(bundle.policy.time, now) + delay_seconds, bundle) for bundle in new_policies]
        due_policies = {}
        while self._pending_policies and self._pending_policies[0][0] <= now:
            _, bundle = self._pending_policies.popleft()
            due_policies[bundle.policy.model_version] = bundle
        self._delivered_policies = {
            version: bundle
            for version, bundle in (self._delivered_policies | due_policies).items()
            if version in self._monitor.state.versions
        }
        for guard in self._guards:
            if guard.version in due_policies:
                guard.set_policy(due_policies[guard.version])

    def _dispatch_events(self, output: MonitorOutput) -> None:
        for alert in output.alerts:
            level = logging.INFO if alert.severity == "info" or alert.state == "resolved" else logging.WARNING
            summary = escape_control_characters(alert.summary)
            log.log(level, "%s: %s is %s. %s", alert.model, alert.kind, alert.state, summary)
            self._run_callback(self._on_alert, alert)
        for retrain_event in output.retrains:
            self._run_callback(self._on_retrain, retrain_event)

    def _run_callback[T](self, callback: Callable[[T], object] | None, event: T) -> None:
        """The callback's exception is raised in a simulation, and logged otherwise."""
        try:
            if callback:
                callback(event)
        except Exception:
            if self._is_simulation:
                raise
            log.exception("A callback failed in the loop of model %s", self.model)

    def _run_steps(self) -> None:
        while not self._close_requested.wait(FLUSH_INTERVAL_SECONDS):
            try:
                self.step()
            except Exception:  # The service is still running, so policy updates must continue.
                log.exception("A step failed in the loop of model %s", self.model)

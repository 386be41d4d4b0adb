"""Run trimtab's loop in this process or on a real worker. Both give a simulation the same interface."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

import msgspec
import pandas as pd
import simpy

from trimtab import Guard, Loop
from trimtab.errors import BrokerError

START_UNIX_SECONDS = 1_767_225_600.0  # Simulated time starts at 2026-01-01 00:00 UTC.
_WORKER_TIMEOUT_SECONDS = 90.0
_TRIMTAB_COMMAND = [sys.executable, "-m", "trimtab"]


@dataclass(frozen=True)
class Deployment:
    """A running loop, and the SimPy environment whose clock it uses."""

    env: simpy.Environment
    create_guard: Callable[..., Guard]  # Takes an optional model version.
    get_status: Callable[[], dict[str, Any]]  # The model's entry in `trimtab status --json`, with its open alerts.


@dataclass(frozen=True)
class Worker:
    """A running `trimtab run` process."""

    config_path: Path
    get_status: Callable[[], dict[str, Any]]


@contextmanager
def open_loop(model_name: str, reference: pd.DataFrame, **options: Any) -> Iterator[Loop]:
    """Yield a `Loop` whose reference data is a DataFrame instead of a file."""
    with TemporaryDirectory() as temporary_directory:
        reference.to_csv(path := Path(temporary_directory, "reference.csv"), index=False)
        with Loop(model_name, reference=path, **options) as loop:
            yield loop


@contextmanager
def deploy_in_process(
    model_name: str, reference: pd.DataFrame, settings: dict[str, Any], step_seconds: float
) -> Iterator[Deployment]:
    """Yield a deployment that calls `Loop.step` every `step_seconds` of simulated time."""
    env = simpy.Environment()
    with open_loop(model_name, reference, clock=lambda: START_UNIX_SECONDS + env.now, **settings) as loop:

        def step_loop() -> Iterator[simpy.Event]:
            while True:
                yield env.timeout(step_seconds)
                loop.step()

        env.process(step_loop())
        yield Deployment(env, loop.guard, lambda: msgspec.to_builtins(loop.status()))


@contextmanager
def start_worker(
    model_name: str, reference: pd.DataFrame, settings: dict[str, Any], bootstrap_servers: str, output_directory: Path
) -> Iterator[Worker]:
    """Yield a worker once it monitors the model, with `reference` and `settings`. It is terminated on exit."""
    # A unique prefix separates the topics and the consumer group from earlier runs and from other deployments.
    run_directory = output_directory / f"trimtab-example-{uuid4().hex[:8]}"
    config_path = _write_config(run_directory, model_name, reference, settings, bootstrap_servers)
    log_path = run_directory / "worker.log"
    with ExitStack() as stack:
        log_file = stack.enter_context(log_path.open("wb"))
        worker = subprocess.Popen([*_TRIMTAB_COMMAND, "run", "--config", config_path], stdout=log_file, stderr=log_file)
        stack.enter_context(worker)
        stack.callback(worker.terminate)

        def wait_for_status() -> dict[str, Any]:
            command = [*_TRIMTAB_COMMAND, "status", "--json", "--config", config_path]
            deadline = time.monotonic() + _WORKER_TIMEOUT_SECONDS
            while worker.poll() is None and time.monotonic() < deadline:
                result = subprocess.run(command, capture_output=True)
                if not result.returncode and (model_status := json.loads(result.stdout)["models"].get(model_name)):
                    return model_status
                time.sleep(1)
            raise BrokerError(
                f"the worker is not monitoring {model_name}. End of {log_path}:\n{log_path.read_text()[-1_000:]}"
            )

        wait_for_status()
        print(f"  To see its status, run: trimtab status --config {config_path}", flush=True)
        yield Worker(config_path, wait_for_status)


@contextmanager
def deploy_on_worker(
    model_name: str,
    reference: pd.DataFrame,
    settings: dict[str, Any],
    *,
    time_scale: float,
    bootstrap_servers: str,
    output_directory: Path,
) -> Iterator[Deployment]:
    """Start a worker, and yield a deployment that uses it. `time_scale` is wall-clock seconds per simulated second."""
    with ExitStack() as stack:
        worker = stack.enter_context(start_worker(model_name, reference, settings, bootstrap_servers, output_directory))
        env = simpy.RealtimeEnvironment(factor=time_scale, strict=False)
        options = {"clock": lambda: START_UNIX_SECONDS + env.now, "cache_dir": worker.config_path.parent}

        def create_guard(version: str = "") -> Guard:
            guard = stack.enter_context(Guard.from_config(worker.config_path, model_name, version=version, **options))
            deadline = time.monotonic() + _WORKER_TIMEOUT_SECONDS
            while not guard.stats().connected and time.monotonic() < deadline:
                time.sleep(0.05)
            # Exclude the connection time from the schedule. Otherwise the simulation runs unthrottled to catch up.
            env.real_start = time.monotonic() - env.now * time_scale
            return guard

        yield Deployment(env, create_guard, worker.get_status)


def _write_config(
    directory: Path, model_name: str, reference: pd.DataFrame, settings: dict[str, Any], bootstrap_servers: str
) -> Path:
    """Create `directory` with reference.csv and trimtab.toml in it, and return the path of trimtab.toml."""
    directory.mkdir()
    reference.to_csv(directory / "reference.csv", index=False)
    tables = {
        "kafka": {"bootstrap_servers": bootstrap_servers, "prefix": directory.name, "partitions": 1},
        "metrics": {"port": 0},
        f"models.{model_name}": {"reference": "reference.csv", **settings},
    }
    lines = []
    for table, values in tables.items():
        lines += [f"[{table}]", *[f"{key} = {json.dumps(value)}" for key, value in values.items()], ""]
    (config_path := directory / "trimtab.toml").write_text("\n".join(lines))
    return config_path

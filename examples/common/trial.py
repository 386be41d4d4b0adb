"""The definition of an example, and the state of one run of it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from examples.common.deployment import Deployment, deploy_in_process, deploy_on_worker


@dataclass(kw_only=True)
class Trial:
    """One run of an example with one seed: its options, and the results that it has recorded."""

    example_name: str
    seed: int
    output_directory: Path
    bootstrap_servers: str | None = None  # None runs the loop in process.
    is_quick: bool = False
    results: list[dict[str, Any]] = field(default_factory=list)  # Rows of results.csv.
    plot_data: dict[str, pd.DataFrame] = field(default_factory=dict)  # Other data that the plot needs, by name.

    def create_rng(self, stream_index: int = 0) -> np.random.Generator:
        """Return a new generator for this seed and `stream_index`, so that every policy gets the same inputs."""
        return np.random.default_rng([self.seed, stream_index])

    def record(self, table: str, row: str, metrics: dict[str, float]) -> None:
        """Add one row to a table. The report shows each metric's mean and standard deviation over the seeds."""
        for metric, value in metrics.items():
            self.results.append({"seed": self.seed, "table": table, "row": row, "measure": metric, "value": value})

    def deploy(
        self, reference: pd.DataFrame, duration_seconds: float, step_seconds: float, **settings: Any
    ) -> AbstractContextManager[Deployment]:
        """Start trimtab's loop with the model `settings`, for a simulation of about `duration_seconds`.

        In process, the loop runs every `step_seconds`. Both durations are in simulated time.
        """
        if not self.bootstrap_servers:
            return deploy_in_process(self.example_name, reference, settings, step_seconds)
        wall_clock_seconds = 3 if self.is_quick else 40  # Throttles the simulation so that the worker does not lag.
        return deploy_on_worker(
            self.example_name,
            reference,
            settings,
            time_scale=wall_clock_seconds / duration_seconds,
            bootstrap_servers=self.bootstrap_servers,
            output_directory=self.output_directory,
        )


@dataclass(frozen=True)
class Example:
    """An example system. `make example` finds it as `EXAMPLE` in examples/NAME/experiment.py."""

    trace_generators: dict[str, Callable[[], pd.DataFrame]]  # By trace name: a function that returns a synthetic one.
    run_trial: Callable[..., None]  # Takes a `Trial`, and each trace as a keyword argument.
    plot_results: Callable[[Figure, list[Trial]], None]
    default_seed_count: int = 5

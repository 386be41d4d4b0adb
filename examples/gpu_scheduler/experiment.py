"""Compare the rules, the model and the guarded model, and inject three faults for trimtab to detect."""

import logging
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any

import numpy as np
import pandas as pd
import simpy

from examples.common.comparison import POLICIES_TABLE
from examples.common.trial import Example, Trial
from examples.gpu_scheduler.audit import (
    BAD_VERSION_SCENARIO,
    FAULT_TASK_INDEX,
    HEALTHY_SCENARIO,
    OBSERVE_SCENARIO,
    OVERHEAT_SCENARIO,
    AlertRecorder,
)
from examples.gpu_scheduler.cluster import Cluster
from examples.gpu_scheduler.hold import HoldStore
from examples.gpu_scheduler.model import SlowdownModel
from examples.gpu_scheduler.plot import ALLOCATED_METRIC, CHANGES_TABLE, GOODPUT_METRIC, WAIT_METRIC, plot_results
from examples.gpu_scheduler.rules import Rules
from examples.gpu_scheduler.system import SETTINGS, Scheduler
from examples.gpu_scheduler.traces import generate_node_trace, generate_pod_trace, sample_jobs, sample_nodes
from trimtab import Guard

FEATURES = ["task_gpus", "task_cpu_share", "pool", "gpu_neighbours", "cpu_load", "temperature"]
_LOOP_STEP_SECONDS = 900.0

logging.getLogger("trimtab.loop").addHandler(logging.NullHandler())  # AlertRecorder already prints the alerts.


@dataclass
class Simulation:
    """Runs schedulers on identical nodes, jobs and outages. Each run returns the result of `Cluster.run_jobs`.

    If a run is given two `models`, the second replaces the first at `FAULT_TASK_INDEX`.
    """

    trial: Trial
    nodes: pd.DataFrame
    jobs: pd.DataFrame
    rules: Rules

    def run_unguarded(self, *models: SlowdownModel | None, jobs: pd.DataFrame | None = None) -> pd.DataFrame:
        """Run without trimtab's loop. A model of None uses only the rules."""
        guard = Guard("unguarded", None)  # A guard with no policy accepts every prediction.
        schedulers = [Scheduler(self.rules, guard, model) for model in models]
        return self._run_schedulers(simpy.Environment(), schedulers, self.jobs if jobs is None else jobs)

    def run_guarded(
        self,
        scenario: str,
        reference: pd.DataFrame,
        *models: SlowdownModel,
        job_count: int | None = None,
        **settings: Any,
    ) -> pd.DataFrame:
        """Run the first `job_count` jobs (default: all) with trimtab's loop, and record its alerts."""
        jobs = self.jobs[:job_count]
        hold_directory = self.trial.output_directory / "holds" / f"{scenario.replace(' ', '-')}-{self.trial.seed}"
        for stale_path in [*hold_directory.glob("*.held"), *hold_directory.glob("*.cleared")]:
            stale_path.unlink()
        if self.trial.is_quick:
            settings["estimator"] = "mahalanobis"  # `auto` fits several estimators, which dominates the run time.
        duration_seconds = jobs.arrival_time.iloc[-1]
        with self.trial.deploy(reference, duration_seconds, _LOOP_STEP_SECONDS, **SETTINGS, **settings) as deployment:
            holds = HoldStore(hold_directory)
            schedulers = [
                Scheduler(self.rules, deployment.create_guard(f"v{version}"), model, holds)
                for version, model in enumerate(models, 1)
            ]
            recorder = AlertRecorder(deployment.env, schedulers[0].guard, jobs.arrival_time)
            outcomes = self._run_schedulers(deployment.env, schedulers, jobs, overheats=scenario == OVERHEAT_SCENARIO)
        self.trial.plot_data[scenario] = outcomes
        recorder.record_results(self.trial, scenario)
        return outcomes

    def _run_schedulers(
        self, env: simpy.Environment, schedulers: list[Scheduler], jobs: pd.DataFrame, overheats: bool = False
    ) -> pd.DataFrame:
        cluster = Cluster(env, self.nodes, self.trial.create_rng(1))
        fault_time = self.jobs.arrival_time.iloc[FAULT_TASK_INDEX]
        return cluster.run_jobs(
            jobs, lambda: schedulers[-1 if env.now >= fault_time else 0], fault_time if overheats else inf
        )


def run_trial(trial: Trial, gpu_nodes: pd.DataFrame, gpu_pods: pd.DataFrame) -> None:
    nodes = sample_nodes(gpu_nodes, trial.create_rng())
    draw_jobs = partial(sample_jobs, gpu_pods, nodes)
    training_count, reference_count, test_count = (1_500, 1_500, 1_900) if trial.is_quick else (5_000, 3_000, 6_000)
    jobs = draw_jobs(FAULT_TASK_INDEX + test_count, trial.create_rng(2))
    simulation = Simulation(trial, nodes, jobs, Rules.from_file())
    history = simulation.run_unguarded(None, jobs=draw_jobs(training_count, trial.create_rng(3)))
    history = history.dropna(subset=FEATURES)
    healthy_model = SlowdownModel(history[FEATURES], history.slowdown)
    # An injected training bug: the features and the labels are sorted independently.
    bad_model = SlowdownModel(
        history[FEATURES].sort_values("cpu_load", ascending=False), history.slowdown.sort_values()
    )
    validation = simulation.run_unguarded(healthy_model, jobs=draw_jobs(reference_count, trial.create_rng(4)))
    validation = validation.dropna(subset="prediction")
    reference = validation[[*FEATURES, "prediction"]].assign(label=validation.slowdown, model_version="v1")

    rules_metrics = compute_metrics(simulation.run_unguarded(None), nodes)
    trial.record(POLICIES_TABLE, "rules alone", rules_metrics)
    for policy_name, outcomes in {
        "healthy model alone": simulation.run_unguarded(healthy_model),
        "healthy model, guarded": simulation.run_guarded(HEALTHY_SCENARIO, reference, healthy_model),
        "bad model alone": simulation.run_unguarded(healthy_model, bad_model),
        "bad model, guarded": simulation.run_guarded(BAD_VERSION_SCENARIO, reference, healthy_model, bad_model),
    }.items():
        metrics = compute_metrics(outcomes, nodes)
        trial.record(POLICIES_TABLE, policy_name, metrics)
        changes = {key: metrics[key] - rules_metrics[key] for key in (WAIT_METRIC, ALLOCATED_METRIC, GOODPUT_METRIC)}
        trial.record(CHANGES_TABLE, policy_name, changes)
    overheat_count, observe_count = (900, 1_500) if trial.is_quick else (1_500, 2_000)
    simulation.run_guarded(OVERHEAT_SCENARIO, reference, healthy_model, job_count=FAULT_TASK_INDEX + overheat_count)
    simulation.run_guarded(OBSERVE_SCENARIO, reference, healthy_model, job_count=observe_count, observe=True)


def compute_metrics(outcomes: pd.DataFrame, nodes: pd.DataFrame) -> dict[str, float]:
    """Summarize the tasks from `FAULT_TASK_INDEX` on. A slowdown increases a task's GPU time, but not its work."""
    outcomes = outcomes[FAULT_TASK_INDEX:]
    available_gpu_seconds = nodes.gpu.sum() * np.ptp(outcomes.arrival_time)
    work_gpu_seconds = outcomes.work_seconds * outcomes.task_gpus
    return {
        WAIT_METRIC: outcomes.wait_seconds.mean(),
        "waited, %": 100 * (outcomes.wait_seconds > 1).mean(),
        "withdrawn, %": 100 * (outcomes.type == "withdrawn").mean(),
        ALLOCATED_METRIC: 100 * (work_gpu_seconds * outcomes.slowdown).sum() / available_gpu_seconds,
        GOODPUT_METRIC: 100 * work_gpu_seconds.sum() / available_gpu_seconds,
        "by the model, %": 100 * (outcomes.type == "ai_optimized").mean(),
    }


EXAMPLE = Example({"gpu_nodes": generate_node_trace, "gpu_pods": generate_pod_trace}, run_trial, plot_results)

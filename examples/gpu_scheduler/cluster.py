"""A simulated cluster. The traces have no data on speed, temperature or outages, so those models are synthetic."""

from collections.abc import Callable, Iterator
from math import exp, inf
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import simpy

from examples.common.deployment import START_UNIX_SECONDS
from examples.gpu_scheduler.model import Features, extract_features
from examples.gpu_scheduler.record import Decision
from examples.gpu_scheduler.resources import MILLI_PER_GPU, Node, Task
from examples.gpu_scheduler.system import Scheduler

QUEUE_TIMEOUT_SECONDS = 7_200.0  # A task that waits this long is withdrawn.
_SENSOR_INTERVAL_SECONDS = 300.0
_POOL_SLOWDOWNS = (0.0, 0.5, 0.25)  # Added to the slowdown of a task that uses a whole GPU.
_NODE_FAILURE_PROBABILITY, _SENSOR_FAILURE_PROBABILITY = 0.005, 0.002  # Per sensor interval.

type Job = Any  # A row of `traces.sample_jobs`, from `itertuples`.


class _SensorState(NamedTuple):
    temperature_offset: float  # °C.
    has_temperature: bool
    has_cpu_load: bool


class Cluster:
    """Runs jobs on `nodes`, the result of `traces.sample_nodes`. The queue is FIFO with backfilling."""

    def __init__(self, env: simpy.Environment, nodes: pd.DataFrame, rng: np.random.Generator) -> None:
        self._env, self._rng = env, rng
        self.nodes = [
            Node(
                name=node.sn,
                pool=node.model,
                cpu=node.cpu_milli,
                free_cpu=node.cpu_milli,
                free_memory=node.memory_mib,
                free_gpus=[MILLI_PER_GPU] * node.gpu,
            )
            for node in nodes.itertuples()
        ]
        self._pool_slowdowns = dict(zip(nodes.model.unique(), _POOL_SLOWDOWNS, strict=True))
        self._idle_temperatures = dict(zip(nodes.sn, rng.normal(45, 4, len(nodes)).tolist(), strict=True))
        self._sensor_states: dict[str, _SensorState] = {}
        self._queue: list[Job] = []
        self._outcomes: list[dict[str, Any]] = []

    def run_jobs(
        self, jobs: pd.DataFrame, get_scheduler: Callable[[], Scheduler], overheat_time: float = inf
    ) -> pd.DataFrame:
        """Return one outcome per job, in order of arrival. Times are in simulated seconds.

        `get_scheduler` returns the scheduler that is currently deployed. The first pool overheats at `overheat_time`.
        """
        self._get_scheduler, self._job_count, self._all_finished = get_scheduler, len(jobs), self._env.event()
        self._env.process(self._poll_nodes(overheat_time))
        self._env.process(self._submit_jobs(jobs))
        self._env.run(self._all_finished)
        return pd.DataFrame(self._outcomes).sort_values("arrival_time", ignore_index=True)

    def _compute_slowdown(self, features: Features, noise: float) -> float:
        """Return run time divided by work, given standard normal `noise`.

        A slow pool, a high temperature, GPU sharing and CPU load each increase it. Sharing also increases its variance.
        """
        gpu_fraction, shared_fraction = min(features["task_gpus"], 1), features["gpu_neighbours"]
        throttling = 0.02 * max(features["temperature"] - 65, 0)
        hardware_penalty = gpu_fraction * (self._pool_slowdowns[features["pool"]] + throttling)
        contention_penalty = 0.8 * shared_fraction + 0.5 * features["cpu_load"] ** 2
        return (1 + hardware_penalty + contention_penalty) * exp(noise * (0.04 + 0.2 * shared_fraction))

    def _poll_nodes(self, overheat_time: float) -> Iterator[simpy.Event]:
        """Periodically resample health and sensors, withdraw jobs that have timed out, and retry the others."""
        while True:
            noises = self._rng.normal(0, 2, len(self.nodes)).tolist()
            draws = self._rng.random((3, len(self.nodes))).tolist()
            for node, noise, health_draw, temperature_draw, cpu_draw in zip(self.nodes, noises, *draws, strict=True):
                is_overheating = self._env.now >= overheat_time and node.pool == self.nodes[0].pool
                node.is_healthy = health_draw > _NODE_FAILURE_PROBABILITY
                self._sensor_states[node.name] = _SensorState(
                    temperature_offset=noise + 60 * is_overheating,
                    has_temperature=temperature_draw > _SENSOR_FAILURE_PROBABILITY,
                    has_cpu_load=cpu_draw > _SENSOR_FAILURE_PROBABILITY,
                )
                self._update_readings(node)
            for job in [job for job in self._queue if self._env.now - job.arrival_time >= QUEUE_TIMEOUT_SECONDS]:
                self._queue.remove(job)
                self._record_outcome(job, {"wait_seconds": QUEUE_TIMEOUT_SECONDS, "type": "withdrawn"})
            self._retry_queued_jobs(self.nodes)
            yield self._env.timeout(_SENSOR_INTERVAL_SECONDS)

    def _update_readings(self, node: Node) -> None:
        sensors = self._sensor_states[node.name]
        temperature = self._idle_temperatures[node.name] + 30 * node.compute_gpu_utilization()
        node.temperature = round(temperature + sensors.temperature_offset, 1) if sensors.has_temperature else None
        node.cpu_load = 1 - node.free_cpu / node.cpu if sensors.has_cpu_load else None

    def _submit_jobs(self, jobs: pd.DataFrame) -> Iterator[simpy.Event]:
        for job in jobs.itertuples():
            yield self._env.timeout(max(job.arrival_time - self._env.now, 0))
            if not self._try_start_job(job):
                self._queue.append(job)

    def _retry_queued_jobs(self, nodes: list[Node]) -> None:
        """Retry only the jobs that fit on one of `nodes`, so that each job has at most one `failed` record."""
        rules = self._get_scheduler().rules
        self._queue = [
            job
            for job in self._queue
            if all(rules.find_violated_constraint(job.task, node) for node in nodes) or not self._try_start_job(job)
        ]

    def _try_start_job(self, job: Job) -> bool:
        scheduler = self._get_scheduler()
        decision = scheduler.schedule_task(job.task, self.nodes, START_UNIX_SECONDS + self._env.now)
        if not decision.selected:
            return False
        task, node = job.task, decision.selected.node
        features, gpu_indices = extract_features(task, node), node.select_gpus(task)
        slowdown = self._compute_slowdown(features | {"cpu_load": 1 - node.free_cpu / node.cpu}, job.slowdown_noise)
        node.service_classes.append(task.service_class)
        self._update_allocation(task, node, gpu_indices, sign=1)
        wait_seconds = self._env.now - job.arrival_time
        outcome = features | {"wait_seconds": wait_seconds, "type": decision.type, "slowdown": slowdown}
        self._env.process(self._run_job(job, gpu_indices, scheduler, decision, outcome))
        return True

    def _run_job(
        self, job: Job, gpu_indices: list[int], scheduler: Scheduler, decision: Decision, outcome: dict[str, Any]
    ) -> Iterator[simpy.Event]:
        yield self._env.timeout(job.work_seconds * outcome["slowdown"])
        node = decision.selected.node
        node.service_classes.remove(job.task.service_class)
        self._update_allocation(job.task, node, gpu_indices, sign=-1)
        scheduler.report_slowdown(decision, outcome["slowdown"])
        prediction = decision.ranking.best_slowdown if decision.ranking else None
        self._record_outcome(job, outcome | {"prediction": prediction})
        self._retry_queued_jobs([node])

    def _update_allocation(self, task: Task, node: Node, gpu_indices: list[int], sign: int) -> None:
        """Allocate the task's resources if `sign` is 1, or release them if it is -1."""
        node.free_cpu -= sign * task.cpu
        node.free_memory -= sign * task.memory
        for gpu_index in gpu_indices:
            node.free_gpus[gpu_index] -= sign * task.gpu_share
        self._update_readings(node)

    def _record_outcome(self, job: Job, outcome: dict[str, Any]) -> None:
        job_fields = {"task": job.task.name, "arrival_time": job.arrival_time, "work_seconds": job.work_seconds}
        self._outcomes.append(job_fields | outcome)
        if len(self._outcomes) == self._job_count:
            self._all_finished.succeed()

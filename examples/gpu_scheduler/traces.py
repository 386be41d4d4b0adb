"""Sample a small cluster and a stream of jobs from the traces."""

import numpy as np
import pandas as pd

from examples.gpu_scheduler.resources import MILLI_PER_GPU, Task
from trimtab.errors import InputError

POOL_COUNT, GPUS_PER_POOL = 3, 16
MAX_WORK_SECONDS = 7_200  # Some tasks in the trace run for months, and would occupy their GPUs permanently.
OFFERED_LOAD_FRACTION = 0.6  # The fraction of the GPUs that the tasks would use with no slowdown.
# The fractions of tasks that are assigned a required GPU type and a data pool. The trace specifies neither.
_GPU_TYPE_FRACTION, _DATA_POOL_FRACTION = 0.1, 0.3


def sample_nodes(gpu_nodes: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    """Sample nodes with about `GPUS_PER_POOL` GPUs of each of the most common GPU types, most common first."""
    nodes = gpu_nodes[gpu_nodes.gpu > 0].sample(frac=1, random_state=rng)
    pools = [nodes[nodes.model == gpu_type] for gpu_type in nodes.model.value_counts().index[:POOL_COUNT]]
    if len(pools) < POOL_COUNT:
        raise InputError(f"gpu_nodes needs at least {POOL_COUNT} GPU types, got {len(pools)}")
    return pd.concat([pool[pool.gpu.cumsum() - pool.gpu < GPUS_PER_POOL] for pool in pools], ignore_index=True)


def sample_jobs(gpu_pods: pd.DataFrame, nodes: pd.DataFrame, job_count: int, rng: np.random.Generator) -> pd.DataFrame:
    """Sample `job_count` pods that ran, with Poisson arrivals, and drop those that fit on none of `nodes`.

    A job is a row with `task`, `arrival_time` (seconds), `work_seconds` and `slowdown_noise` (standard normal).
    """
    pods = gpu_pods.assign(work_seconds=(gpu_pods.deletion_time - gpu_pods.scheduled_time).clip(1, MAX_WORK_SECONDS))
    pods = pods.dropna(subset="work_seconds")
    mean_gpu_seconds = (pods.work_seconds * pods.num_gpu * pods.gpu_milli / MILLI_PER_GPU).mean()
    if not mean_gpu_seconds > 0:
        raise InputError("gpu_pods has no task that ran on a GPU")
    pods, pools, tasks = pods.sample(job_count, replace=True, random_state=rng), nodes.model.unique().tolist(), []
    for index, pod in enumerate(pods.itertuples()):
        pool, draw = pools[rng.integers(POOL_COUNT)], rng.random()
        gpu_types = pod.gpu_spec.split("|") if isinstance(pod.gpu_spec, str) else [pool] * (draw < _GPU_TYPE_FRACTION)
        task = Task(
            name=f"task-{index}",
            cpu=int(pod.cpu_milli),
            memory=int(pod.memory_mib),
            gpus=int(pod.num_gpu),
            gpu_share=int(pod.gpu_milli),
            gpu_types=tuple(gpu_types),
            data_pool=pool if draw > 1 - _DATA_POOL_FRACTION else None,
            service_class=pod.qos,
        )
        tasks.append(task)
    mean_interarrival_seconds = mean_gpu_seconds / (OFFERED_LOAD_FRACTION * nodes.gpu.sum())
    jobs = pd.DataFrame(
        {
            "task": tasks,
            "arrival_time": rng.exponential(mean_interarrival_seconds, job_count).cumsum(),
            "work_seconds": pods.work_seconds.to_numpy(),
            "slowdown_noise": rng.normal(size=job_count),
        }
    )
    node_rows = list(nodes.itertuples())
    return jobs[[_fits_any_empty_node(task, node_rows) for task in tasks]]


def _fits_any_empty_node(task: Task, node_rows: list) -> bool:
    return any(
        task.cpu <= node.cpu_milli and task.memory <= node.memory_mib and task.gpus <= node.gpu
        for node in node_rows
        if not task.gpu_types or node.model in task.gpu_types
    )


def generate_node_trace() -> pd.DataFrame:
    node_specs = [("large", 8, 96, 384)] * 12 + [("medium", 4, 64, 256)] * 10 + [("small", 2, 32, 128)] * 8
    rows = [
        (f"node-{index:02}", core_count * 1_000, memory_gib * 1_024, gpu_count, gpu_type)
        for index, (gpu_type, gpu_count, core_count, memory_gib) in enumerate(node_specs)
    ]
    return pd.DataFrame(rows, columns=["sn", "cpu_milli", "memory_mib", "gpu", "model"])


def generate_pod_trace(pod_count: int = 4_000) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    gpu_counts = rng.choice([0, 1, 2, 4], pod_count, p=[0.1, 0.87, 0.02, 0.01])
    core_counts = rng.choice([2, 4, 8, 12, 16], pod_count) * np.maximum(gpu_counts, 1)
    return pd.DataFrame(
        {
            "cpu_milli": core_counts * 1_000,
            "memory_mib": core_counts * rng.choice([2, 3, 4], pod_count) * 1_024,
            "num_gpu": gpu_counts,
            "gpu_milli": np.where(
                gpu_counts == 1, rng.choice([250, 500, 750, 1_000, 1_000], pod_count), MILLI_PER_GPU * (gpu_counts > 0)
            ),
            "gpu_spec": None,
            "qos": rng.choice(["LS", "BE"], pod_count),
            "scheduled_time": 0,
            "deletion_time": rng.lognormal(6.5, 1.5, pod_count).round(),
        }
    )

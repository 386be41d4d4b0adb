"""Synthetic batch jobs, and a model of their runtime."""

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor

FEATURES = ["input_gb", "cores", "cluster_load"]


def generate_jobs(rng: np.random.Generator, job_count: int, max_input_gb: float) -> pd.DataFrame:
    """Return the features of each job, and its runtime in seconds as `label`."""
    jobs = pd.DataFrame(
        {
            "input_gb": rng.uniform(1, max_input_gb, job_count),
            "cores": rng.integers(8, 17, job_count),
            "cluster_load": rng.random(job_count),
        }
    ).round(2)
    runtimes = 60 + 20 * jobs.input_gb / jobs.cores + 30 * jobs.cluster_load + rng.normal(0, 10, job_count)
    return jobs.assign(label=runtimes.round(1))


def fit_model(rows: pd.DataFrame) -> HistGradientBoostingRegressor:
    """Trees do not extrapolate, so the model underestimates jobs that are larger than those in `rows`."""
    return HistGradientBoostingRegressor(max_iter=50, max_depth=3, random_state=0).fit(rows[FEATURES], rows.label)

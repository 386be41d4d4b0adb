"""Servers and their benchmark results."""

import numpy as np
import pandas as pd

HARDWARE_COLUMNS = ["cpu_mhz", "chips", "cores", "threads", "tdp_w", "memory_gb"]
FEATURES = [*HARDWARE_COLUMNS, "intel"]


def prepare_servers(trace: pd.DataFrame) -> pd.DataFrame:
    """Return `FEATURES` and `label` (the throughput) for each server, oldest first.

    The hardware columns and `label` are logarithms, so that a residual is a relative error.
    """
    trace = trace.dropna(subset=[*HARDWARE_COLUMNS, "ssj_ops_100"])
    trace = trace.sort_values("available", kind="stable", ignore_index=True)
    is_intel = trace.cpu_make == "intel"
    return np.log(trace[HARDWARE_COLUMNS]).assign(intel=is_intel * 1.0, label=np.log(trace.ssj_ops_100))


def generate_benchmark_trace(server_count: int = 600) -> pd.DataFrame:
    """Generate servers whose core count grows each year. Work per cycle also grows, and no feature records it."""
    rng = np.random.default_rng(0)
    years = np.sort(rng.integers(2006, 2023, server_count))
    chips, is_intel = rng.choice([1, 2, 4], server_count, p=[0.25, 0.6, 0.15]), rng.random(server_count) < 0.8
    cores = chips * np.ceil(2 * 1.19 ** (years - 2006) * rng.lognormal(0, 0.35, server_count))
    cpu_mhz, threads = rng.integers(18, 36, server_count) * 100, cores * np.where(is_intel & (years > 2008), 2, 1)
    work_per_cycle = 12 * 1.35 ** ((years - 2006) // 5) * rng.lognormal(0, 0.06, server_count)
    return pd.DataFrame(
        {
            "available": [f"{year}-01" for year in years],
            "cpu_make": np.where(is_intel, "intel", "amd"),
            "cpu_mhz": cpu_mhz,
            "chips": chips,
            "cores": cores,
            "threads": threads,
            "tdp_w": np.round(30 + cpu_mhz / 120 * np.sqrt(cores / chips)),
            "memory_gb": cores * rng.choice([1, 2, 4], server_count),
            "ssj_ops_100": np.round(work_per_cycle * cpu_mhz * cores**0.7 * threads**0.25),
        }
    )

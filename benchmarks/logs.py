"""Regression logs that the scorecard does not use: a frozen model on synthetic data and on public traces."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor

from benchmarks.common import START_TIMESTAMP

TRACE_DIRECTORY = Path(os.environ.get("TRIMTAB_TRACES", "../shared/traces"))
MAX_ROW_COUNT = 20_000
REFERENCE_ROW_COUNT = 2_000
LABEL_DELAY_ROWS = 30  # Also in seconds: a log has one request a second.


def build_log(features, targets):
    """Fit a model to the first fifth of the rows, and return the log of its predictions for the others."""
    features, targets = features[:MAX_ROW_COUNT].reset_index(drop=True), np.asarray(targets[:MAX_ROW_COUNT], float)
    split = len(targets) // 5
    model = HistGradientBoostingRegressor(random_state=0).fit(features[:split], targets[:split])
    log = features.assign(
        id=range(len(targets)),
        timestamp=START_TIMESTAMP + features.index,
        prediction=model.predict(features),
        label=targets,
    )
    return log[split:].reset_index(drop=True)


def build_lag_features(series, period_rows):
    """Return the features and the targets for forecasting a periodic `series`."""
    lags = (LABEL_DELAY_ROWS, LABEL_DELAY_ROWS + 1, 2 * LABEL_DELAY_ROWS, period_rows)
    features = pd.DataFrame({f"lag_{lag}": series.shift(lag) for lag in lags})
    return features.assign(phase=np.arange(len(features)) % period_rows)[period_rows:], series[period_rows:]


def generate_synthetic_logs():
    rng = np.random.default_rng(0)
    features = pd.DataFrame(rng.random((MAX_ROW_COUNT, 6))).add_prefix("x")
    signal = 10 * np.sin(3 * features.x0 * features.x1) + 20 * (features.x2 - 0.5) ** 2
    targets = signal + (0.3 + 2 * features.x3) * rng.standard_t(3, MAX_ROW_COUNT)
    yield "synthetic: stationary, heavy tails", build_log(features, targets)
    targets = signal + rng.normal(0, 0.1, MAX_ROW_COUNT).cumsum() + rng.normal(size=MAX_ROW_COUNT)
    yield "synthetic: random-walk offset", build_log(features, targets)
    progress = np.arange(MAX_ROW_COUNT) / MAX_ROW_COUNT
    targets = signal + 8 * np.sin(9 * progress) * features.x4 + rng.normal(0, 0.5 + features.x5)
    yield "synthetic: oscillating coefficient", build_log(features, targets)


def generate_trace_logs():
    if not TRACE_DIRECTORY.is_dir():
        print(f"No traces in {TRACE_DIRECTORY}; set TRIMTAB_TRACES.")
        return
    requests = pd.read_csv(TRACE_DIRECTORY / "worldcup_requests.csv.gz").requests[50_000:]
    yield "World Cup requests", build_log(*build_lag_features(requests, 1_440))

    rates = pd.read_csv(TRACE_DIRECTORY / "request_rates.csv.gz")
    largest_clients = rates.groupby("client").rate.mean().nlargest(10).index
    rates = rates[rates.client.isin(largest_clients)].sort_values(["seconds", "client"])
    features = pd.DataFrame({f"lag_{lag}": rates.groupby("client").rate.shift(lag) for lag in (3, 4, 12)})
    yield "language model request rates", build_log(features.assign(hour=rates.seconds // 3_600 % 24), rates.rate)

    pods = pd.read_csv(TRACE_DIRECTORY / "gpu_pods.csv.gz").dropna(subset="scheduled_time").sort_values("creation_time")
    features = pods[["cpu_milli", "memory_mib", "num_gpu", "gpu_milli"]].assign(qos=pd.factorize(pods.qos)[0])
    yield "GPU task durations", build_log(features, np.log1p(pods.deletion_time - pods.scheduled_time))


def generate_logs():
    """Yield each log's name and its frame."""
    yield from generate_synthetic_logs()
    yield from generate_trace_logs()


def compute_interval_score(lower, upper, labels):
    """Return the mean Winkler score of 90% intervals: the width, plus 20 times the distance of a miss."""
    return float(np.mean(upper - lower + 20 * (np.maximum(lower - labels, 0) + np.maximum(labels - upper, 0))))

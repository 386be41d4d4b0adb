"""Intervals and rejections on logs that the scorecard does not use, against the best baseline in hindsight."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from crepes.extras import DifficultyEstimator

from benchmarks.common import get_feature_names, print_header, print_row
from benchmarks.logs import LABEL_DELAY_ROWS, REFERENCE_ROW_COUNT, compute_interval_score, generate_logs
from trimtab.replay.file_source import FileSource
from trimtab.replay.runner import run_replay
from trimtab.settings import Settings

LIVE_ROWS = slice(REFERENCE_ROW_COUNT, None)


def compute_rolling_quantile(values, window_rows=500):
    """Return, for each row, the 90th percentile of the latest `values` whose labels have arrived."""
    return (
        pd.Series(values).rolling(window_rows, min_periods=1).quantile(0.9).shift(LABEL_DELAY_ROWS).bfill().to_numpy()
    )


def track_quantile(residuals, level, relative_step):
    """Quantile tracking: return each row's bound from online gradient descent on the pinball loss."""
    reference_residuals = residuals[:REFERENCE_ROW_COUNT]
    bounds = np.full(len(residuals), np.quantile(reference_residuals, level))
    step = relative_step * np.quantile(np.abs(reference_residuals), 0.9)
    for index in range(REFERENCE_ROW_COUNT, len(residuals)):
        labeled_index = index - LABEL_DELAY_ROWS
        bounds[index] = bounds[index - 1] + step * (level - (residuals[labeled_index] <= bounds[labeled_index]))
    return bounds


def estimate_difficulty(log, residuals):
    """Return crepes' nearest-neighbor difficulty for each row, refitted every 250 labels on the last 4,000."""
    features, difficulty = log[get_feature_names(log)].fillna(0).to_numpy(), np.ones(len(log))
    for start in range(500, len(log), 250):
        labeled = slice(max(start - LABEL_DELAY_ROWS - 4_000, 0), start - LABEL_DELAY_ROWS)
        estimator = DifficultyEstimator().fit(features[labeled], residuals=residuals[labeled], scaler=True)
        difficulty[start : start + 250] = estimator.apply(features[start : start + 250])
    return difficulty


def evaluate_baselines(log):
    """Return the best baseline's interval score, and crepes' error lift and rate deviation when it rejects 10%."""
    residuals = (log.label - log.prediction).to_numpy()
    errors, difficulty = np.abs(residuals), estimate_difficulty(log, residuals)
    half_widths = [compute_rolling_quantile(errors), compute_rolling_quantile(errors / difficulty) * difficulty]
    intervals = [(-half_width, half_width) for half_width in half_widths]
    for step in (0.003, 0.01, 0.03, 0.1):
        intervals.append((track_quantile(residuals, 0.05, step), track_quantile(residuals, 0.95, step)))
    best_score = min(
        compute_interval_score(lower[LIVE_ROWS], upper[LIVE_ROWS], residuals[LIVE_ROWS]) for lower, upper in intervals
    )
    is_rejected = (difficulty > pd.Series(difficulty).rolling(300).quantile(0.9).shift())[LIVE_ROWS]
    error_lift = errors[LIVE_ROWS][is_rejected].mean() / errors[LIVE_ROWS].mean()
    return best_score, error_lift, compute_rate_deviation(is_rejected)


def compute_rate_deviation(is_rejected):
    """Return the mean distance from a rejection rate of 10% over windows of 1,000 requests, in percentage points.

    It is reported beside the error lift, which a method can raise by rejecting in bursts.
    """
    windows = np.asarray(is_rejected)[: len(is_rejected) // 1_000 * 1_000].reshape(-1, 1_000)
    return 100 * np.abs(windows.mean(axis=1) - 0.1).mean()


def replay_log(log):
    """Return the live rows of `log`, joined with trimtab's decisions."""
    live = log[LIVE_ROWS]
    with tempfile.TemporaryDirectory() as directory:
        predictions_path, labels_path, reference_path = (
            Path(directory, f"{name}.csv") for name in ("predictions", "labels", "reference")
        )
        live.drop(columns="label").to_csv(predictions_path, index=False)
        live[["id", "label"]].assign(timestamp=live.timestamp + LABEL_DELAY_ROWS).to_csv(labels_path, index=False)
        log[:REFERENCE_ROW_COUNT].to_csv(reference_path, index=False)
        source = FileSource(predictions_path, labels_path, reference_path)
        run_replay("model", Settings(max_risk=1, task="regression"), source, Path(directory))
        return live.merge(pd.read_csv(Path(directory, "decisions.csv")), on="id")


def main():
    print_header(
        "Log", "Coverage", "Points off target (crepes')", "Interval score / best baseline", "Error lift / crepes'"
    )
    ratios = []
    for name, log in generate_logs():
        best_score, crepes_lift, crepes_deviation = evaluate_baselines(log)
        served = replay_log(log)
        errors = (served.label - served.prediction).abs()
        score_ratio = compute_interval_score(served.lower, served.upper, served.label) / best_score
        lift_ratio = errors[~served.accepted].mean() / errors.mean() / crepes_lift
        ratios.append((score_ratio, lift_ratio))
        coverage = served.label.between(served.lower, served.upper).mean()
        deviations = f"{compute_rate_deviation(~served.accepted):.1f} ({crepes_deviation:.1f})"
        print_row(name, f"{coverage:.3f}", deviations, f"{score_ratio:.2f}", f"{lift_ratio:.2f}")
    print_row("Geometric mean", "", "", *[f"{ratio:.2f}" for ratio in np.exp(np.log(ratios).mean(axis=0))])

"""A distance prefilter for `weighted`: the inputs nearest to a centroid skip it, and get one constant interval."""

import time

import numpy as np
from support import traffic

from benchmarks.common import print_header, print_row
from benchmarks.logs import REFERENCE_ROW_COUNT, compute_interval_score, generate_logs
from trimtab.scoring.block_evaluator import build_requests
from trimtab.scoring.row_evaluator import compile_row_estimator

SKIPPED_SHARES = (0.25, 0.5, 0.75)


def compute_error_lift(scores, residuals):
    """Return the mean error of the 10% of rows with the highest scores, divided by that of all rows."""
    return np.abs(residuals)[scores >= np.quantile(scores, 0.9)].mean() / np.abs(residuals).mean()


def measure_scoring_seconds(estimator, requests):
    """Return the CPU time to score all `requests`, one at a time."""
    score_request = compile_row_estimator(estimator, exact_distance=True)
    started_at = time.process_time()
    for features in requests:
        score_request(features, 0.0, np.nan, np.nan, np.nan)
    return time.process_time() - started_at


def fit_estimator(reference, name):
    harness = traffic.MonitorHarness.from_reference(reference, estimator=name, task="regression")
    return harness.monitor.get_policy().estimator


def evaluate_prefilter(log):
    """Yield, for each of SKIPPED_SHARES, the time, interval score and error lift as ratios to no prefilter."""
    reference, live = log[:REFERENCE_ROW_COUNT], log[REFERENCE_ROW_COUNT : REFERENCE_ROW_COUNT + 1_000]
    weighted, euclidean = fit_estimator(reference, "weighted"), fit_estimator(reference, "euclidean")
    estimates = weighted.estimate_errors(build_requests(traffic.build_predictions(live), []).build_vectors(weighted))
    residuals = (live.label - live.prediction).to_numpy()
    requests = [traffic.extract_features(row) for row in live.to_dict("records")]
    constant_low, constant_high = np.quantile(reference.label - reference.prediction, [0.05, 0.95])
    prefilter_cost = measure_scoring_seconds(euclidean, requests) / measure_scoring_seconds(weighted, requests)
    unfiltered_score = compute_interval_score(estimates.residual_low, estimates.residual_high, residuals)
    unfiltered_lift = compute_error_lift(estimates.expected_error, residuals)
    for share in SKIPPED_SHARES:
        is_skipped = estimates.distance <= np.quantile(estimates.distance, share)
        low = np.where(is_skipped, constant_low, estimates.residual_low)
        high = np.where(is_skipped, constant_high, estimates.residual_high)
        yield (
            1 - is_skipped.mean() * (1 - prefilter_cost),
            compute_interval_score(low, high, residuals) / unfiltered_score,
            compute_error_lift(np.where(is_skipped, 0, estimates.expected_error), residuals) / unfiltered_lift,
        )


def main():
    ratios = [list(evaluate_prefilter(log)) for _, log in generate_logs()]
    print_header("Share skipped", "Time", "Interval score", "Error lift")
    for share, geometric_means in zip(SKIPPED_SHARES, np.exp(np.log(ratios).mean(axis=0)), strict=True):
        print_row(share, *[f"{mean:.2f}" for mean in geometric_means])

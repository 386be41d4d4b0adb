"""Seeded simulations of a gate that polls a comparison, and stops at its first verdict."""

import numpy as np
import pytest
from support.comparisons import MARGIN_ERROR_RATIO, Scenario, list_poll_counts

from trimtab.quality.comparison.confidence_sequence import compute_boundary


def test_boundary_holds_when_it_is_checked_after_every_label():
    counts = np.arange(1, 30_001)
    boundaries = np.array([compute_boundary(count, 0.05) for count in counts.tolist()])
    rng, crossing_count, naive_crossing_count = np.random.default_rng(0), 0, 0
    for _ in range(600):
        z_scores = np.abs(rng.standard_normal(len(counts)).cumsum()) / np.sqrt(counts)
        crossing_count += (z_scores > boundaries).any()
        naive_crossing_count += (z_scores[200:] > 1.96).any()
    assert 0 < crossing_count <= 0.05 * 600
    assert naive_crossing_count > 0.3 * 600


@pytest.mark.parametrize(
    ("scenario", "run_count"),
    [
        pytest.param(Scenario(correlation_length=200), 60, id="autocorrelated"),
        pytest.param(Scenario(errors="lognormal", b_share=0.5), 20, id="heavy_tailed_split"),
        pytest.param(Scenario(flagged_label_rate=0.1), 20, id="few_labels_for_rejections"),
        pytest.param(Scenario(window_length=1_000), 20, id="sliding_window"),
        pytest.param(Scenario("f1"), 20, id="f1"),
    ],
)
def test_version_at_the_margin_rarely_gets_a_verdict(scenario, run_count):
    poll_counts = list_poll_counts(4_000, growth=1.4)
    verdicts = [scenario.poll_verdict(poll_counts, MARGIN_ERROR_RATIO, seed)[0] for seed in range(300, 300 + run_count)]
    assert run_count - verdicts.count("unknown") <= 0.05 * run_count
    assert scenario.poll_verdict(list_poll_counts(30_000, growth=2), 2.0, seed=0)[0] == "worse"

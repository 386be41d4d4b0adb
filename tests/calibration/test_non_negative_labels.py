"""Bounds and quantiles are clipped at 0 until a label of the model is negative."""

import numpy as np
import pytest
from msgspec.structs import replace
from support import traffic

from trimtab.monitor.reconfigure import apply_settings
from trimtab.scoring.compiled_policy import compile_policy
from trimtab.scoring.row_evaluator import SharedCounters


def make_count_log(row_count, first_index=0):
    """Most labels are near 0. The first prediction is far below 0, and so is its whole unclipped interval."""
    frame = traffic.make_regression_log(row_count, first_index=first_index)
    means = 0.2 + 10 * frame.load**4
    frame = frame.assign(prediction=means, label=np.random.default_rng(first_index).poisson(means).astype(float))
    frame.loc[0, "prediction"] = -100.0
    return frame


def evaluate_rows(bundle, frame):
    evaluate_row = compile_policy(bundle, SharedCounters()).evaluate_row
    rows = frame.to_dict("records")
    return [evaluate_row(row["id"], traffic.extract_features(row), row["prediction"], None, None) for row in rows]


@pytest.mark.parametrize("adapt", [True, False])
def test_bounds_are_clipped_until_a_label_is_negative(adapt):
    reference = traffic.make_reference(make_count_log, 600)[1:]
    harness = traffic.MonitorHarness.from_reference(reference, quantiles=[0.01], adapt=adapt)
    frame = make_count_log(1_000)
    frame.loc[300, "label"] = -1.0
    served = harness.run_traffic(frame, label_delay_seconds=0.0)
    assert served.upper[0] == 0
    assert served[["lower", "quantile_0.01"]][:400].min().tolist() == [0, 0]
    assert (served[["lower", "quantile_0.01"]][800:].min() < 0).all()


def test_clipping_changes_no_uncertainty_or_decision():
    """A guard of an earlier release does not clip, and has the same threshold."""
    frame = make_count_log(600)
    bundle = traffic.MonitorHarness.from_reference(frame[1:], relative_tolerance=0.5, quantiles=[0.01]).policies[-1]
    unclipped_bundle = replace(bundle, policy=replace(bundle.policy, is_non_negative=False))
    clipped, unclipped = evaluate_rows(bundle, frame), evaluate_rows(unclipped_bundle, frame)
    assert bundle.policy.measure == "relative_width"
    assert unclipped[0].upper < 0
    assert clipped == [
        replace(
            verdict,
            lower=max(verdict.lower, 0),
            upper=max(verdict.upper, 0),
            quantiles=frozendict({0.01: max(verdict.quantiles[0.01], 0)}),
        )
        for verdict in unclipped
    ]


def test_negative_labels_of_a_reference_or_of_an_earlier_checkpoint_count():
    frame = make_count_log(300)
    harness = traffic.MonitorHarness.from_reference(frame.assign(label=frame.label - 1))
    assert not harness.policies[-1].policy.is_non_negative
    state = harness.monitor.state
    state.schema.has_negative_label = False  # The default, which such a checkpoint gets.
    assert apply_settings(state, state.settings).schema.has_negative_label

"""When the estimator is refitted. Each refit changes the policy's `estimator_id`."""

from support.traffic import MonitorHarness, build_labels, build_predictions, make_reference, make_regression_log

from trimtab.protocol.blocks import Block


def test_high_traffic_refits_rarely_until_the_errors_change():
    harness = MonitorHarness.from_reference(make_regression_log(4_000, first_index=10**6))
    frame = make_regression_log(120_000, rate=2_000)
    frame.loc[110_000:, "label"] += 3 * (frame.label - frame.prediction)
    predictions, labels = build_predictions(frame), build_labels(frame)

    def count_estimators(index):
        output = harness.monitor.process_block(Block(1, "m", predictions[index], labels[index]))
        return len({bundle.policy.estimator_id for bundle in output.policies})

    count_estimators(slice(20_000))
    assert count_estimators(slice(20_000, 110_000)) <= 7  # A refit every 5 s would give 10.
    assert count_estimators(slice(110_000, None)) >= 2


def test_few_slow_labels_refit_a_small_calibration_set():
    harness = MonitorHarness.from_reference(make_reference(row_count=400), max_risk=1)
    frame = make_regression_log(60, rate=1 / 3_600)
    initial_estimator_id = harness.monitor.get_policy().policy.estimator_id
    for start in range(0, 60, 10):
        harness.run_traffic(frame[start : start + 10], label_delay_seconds=1.0)
    assert harness.monitor.get_policy().policy.estimator_id != initial_estimator_id

import numpy as np
import pandas as pd
import pytest
from support.metric_windows import (
    CLASS_REFERENCES,
    build_blocks,
    build_table,
    compute_class_metric,
    create_monitor,
    restore_monitor,
    run_blocks,
    select_values,
)
from support.traffic import (
    MonitorHarness,
    build_labels,
    build_predictions,
    make_classification_log,
    make_reference,
    make_regression_log,
)

from trimtab.columnar.table import encode_msgpack
from trimtab.protocol.blocks import Block
from trimtab.quality.metrics import tracker


def make_dense_log(row_count, make_log=make_regression_log, **options):
    """A thousand rows a second, so that the monitor runs few updates."""
    return make_log(row_count, **options).assign(timestamp=1_780_000_000 + np.arange(row_count) / 1_000)


def compute_mae(rows):
    return (rows.prediction - rows.label).abs().mean()


def split_rows(frame, row_count):
    return [frame[start : start + row_count] for start in range(0, len(frame), row_count)]


def test_each_version_segment_and_verdict_has_its_own_metrics():
    frame = make_dense_log(1_200).assign(model_version=["a", "b", "b"] * 400)
    harness = MonitorHarness.from_reference(make_reference(row_count=600), metrics_window=2_000, segments="zone")
    served = harness.run_traffic(frame, label_delay_seconds=0.3)
    served.loc[served.id.isin(harness.pending_labels.id), "label"] = np.nan
    table = run_blocks(harness.monitor, []).query("metric == 'mae'").set_index(["model_version", "slice"])
    expected = {}
    for version, rows in [("(all)", served), *served.groupby("model_version")]:
        expected[version, ""] = rows
        expected |= {(version, f"zone={zone}"): part for zone, part in rows.groupby("zone")}
        for is_accepted, part in rows.groupby("accepted"):
            expected[version, "verdict=accepted" if is_accepted else "verdict=rejected"] = part
    expected = {key: rows for key, rows in expected.items() if rows.label.count()}
    assert ("a", "verdict=rejected") in expected
    table = table[table.label_count > 0]
    assert table.value.to_dict() == pytest.approx({key: compute_mae(rows) for key, rows in expected.items()})
    assert table.row_count.to_dict() == {key: len(rows) for key, rows in expected.items()}
    assert table.label_count.to_dict() == {key: rows.label.count() for key, rows in expected.items()}


def test_binary_metrics_describe_the_positive_class_and_each_class_has_its_own():
    frame = make_dense_log(1_000, make_classification_log, classes=2)
    table = run_blocks(create_monitor(metrics_window=500, positive_class="c0"), build_blocks(frame))
    for metric in CLASS_REFERENCES:
        for slice_name, class_name in (("", "c0"), ("class=c1", "c1")):
            expected = [compute_class_metric(metric, rows, class_name) for rows in split_rows(frame, 500)]
            assert select_values(table, metric, slice_name) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(
    ("frequent_class", "rare_class", "configured_class", "expected"),
    [
        ("ok", "fraud", None, "fraud"),
        ("Yes", "No", None, "Yes"),
        (1, 0, None, "1"),
        (1, 0, 0, "0"),
        ("a", "b", "z", "b"),
    ],
)
def test_positive_class_is_configured_or_conventional_or_rarer(frequent_class, rare_class, configured_class, expected):
    outcomes = [rare_class, *[frequent_class] * 4] * 10
    reference = make_regression_log(50).assign(prediction=outcomes, label=outcomes)
    state = create_monitor(reference, task="classification", positive_class=configured_class).state
    assert state.metrics.resolve_positive_class(state.get_context(), state.reference) == expected


def test_duplicates_and_unusable_labels_do_not_count():
    frame, monitor = make_dense_log(300), create_monitor(metrics_window=100)
    labels = frame.assign(label=frame.label.astype(object).mask(frame.index == 5, "unknown"))
    blocks = [
        Block(1, "m", build_predictions(frame[:150]), labels=build_labels(labels[:50], 1)),
        Block(1, "m", build_predictions(frame)),
        Block(1, "m", labels=build_labels(labels, 2)),
        Block(1, "m", labels=build_labels(frame.assign(label=0), 3)),
    ]
    table = run_blocks(monitor, blocks)
    assert select_values(table, "mae") == pytest.approx(
        [compute_mae(rows.drop(5, errors="ignore")) for rows in split_rows(frame, 100)]
    )
    assert select_values(table, "mae", column="label_count") == [99, 100, 100]
    assert select_values(table, "mae", column="row_count") == [100, 100, 100]


def test_labels_of_a_downsampled_join_are_weighted():
    """The join keeps more of the newer rows, whose errors are larger."""
    frame = make_dense_log(6_000)
    frame["label"] = frame.prediction + np.linspace(0, 10, len(frame))
    table = run_blocks(create_monitor(metrics_window=6_000, max_pending=1_000), build_blocks(frame, 100))
    assert select_values(table, "mae", column="label_count")[0] <= 1_000
    assert select_values(table, "mae") == pytest.approx([5], rel=0.08)


@pytest.mark.parametrize("metrics_window", [170, "250ms"])
@pytest.mark.parametrize("make_log", [make_regression_log, make_classification_log])
def test_results_do_not_depend_on_block_boundaries_or_on_a_restore(make_log, metrics_window):
    frame, reference = make_dense_log(800, make_log), make_reference(make_log, 400)
    delays = np.random.default_rng(0).uniform(0, 0.3, len(frame))
    monitor = create_monitor(reference, metrics_window=metrics_window, segments="zone")
    expected, windows = run_blocks(restore_monitor(monitor), build_blocks(frame, delays)), []
    for block in build_blocks(frame, delays, block_count=13):
        windows += monitor.process_block(block).metric_windows
        monitor = restore_monitor(monitor)
    assert windows
    assert expected.estimate.notna().any()
    actual = build_table(monitor, windows + monitor.release_metric_windows())
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-9)


def test_duration_windows_are_aligned_and_skip_empty_periods():
    times = 3_600 * 500_000 + np.array([100, 3_599, 3_600, 4_000, 20_000])
    frame = make_regression_log(5).assign(timestamp=times)
    table = run_blocks(create_monitor(metrics_window="1h"), build_blocks(frame)).query(
        "metric == 'mae' and slice == ''"
    )
    assert table[["window", "start", "end", "row_count"]].to_numpy().tolist() == [
        [0, times[0], times[1], 2],
        [1, times[2], times[3], 2],
        [2, times[4], times[4], 1],
    ]


def test_a_duration_window_closes_without_traffic():
    monitor = create_monitor(metrics_window="1m")
    monitor.process_block(next(build_blocks(make_dense_log(10), 0)))
    assert not monitor.process_tick(60).metric_windows
    assert [window.row_count for window in monitor.process_tick(60).metric_windows] == [10]


@pytest.mark.parametrize(
    ("rows_per_second", "label_delay_seconds", "expected_row_count"),
    [(1, 0, 2_000), (128, 0, 7_681), (128, 86_400, 460_801), (1 / 128, 0, 676), (1 / 4_096, 0, 200)],
)
def test_default_window_suits_the_traffic(rows_per_second, label_delay_seconds, expected_row_count):
    metrics, settings = tracker.MetricsTracker(label_delay_seconds=label_delay_seconds), create_monitor().state.settings
    assert metrics.find_boundary(settings, np.arange(500_000) / rows_per_second) + 1 == expected_row_count


def test_a_window_is_released_once_its_unlabeled_predictions_expire():
    frame = make_regression_log(400)
    frame.loc[::2, "label"] = np.nan
    monitor = create_monitor(metrics_window=100, label_window="7s")
    windows = monitor.process_block(next(build_blocks(frame, 1))).metric_windows
    assert [(window.index, window.joined_count) for window in windows] == [(0, 50), (1, 50)]


def test_labels_of_an_evicted_window_are_counted_as_late(monkeypatch):
    monkeypatch.setattr(tracker, "MAX_WINDOW_COUNT", 4)
    frame, monitor = make_dense_log(100), create_monitor(metrics_window=10)
    table = run_blocks(monitor, build_blocks(frame))
    assert monitor.state.metrics.late_label_count == 60
    assert select_values(table, "mae", column="window") == [6, 7, 8, 9]
    assert select_values(table, "mae") == pytest.approx([compute_mae(rows) for rows in split_rows(frame[60:], 10)])


def test_state_is_bounded_with_many_classes_versions_and_segments():
    rng, frame = np.random.default_rng(0), make_dense_log(1_500)
    frame["prediction"] = frame["label"] = [f"c{index % 1_000}" for index in range(len(frame))]
    frame["zone"] = rng.integers(500, size=len(frame)).astype(str)
    frame["model_version"] = (np.arange(len(frame)) // 30).astype(str)
    frame.loc[::10, "label"] = None
    monitor = create_monitor(metrics_window=300, segments="zone")
    windows = monitor.process_block(next(build_blocks(frame, 0))).metric_windows
    assert windows
    assert max(len(window.versions) for window in windows) == 9
    assert {len(window.segment_names) for window in windows} == {33}
    assert len(encode_msgpack(monitor.state.metrics)) < 1.05 * tracker.MAX_BYTE_COUNT

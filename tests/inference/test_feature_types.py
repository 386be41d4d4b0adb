"""Codes, time features and decimal class names, in a monitor, in a guard and in files."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace
from support.metric_windows import restore_monitor
from support.scores import make_score_log
from support.traffic import (
    START_TIMESTAMP,
    MonitorHarness,
    build_column,
    build_predictions,
    extract_features,
    make_reference,
    make_regression_log,
)

from trimtab import Guard, Loop
from trimtab.cli.main import main
from trimtab.columnar.column import Column
from trimtab.columnar.values import to_class_name
from trimtab.errors import InputError
from trimtab.files.reference import read_reference
from trimtab.guard.local import LocalGuard
from trimtab.monitor import Monitor
from trimtab.protocol.policy import FeatureNaming
from trimtab.settings import Settings
from trimtab.streams.inference.sample import infer_from_sample
from trimtab.streams.inference.time_features import COUNTER, DATE, EPOCH_TIME, classify_time_feature

RNG = np.random.default_rng(0)
INDICES = np.arange(600)
TIMES = START_TIMESTAMP + 60.0 * INDICES
DATES = pd.to_datetime(START_TIMESTAMP + 20_000 * INDICES, unit="s")


def add_codes(frame, offset=0, text_format=None):
    """Even codes from 9,980 to 10,018. `offset=1` gives codes that are new, but within that range."""
    codes = 9_980 + 2 * np.random.default_rng(len(frame)).integers(20, size=len(frame)) + offset
    return frame.assign(store=[text_format.format(code) for code in codes] if text_format else codes)


def create_guard(monitor) -> Guard:
    guard = LocalGuard("m", FeatureNaming(1))
    guard.set_policy(monitor.get_policy())
    return guard


def assert_new_codes_are_detected(harness, first_index, text_format, expected_category):
    """Old codes stay covered in a guard, whether they are numbers or texts."""
    frame = add_codes(make_regression_log(100, first_index=first_index), 0, text_format)
    rows = [extract_features(row) | {"idle": 0.0, "load": 0.5, "size": 100.0} for row in frame.to_dict("records")]
    for row, code in zip(rows, [9_980, "09980", 9_980.0, 9_981, "09981"], strict=False):
        row["store"] = code
    for verdicts in (
        list(map(create_guard(harness.monitor).check, frame.id, rows, frame.prediction)),
        create_guard(harness.monitor).check_many(frame.id, rows, frame.prediction),
    ):
        assert [index for index, verdict in enumerate(verdicts) if verdict.reason == "uncovered"] == [3, 4]
    assert not harness.get_alerts()
    frame = make_regression_log(800, first_index=first_index)
    harness.run_traffic(add_codes(frame, 1, text_format).assign(store=expected_category))
    assert f"store has a new category, {expected_category};" in harness.get_alerts("data_quality")[0].summary


@pytest.mark.parametrize(("text_format", "settings"), [("{:05}", {}), (None, {"categorical_features": ["store"]})])
def test_codes_are_categories(text_format, settings):
    harness = MonitorHarness.from_reference(
        add_codes(make_reference(row_count=1_000), 0, text_format), max_rejection=1, **settings
    )
    assert harness.monitor.get_status().notes == []
    assert_new_codes_are_detected(harness, 0, text_format, "09981" if text_format else 9_981)


def test_declaring_a_hinted_feature_keeps_the_state():
    harness = MonitorHarness.from_reference(add_codes(make_reference(row_count=1_000)), max_rejection=1)
    harness.run_traffic(add_codes(make_regression_log(300)), label_delay_seconds=None)
    (note,) = harness.monitor.get_status().notes
    assert note.endswith("add it to categorical_features: store.")
    state = restore_monitor(harness.monitor).state
    harness.monitor = Monitor("m", replace(state.settings, categorical_features=["store"]), state)
    harness.run_traffic(add_codes(make_regression_log(100, first_index=300)), label_delay_seconds=None)
    status = harness.monitor.get_status()
    assert (status.notes, status.waiting_predictions, status.reference) == ([], 400, "settled")
    assert_new_codes_are_detected(harness, 400, None, 9_981)


def test_leading_zeros_after_the_first_rows_make_earlier_numbers_categories():
    frame, harness = add_codes(make_regression_log(400), 0, "{:05}"), MonitorHarness.from_reference()
    frame.loc[:9, "store"] = "10000"
    for rows in (frame[:10], frame[10:]):
        harness.run_traffic(rows, label_delay_seconds=None)
    schema, rows = harness.monitor.state.schema, harness.monitor.state.reference.inputs.rows
    stored, expected = schema.decode_features(rows)["store"], frame.set_index("id").store[np.strings.decode(rows.ids)]
    assert [column.name for column in schema.stored_columns].count("store") == 1
    assert [stored.categories[code] for code in stored.codes] == expected.tolist() != []


def summarize_feature(name, values, **settings):
    frame = make_regression_log(len(values)).filter(["id", "timestamp", "prediction"]).assign(**{name: values})
    return infer_from_sample(Settings(**settings), (build_predictions(frame), None), None)


@pytest.mark.parametrize(
    ("name", "values", "is_hinted"),
    [
        ("merchant_id", RNG.integers(1, 30, 600), True),
        ("x", RNG.choice([5411, 5812, 4111, 7011], 600), True),
        ("age", RNG.integers(18, 80, 600), False),
        ("height", RNG.normal(170, 8, 600).round(), False),
        ("item_count", RNG.poisson(3, 600), False),
        ("year", RNG.integers(1990, 2025, 600), False),
        ("price", ["007", *[f"{value:.2f}" for value in RNG.uniform(1, 9, 599)]], False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_only_likely_codes_get_a_hint(name, values, is_hinted):
    inference = summarize_feature(name, values)
    assert (inference.feature_summary, bool(inference.notes)) == (f"1 numeric: {name}", is_hinted)


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        *[
            ("x", DATES.strftime(date_format), DATE)
            for date_format in ("%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y %H:%M", "%Y-%m", "%d %b %Y", "%FT%T+01:00", "%Y%m%d")
        ],
        *[("x", TIMES * scale, EPOCH_TIME) for scale in (1, 1e3, 1e9)],
        ("signupTime", RNG.uniform(1.3e9, 1.6e9, 600), EPOCH_TIME),
        ("x", 5_000 + INDICES + RNG.integers(-5, 5, 600), COUNTER),
        ("x", RNG.exponential(1, 600).cumsum(), COUNTER),
        ("memory_bytes", RNG.uniform(1e9, 4e9, 600), None),
        ("hour", INDICES // 25, None),
        ("temperature", INDICES / 100 + RNG.normal(0, 0.1, 600), None),
        ("version", RNG.choice(["1.2.3", "2.10.11"], 600), None),
        ("band", RNG.choice(["10-20", "20-30"], 600), None),
        ("constant", np.ones(600), None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_time_features_are_recognized(name, values, expected):
    column = build_column(pd.Series(values))
    column.numbers = column.numbers.astype(np.float32).astype(float)  # As rows store them.
    assert classify_time_feature(name, column, TIMES) == expected


@pytest.mark.parametrize(
    ("values", "expected"), [(INDICES, COUNTER), (RNG.integers(18, 80, 600), None), (RNG.random(600), None)]
)
def test_sort_key_of_a_table_without_times_is_not_a_counter(values, expected):
    assert classify_time_feature("x", Column(np.sort(values).astype(float)), np.zeros(600)) == expected


@pytest.mark.parametrize("has_reference", [True, False])
def test_time_features_are_left_out_of_drift_and_distance(has_reference):
    frame = make_regression_log(3_000)
    dates = pd.to_datetime(START_TIMESTAMP + 300 * frame.index, unit="s").strftime("%Y-%m-%d")
    frame = frame.assign(created=frame.timestamp, order_date=dates, sequence=frame.index)
    harness = MonitorHarness.from_reference(frame[:1_000] if has_reference else None)
    served = harness.run_traffic(frame[1_000:], label_delay_seconds=None)
    status = harness.monitor.get_status()
    assert (served.reason == "uncovered").mean() < 0.03
    assert harness.alerts == []
    assert sorted(status.drift) == ["idle", "load", "size", "zone"] or not has_reference
    (note,) = status.notes
    assert note.endswith("created (an epoch time), order_date (a date), sequence (a counter).")
    request = extract_features(frame.iloc[0].to_dict()) | {"created": 4e9, "order_date": "2099-01-01", "sequence": 1e9}
    request |= {"idle": 0.0, "load": 0.5, "size": 100.0}
    assert create_guard(harness.monitor).check("q", request, 100.0).reason != "uncovered"


def test_class_names_keep_trailing_zeros_only_in_fractions():
    values = ["1.1", 1.1, " 1.10", "1.100", "1", "1.0", "1.00", 1, "01", True]
    expected = ["1.1", "1.1", "1.10", "1.100", *["1"] * 6]
    classes = Column.from_outcomes(values).to_classes()
    assert [classes.categories[code] for code in classes.codes] == list(map(to_class_name, values)) == expected
    assert Column.from_outcomes(values).numbers.tolist() == [1.1] * 4 + [1.0] * 6


def test_guard_keeps_decimal_classes_apart():
    now = START_TIMESTAMP
    with Loop("m", clock=lambda: now, task="classification") as loop:
        guard = loop.guard()
        for index in range(600):
            now, prediction = now + 0.1, ("1.1", "1.10")[index % 2]
            verdict = guard.check(index, {"x": RNG.random()}, prediction)
            guard.label(index, "1.1" if index % 20 == 1 else prediction)
            if index % 100 == 50:
                loop.step()
    assert verdict.classes[0] == "1.10"
    assert loop.status().metrics.slices[""].values["accuracy"] == pytest.approx(0.95)


def read_csv_text(directory, columns, **settings):
    pd.DataFrame(columns).to_csv(directory / "reference.csv", index=False)
    return read_reference(directory / "reference.csv", Settings(**settings))


def test_file_keeps_zeros_that_matter(tmp_path):
    columns = {
        "prediction": ["1.10", "1.1"],
        "label": ["1.0", "2.50"],
        "code": ["007", "120"],
        "price": ["2.50", "0.5"],
    }
    predictions, labels = read_csv_text(tmp_path, columns)
    assert (predictions.prediction.list_classes(), labels.list_classes()) == (["1.1", "1.10"], ["1", "2.50"])
    assert labels.numbers.tolist() == [1, 2.5]
    assert (predictions.features["code"].categories, predictions.features["price"].codes) == (("007",), None)


@pytest.mark.parametrize(
    ("values", "settings"),
    [
        (["$100", "under 100", "over 100"], {}),
        (["5%", "10%", "20%", "exempt"], {}),
        (["1,000", "few", "many"], {}),
        (["$10", "$20"], {"categorical_features": ["band"]}),
    ],
)
def test_number_with_a_symbol_among_texts_is_a_category(tmp_path, values, settings):
    predictions, _ = read_csv_text(tmp_path, {"prediction": 0.5, "band": values * 5}, **settings)
    assert predictions.features["band"].list_classes() == sorted(values)


def test_amounts_with_a_symbol_and_a_stray_text_are_refused(tmp_path):
    with pytest.raises(InputError, match="no unit or symbol"):
        read_csv_text(tmp_path, {"prediction": 0.5, "price": ["N/A", "free", *[f"${value}" for value in range(50)]]})


@pytest.mark.parametrize(
    "options", [["--prediction-column=score"], ["--probability-column=score"], ["--prediction-column=vector"]]
)
def test_replay_applies_the_threshold_and_the_declared_categories(tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    frame = add_codes(make_score_log(600, classes=("no", "yes"))).rename(columns={"prediction": "score"})
    vectors = [f"[{1 - score}, {score}]" for score in frame.score]
    log = frame.drop(columns="score").assign(vector=vectors) if "vector" in options[0] else frame
    log.to_csv("log.csv", index=False)
    main(["replay", "--predictions=log.csv", "--decision-threshold=0.8", "--categorical-features=store", *options])
    metrics = json.loads(Path("out/status.json").read_text())["metrics"]["slices"][""]["values"]
    assert metrics["recall"] == pytest.approx((frame.score[frame.label == "yes"] >= 0.8).mean())
    assert set(pd.read_csv("out/decisions.csv").classes.dropna().str.split("|").explode()) == {"no", "yes"}
    assert "store" in json.loads(Path("out/policy.json").read_text())["estimator"]["inputs"]["categories"]

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as sklearn_metrics
from support import traffic
from support.recorded_models import RecordedModel

from trimtab.cli import compare
from trimtab.history import comparison, sampling

pytestmark = pytest.mark.real_kafka


def add_shadow_version(frame, predictions):
    """Return `frame` as version v1, with a shadow v2 that answers each request a millisecond later."""
    shadow = frame.assign(model_version="v2", prediction=predictions, timestamp=frame.timestamp + 0.001)
    return pd.concat([frame.assign(model_version="v1"), shadow]).sort_values("timestamp", ignore_index=True)


def record_traffic(broker, frame, **settings):
    model = RecordedModel.from_reference(estimator="euclidean", **settings).connect_broker(broker)
    model.record_log(frame)
    return model


@pytest.fixture(scope="module")
def shadowed_log():
    """Version v2 has three times the error in the zone east."""
    frame = traffic.make_regression_log(4_000, rate=200)
    errors = (frame.prediction - frame.label) * np.where(frame.zone == "east", 3, 1)
    return add_shadow_version(frame, frame.label + errors)


@pytest.fixture(scope="module")
def shadowed_model(broker, shadowed_log):
    return record_traffic(broker, shadowed_log, hide_values=["zone"], exclude_features=["idle"])


def test_metrics_count_each_request_once_and_match_scikit_learn(shadowed_model, shadowed_log, capsys):
    exit_code, result = shadowed_model.run_command(capsys, "compare", "v1", "v2", "--json")
    assert (exit_code, result["verdict"], result["versions"]) == (1, "worse", ["v1", "v2"])
    assert [*result["prediction_counts"], *result["label_counts"], result["paired_count"]] == [4_000] * 5
    for key, (_, rows) in zip("ab", shadowed_log.groupby("model_version"), strict=True):
        assert result["metrics"]["mae"][key] == pytest.approx(
            sklearn_metrics.mean_absolute_error(rows.label, rows.prediction)
        )
    assert result["tested_slice_count"] == 13  # The quintiles of `load` and `size`, and three zones.
    assert result["slices"][0]["slice"].startswith("zone = (hidden ")
    assert "east" not in str(result)


def test_exit_code_is_the_verdict(shadowed_model, capsys):
    def run_compare(*arguments):
        exit_code, output = shadowed_model.run_command(capsys, "compare", *arguments)
        return exit_code, output.splitlines()[0]

    assert run_compare("v2", "v1") == (0, "m: v1 is better than v2.")
    assert run_compare("v1", "v2", "--margin=50%") == (0, "m: v2 is no worse than v1.")
    assert run_compare("v1", "v2", "--margin=2", "--metric=rmse") == (0, "m: v2 is no worse than v1.")
    assert run_compare("v1", "v2", "--since=1h") == (3, "m: it is not yet known whether v2 is worse than v1.")


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["v1", "v3"], "has no version 'v3'"),
        (["v1", "v1"], "must be different"),
        (["v1", "v2", "--metric=f1"], "must be one of mae, rmse, wape, r2"),
        (["v1", "v2", "--margin=nan"], "--margin must be"),
        (["v1", "v2", "--confidence=95"], "--confidence must be"),
        (["v1", "v2", "--since=soon"], "--since: 'soon' is not a time"),
        (["v1", "v2", "--prefix=absent"], "has no topic absent.status"),
        (["v1", "v2", "--config=absent.toml"], "absent.toml"),
    ],
)
def test_error_has_exit_code_2(shadowed_model, capsys, arguments, expected_message):
    exit_code, message = shadowed_model.run_command(capsys, "compare", *arguments)
    assert exit_code == 2
    assert expected_message in message


def test_unexpected_exception_has_exit_code_2(shadowed_model, capsys, monkeypatch):
    monkeypatch.setattr(compare, "read_status", lambda *_: 1 / 0)
    exit_code, message = shadowed_model.run_command(capsys, "compare", "v1", "v2")
    assert (exit_code, message.split()[0]) == (2, "Traceback")


def test_range_that_omits_earlier_requests_lowers_the_error_rate(shadowed_model, capsys, monkeypatch):
    window_counts, compare_versions = [], comparison.compare_versions

    def record_call(*arguments, **options):
        window_counts.append(options["window_count"])
        return compare_versions(*arguments, **options)

    monkeypatch.setattr(comparison, "compare_versions", record_call)
    for since in ("earliest", traffic.START_TIMESTAMP + 15):
        shadowed_model.run_command(capsys, "compare", "v1", "v2", f"--since={since}")
    assert window_counts == [1, 4]


@pytest.mark.parametrize("id_count", [6_000, 3])
def test_sample_is_bounded_and_keeps_pairs(broker, capsys, monkeypatch, id_count):
    frame = traffic.make_regression_log(6_000, rate=1)
    frame["id"] = [f"q{index % id_count}" for index in range(len(frame))]
    frame = add_shadow_version(frame, 2 * frame.prediction - frame.label)
    frame = frame[(frame.model_version == "v1") | (frame.load > 0.7)]
    monkeypatch.setattr(sampling, "MAX_VERSION_ROW_COUNT", 1_000)
    _, result = record_traffic(broker, frame, adapt=False).run_command(capsys, "compare", "v1", "v2", "--json")
    assert result["prediction_counts"] == frame.groupby("model_version").size().tolist()
    assert result["label_counts"] == [result["paired_count"]] * 2
    assert 250 < result["paired_count"] < 1_100
    assert result["metrics"]["mae"]["b"] == pytest.approx(2 * result["metrics"]["mae"]["a"], rel=0.02)
    assert "come from a sample" in result["notes"][0]


def test_scores_are_compared_with_the_default_label(broker, capsys):
    rng, frame = np.random.default_rng(1), traffic.make_regression_log(4_000, rate=20)
    is_fraud = rng.random(4_000) < frame.load**4
    frame = frame.assign(prediction=frame.load**4, label=np.where(is_fraud, "fraud", None))
    frame = add_shadow_version(frame, rng.random(4_000))
    settings = {"classes": ["ok", "fraud"], "positive_class": "fraud", "default_label": "ok", "label_window": "20s"}
    model = record_traffic(broker, frame, **settings)
    exit_code, result = model.run_command(capsys, "compare", "v1", "v2", "--json", "--metric=roc_auc")
    assert (exit_code, result["positive_class"]) == (1, "fraud")
    label_count = result["paired_count"]
    assert 3_500 < label_count <= 3_600  # The last 20 s have no outcome yet.
    scores = frame.prediction[frame.model_version == "v1"][:label_count]
    expected_f1 = sklearn_metrics.f1_score(is_fraud[:label_count], scores >= 0.5)
    assert result["metrics"]["f1"]["a"] == pytest.approx(expected_f1, abs=1e-4)
    expected_auc = sklearn_metrics.roc_auc_score(is_fraud[:label_count], scores)
    assert result["metrics"]["roc_auc"]["a"] == pytest.approx(expected_auc, abs=1e-3)
    assert "default_label" in result["notes"][0]


def test_default_range_begins_an_hour_before_the_newer_version(broker, capsys):
    frame = traffic.make_regression_log(600, rate=1 / 20)
    frame["model_version"] = np.where((frame.index >= 400) & (frame.index % 2 == 0), "v2", "v1")
    model = record_traffic(broker, frame, adapt=False)
    for arguments, expected_counts in (([], [280, 100]), (["--since=earliest"], [500, 100])):
        _, result = model.run_command(capsys, "compare", "v1", "v2", "--json", *arguments)
        assert result["prediction_counts"] == expected_counts


def test_verdict_is_unknown_until_the_task_is_known(broker, capsys):
    model = RecordedModel.from_reference().connect_broker(broker)
    model.publish_state()
    exit_code, output = model.run_command(capsys, "compare", "v1", "v2")
    assert exit_code == 3
    assert "task" in output

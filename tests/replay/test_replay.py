import json

import pandas as pd
import pytest
from support import traffic

from trimtab import Guard
from trimtab.cli.main import main


def run_replay(directory, frame, *options, reference=None, output_name="out"):
    """Replay `frame`, with each label 10 seconds after its prediction, and return decisions.csv."""
    predictions_path, labels_path = directory / "predictions.csv", directory / "labels.csv"
    frame.drop(columns="label").to_csv(predictions_path, index=False)
    frame[["id", "label"]].assign(timestamp=frame.timestamp + 10).to_csv(labels_path, index=False)
    arguments = [f"--predictions={predictions_path}", f"--labels={labels_path}", f"--out={directory / output_name}"]
    if reference is not None:
        reference.to_csv(directory / "reference.csv", index=False)
        arguments.append(f"--reference={directory / 'reference.csv'}")
    main(["replay", *arguments, *options])
    return pd.read_csv(directory / output_name / "decisions.csv", dtype={"classes": str})


def test_regression_replay_meets_its_targets_and_writes_a_usable_policy(tmp_path, capsys):
    frame = traffic.make_regression_log(4_000)
    served = frame.merge(run_replay(tmp_path, frame, reference=traffic.make_reference()), on="id", validate="1:1")
    assert len(served) == 4_000
    assert traffic.compute_rejection_rate(served) == pytest.approx(0.1, abs=0.01)
    assert traffic.compute_coverage(served) == pytest.approx(0.9, abs=0.015)
    assert f"{(~served.accepted).sum()} rejected" in capsys.readouterr().out
    assert not (tmp_path / "out" / "alerts.jsonl").read_text()
    guard = Guard.from_file(tmp_path / "out" / "policy.json")
    assert [guard.check(1, [load, 100, 0, "north"], 100).accepted for load in (0.1, 0.999)] == [True, False]

    main(["curve", "--replay", str(tmp_path / "out"), "--max-risk", "0.06", "--json"])
    curve = json.loads(capsys.readouterr().out)
    assert 0.1 < curve["certified"]["rejection"] < 0.5


def test_the_same_log_with_shifted_labels_writes_an_alert(tmp_path):
    frame = traffic.make_regression_log(4_000)
    frame.loc[1_000:, "label"] += 30
    run_replay(tmp_path, frame, reference=traffic.make_reference())
    alerts = map(json.loads, (tmp_path / "out" / "alerts.jsonl").read_text().splitlines())
    assert ("retrain", "firing") in [(alert["kind"], alert["state"]) for alert in alerts]


def test_classification_replay_meets_its_targets_without_a_reference(tmp_path):
    frame = traffic.make_classification_log(4_000)
    served = frame.merge(run_replay(tmp_path, frame), on="id")
    assert set(served.reason[:200]) == {"no_policy"}
    after_warmup = served[1_000:].assign(classes=served.classes.fillna("").str.split("|"))
    assert traffic.compute_coverage(after_warmup) == pytest.approx(0.9, abs=0.02)
    assert traffic.compute_rejection_rate(after_warmup) == pytest.approx(0.1, abs=0.015)


def test_replay_is_deterministic_and_uses_no_future_data(tmp_path):
    frame = traffic.make_regression_log(3_000)
    original = run_replay(tmp_path, frame, output_name="first")
    run_replay(tmp_path, frame, output_name="second")
    for path in (tmp_path / "first").iterdir():
        assert path.read_bytes() == (tmp_path / "second" / path.name).read_bytes()
    # Labels arrive 200 rows late, so those from row 1,800 on are unknown before row 2,000.
    frame.loc[1_800:, "label"] += 100
    frame.loc[2_000:, ["load", "zone"]] = 7.0, "west"
    changed = run_replay(tmp_path, frame)
    pd.testing.assert_frame_equal(original[:2_000], changed[:2_000])
    assert not original[2_000:].equals(changed[2_000:])


def test_integer_predictions_require_an_explicit_task(tmp_path):
    frame = traffic.make_classification_log(1_500).drop(columns=["p_c0", "p_c1", "p_c2"])
    frame = frame.replace({"c0": 0, "c1": 1, "c2": 2})
    with pytest.raises(SystemExit, match='Set task to "regression" or "classification"'):
        run_replay(tmp_path, frame)
    assert set("|".join(run_replay(tmp_path, frame, "--task=classification").classes.dropna())) == set("012|")


def test_ids_that_look_like_spreadsheet_formulas_are_escaped(tmp_path):
    frame = traffic.make_regression_log(5).assign(id=["=1+1", "@cmd", "-5", "+a", "plain"])
    assert run_replay(tmp_path, frame).id.tolist() == ["'=1+1", "'@cmd", "-5", "'+a", "plain"]

"""Every supported file layout gives the same decisions as a CSV file with the default column names."""

import gzip
import json
import re
from pathlib import Path
from tempfile import TemporaryFile

import duckdb
import numpy as np
import pandas as pd
import pytest
from producers.messages import FEATURE_NAMES, build_cloud_event
from support import traffic
from support.deployment import build_events

from trimtab.cli.main import main
from trimtab.protocol.blocks import Block
from trimtab.replay import external_sort

FRAME = traffic.make_regression_log(500).round(4)
LABELS = FRAME[["id", "label"]].assign(timestamp=FRAME.timestamp + 1)
PREDICTIONS = FRAME.drop(columns="label")
NESTED_MAPPING_TOML = """[models.eta]
predictions = { model = "meta.model", id = "meta.request", timestamp = "at", features = "input", prediction = "out.y" }
labels = { id = "trip", timestamp = "at", label = "minutes" }"""


def run_replay(*arguments):
    """Return decisions.csv."""
    main(["replay", "--model=eta", *arguments])
    return pd.read_csv("out/decisions.csv")


@pytest.fixture(scope="module")
def expected_decisions(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("expected_decisions"))
        PREDICTIONS.to_csv("p.csv", index=False)
        LABELS.to_csv("l.csv", index=False)
        return run_replay("--predictions=p.csv", "--labels=l.csv")


@pytest.fixture(autouse=True)
def _change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_file(name, content):
    """`content` is text, or a list of objects to write as JSON Lines."""
    text = content if isinstance(content, str) else "".join(json.dumps(row) + "\n" for row in content)
    with (gzip.open if name.endswith(".gz") else open)(name, "wt") as file:
        file.write(text)


def build_nested_records(model):
    return [
        {
            "meta": {"request": row["id"], "model": model},
            "at": row["timestamp"],
            "input": {name: row[name] for name in FEATURE_NAMES},
            "out": {"y": row["prediction"]},
            "host": "a",
        }
        for row in PREDICTIONS.to_dict("records")
    ]


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_flags_map_column_names(expected_decisions, suffix):
    names = {"id": "Order No", "timestamp": "when", "prediction": "eta", "label": "took"}
    frames = PREDICTIONS.rename(columns=names).assign(note="x"), LABELS.rename(columns=names | {"id": "order"})
    for name, frame in zip("pl", frames, strict=True):
        write_file(f"{name}.{suffix}", frame.to_csv(index=False) if suffix == "csv" else frame.to_dict("records"))
    flags = [f"--{field}-column={name.lower()}" for field, name in names.items()]
    flags += ["--label-id-column=order", f"--feature-columns={','.join(FEATURE_NAMES)}"]
    pd.testing.assert_frame_equal(
        run_replay(f"--predictions=p.{suffix}", f"--labels=l.{suffix}", *flags), expected_decisions
    )


@pytest.mark.parametrize("name", ["p.jsonl.gz", "p.parquet", "p.csv"])
def test_mapping_selects_the_fields_and_rows_of_a_shuffled_file(expected_decisions, name):
    rows = (
        np.random.default_rng(0).permutation(build_nested_records("eta") + build_nested_records("fare")[:50]).tolist()
    )
    write_file("p.jsonl.gz", rows)
    duckdb.sql("COPY (FROM 'p.jsonl.gz') TO 'p.parquet'")
    pd.json_normalize(rows).to_csv("p.csv", index=False)
    LABELS.rename(columns={"id": "trip", "timestamp": "at", "label": "minutes"}).to_csv("l.csv", index=False)
    write_file("trimtab.toml", NESTED_MAPPING_TOML)
    pd.testing.assert_frame_equal(
        run_replay("--config=trimtab.toml", f"--predictions={name}", "--labels=l.csv"), expected_decisions
    )


def test_set_overrides_a_mapping_and_a_setting_of_the_file(expected_decisions):
    write_file("p.jsonl", build_nested_records("eta"))
    LABELS.rename(columns={"id": "trip", "timestamp": "at", "label": "minutes"}).to_csv("l.csv", index=False)
    write_file("trimtab.toml", NESTED_MAPPING_TOML.replace("out.y", "out.z") + "\ncoverage = 0.5")
    flags = ["--config=trimtab.toml", "--set=predictions.prediction=out.y", "--set=coverage=0.9"]
    pd.testing.assert_frame_equal(run_replay("--predictions=p.jsonl", "--labels=l.csv", *flags), expected_decisions)
    with pytest.raises(SystemExit, match=r"unknown key coverag\. Did you mean coverage"):
        run_replay("--predictions=p.jsonl", "--set=coverag=0.9")


def test_default_field_names_apply_if_the_mapped_fields_are_absent(expected_decisions):
    write_file("trimtab.toml", NESTED_MAPPING_TOML)
    events = build_events(FRAME, label_delay_seconds=1)
    for role in ("predictions", "labels"):
        write_file(f"{role}.jsonl", [event for event_role, event in events if event_role == role])
    decisions = run_replay("--config=trimtab.toml", "--predictions=predictions.jsonl", "--labels=labels.jsonl")
    pd.testing.assert_frame_equal(decisions, expected_decisions)


def test_column_order_and_fullwidth_letters_do_not_change_decisions(expected_decisions):
    fullwidth_zones = PREDICTIONS.zone.where(PREDICTIONS.index % 2 == 0, PREDICTIONS.zone.str.replace("t", "\uff54"))
    PREDICTIONS.assign(zone=fullwidth_zones)[PREDICTIONS.columns[::-1]].to_csv("p.csv", index=False)
    LABELS.to_csv("l.csv", index=False)
    pd.testing.assert_frame_equal(run_replay("--predictions=p.csv", "--labels=l.csv"), expected_decisions)


def test_categories_that_differ_only_in_case_are_reported(capsys):
    PREDICTIONS.assign(zone=["North", *PREDICTIONS.zone[1:]]).to_csv("p.csv", index=False)
    run_replay("--predictions=p.csv")
    assert "zone has both 'North' and 'north'" in capsys.readouterr().out


def test_flags_apply_to_the_reference_and_excluded_features_reach_no_output():
    names = {"prediction": "eta", "label": "took", "zone": "rider.zone"}
    traffic.make_reference(row_count=500).rename(columns=names).to_csv("r.csv", index=False)
    FRAME.assign(zone="hamlet").rename(columns=names).to_csv("p.csv", index=False)
    write_file("trimtab.toml", '[models.eta]\nexclude_features = ["rider"]')
    flags = ["--config=trimtab.toml", "--prediction-column=eta", "--label-column=took"]
    assert run_replay("--predictions=p.csv", "--reference=r.csv", *flags).lower.notna().all()
    for file in Path("out").iterdir():
        assert not re.search(r"rider\.zone|hamlet", file.read_text()), file


def test_kserve_dump_joins_requests_to_responses(expected_decisions):
    messages = [
        build_cloud_event(
            "", row["timestamp"] * 1e3, {"id": row["id"], "type": f"org.kubeflow.serving.inference.{kind}"}, body, True
        )
        for row in PREDICTIONS.to_dict("records")
        for kind, body in (
            ("response", {"predictions": [row["prediction"]]}),
            ("request", {"instances": [{name: row[name] for name in FEATURE_NAMES}]}),
        )
    ]
    write_file("p.jsonl", "".join(message.value.decode() + "\n" for message in messages))
    LABELS.to_csv("l.csv", index=False)
    write_file("trimtab.toml", '[models.eta]\npredictions = { topic = "logs", format = "kserve" }')
    decisions = run_replay("--config=trimtab.toml", "--predictions=p.jsonl", "--labels=l.csv")
    pd.testing.assert_frame_equal(decisions.drop(columns="timestamp"), expected_decisions.drop(columns="timestamp"))


def test_nested_feature_may_have_the_name_of_a_field():
    rows = [
        {"id": index, "timestamp": 1e9 + index, "prediction": 0.5, "features": {"id": 7, "label": index}}
        for index in range(9)
    ]
    write_file("p.jsonl", rows)
    pd.json_normalize(rows).to_csv("p.csv", index=False)
    for name in ("p.jsonl", "p.csv"):
        assert run_replay(f"--predictions={name}").id.tolist() == list(range(9))
        assert json.loads(Path("out/status.json").read_text())["labels"] == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [({"at": None}, "row 3: it has no timestamp"), ({"out": 1}, "row 3: it has no prediction at out.y")],
)
def test_error_names_the_invalid_row(change, message):
    rows = build_nested_records("eta")
    rows[2] |= change
    write_file("p.jsonl", rows)
    write_file("trimtab.toml", NESTED_MAPPING_TOML)
    with pytest.raises(SystemExit, match=message):
        run_replay("--config=trimtab.toml", "--predictions=p.jsonl")


def test_external_sort_yields_every_row_once_in_time_order(monkeypatch):
    monkeypatch.setattr(external_sort, "_EVENTS_PER_BLOCK", 64)
    shuffled = FRAME.sample(frac=1, random_state=0)
    with TemporaryFile() as spill_file:
        sorter = external_sort.ExternalSorter("m", spill_file)
        for start in range(0, 500, 100):
            predictions = traffic.build_predictions(shuffled[start : start + 100])
            labels = traffic.build_labels(FRAME[start : start + 100], 1)
            sorter.add_block(Block(format=1, model="m", predictions=predictions, labels=labels))
        blocks = [batch.block for batch in sorter.read_sorted_blocks(max_pending=100)]
    assert max(sum(map(len, block.get_tables().values())) for block in blocks) <= 66
    ids = [request_id.decode() for block in blocks if block.predictions for request_id in block.predictions.ids]
    assert ids == FRAME.id.tolist()
    times = [np.sort(np.concatenate([table.time for table in block.get_tables().values()])) for block in blocks]
    assert (np.diff(np.concatenate(times)) >= 0).all()

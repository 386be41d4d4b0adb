"""Files as people save them: with an index, in directories, and without ids or timestamps."""

import json
from pathlib import Path

import duckdb
import pandas as pd
import pytest
from support import traffic
from support.decoding import get_column_values
from support.files import list_ids, read_events

from trimtab.cli.main import main
from trimtab.errors import InputError
from trimtab.files.data_files import compute_digest
from trimtab.files.reference import read_reference
from trimtab.settings import Settings

FRAME = traffic.make_regression_log(24, rate=1).round(3)
FEATURE_NAMES = ["load", "size", "idle", "zone"]


@pytest.fixture(autouse=True)
def _change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_frame(name, frame, copy_options=""):
    """The suffix of `name` gives the format. JSON Lines are written by pandas, so that strings stay as they are."""
    if name.endswith(".jsonl") and not copy_options:
        frame.to_json(name, orient="records", lines=True)
    else:
        file_format = {"jsonl": "json"}.get(suffix := name.rpartition(".")[2], suffix)
        with duckdb.connect() as database:
            database.register("frame", frame)
            database.execute(f"COPY frame TO '{name}' (FORMAT {file_format}{copy_options})")
    return name


def nest_features(frame):
    return frame.drop(columns=FEATURE_NAMES).assign(features=frame[FEATURE_NAMES].to_dict("records"))


def test_index_columns_are_not_features():
    FRAME.to_csv("once.csv")
    pd.read_csv("once.csv").to_csv("twice.csv")
    write_frame("index.parquet", FRAME.assign(__index_level_0__=FRAME.index))
    for name in ("once.csv", "twice.csv", "index.parquet"):
        assert list(read_events(name).predictions.features) == FEATURE_NAMES
    assert list_ids(read_events("once.csv", id="Unnamed: 0").predictions) == [*map(str, FRAME.index)]


@pytest.mark.parametrize("name", ["log.parquet", "log.csv", "log.jsonl", "nested.parquet"])
def test_partitioned_directory_gives_the_rows_of_one_file(name):
    Path("id=7").mkdir()  # A directory above the input is not a partition.
    frame = FRAME.assign(hour=FRAME.index // 2, model_version="a/b")
    frame = nest_features(frame) if name == "nested.parquet" else frame
    directory = Path(write_frame(f"id=7/{name}", frame, ", PARTITION_BY (hour, model_version)"))
    (directory / "_SUCCESS").touch()
    (directory / "hour=0" / ".part.crc").write_bytes(b"\xff")
    predictions = read_events(directory).predictions
    assert (list_ids(predictions), list(predictions.features)) == (FRAME.id.tolist(), FEATURE_NAMES)
    assert set(get_column_values(predictions.version)) == {"a/b"}


def test_partition_column_is_a_feature_only_if_the_reference_has_it():
    frame = FRAME.assign(hour=FRAME.index // 12, zone=FRAME.zone.where(FRAME.index > 0))
    write_frame("log.parquet", frame, ", PARTITION_BY (hour, zone)")
    assert "zone" not in read_events("log.parquet").predictions.features
    assert list(read_reference(Path("log.parquet"), Settings())[0].features) == FEATURE_NAMES
    features = read_events("log.parquet", reference="log.parquet").predictions.features
    assert list(features) == FEATURE_NAMES
    assert get_column_values(features["zone"]) == [None, *FRAME.zone[1:]]


def test_directory_digest_depends_only_on_its_data_files():
    directory = Path(write_frame("log.parquet", FRAME, ", PARTITION_BY (zone)"))
    digest = compute_digest(directory)
    (directory / "_SUCCESS").write_text("done")
    assert compute_digest(directory) == digest
    next(directory.glob("*/*.parquet")).unlink()
    assert compute_digest(directory) != digest


@pytest.mark.parametrize(
    ("names", "message"),
    [(["_delta_log/0.json"], "Delta Lake"), (["a.csv", "b.parquet"], "different formats"), (["_SUCCESS"], "is empty")],
)
def test_directory_that_is_not_one_table_is_refused(names, message):
    for path in map(Path("log").joinpath, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("prediction\n1\n")
    with pytest.raises(InputError, match=message):
        read_events("log")


@pytest.mark.parametrize("name", ["log.csv", "nested.jsonl"])
def test_row_order_stands_for_missing_ids_and_timestamps(name):
    frame = FRAME.drop(columns=["id", "timestamp"])
    events = read_events(write_frame(name, nest_features(frame) if name == "nested.jsonl" else frame))
    assert list_ids(events.predictions) == list_ids(events.labels) == [*map(str, range(1, 25))]
    assert events.predictions.time.tolist() == events.labels.time.tolist() == [*range(1, 25)]
    assert events.labels.label.numbers.tolist() == FRAME.label.tolist()
    assert ["no ids" in events.notes[0], "row order" in events.notes[1]] == [True, True]


@pytest.mark.parametrize("is_nested", [False, True])
def test_label_without_timestamp_has_the_time_of_its_prediction(is_nested):
    labels = pd.concat([FRAME[::-2], FRAME[:1].assign(id="unknown")])[["id", "label"]]
    if is_nested:
        labels = labels.assign(label=[{"minutes": label} for label in labels.label])
    events = read_events(
        write_frame("p.csv", FRAME), write_frame("l.jsonl", labels), label="label.minutes" if is_nested else "label"
    )
    assert list_ids(events.labels) == FRAME.id[1::2].tolist()
    assert events.labels.time.tolist() == FRAME.timestamp[1::2].tolist()
    assert "counts from its prediction's time" in events.notes[0]
    assert events.notes[1].startswith("1 of 13 labels match no prediction")


def test_labels_of_a_recurring_id_follow_its_requests_in_order():
    Path("p.csv").write_text(
        "id,timestamp,model_version,prediction\na,10,v1,1\na,11,v2,1\na,20,v1,2\na,21,v2,2\nb,30,v1,3\nb,40,v1,4\n"
    )
    Path("l.csv").write_text("id,label\nb,4\na,1\na,2\n")
    labels = read_events("p.csv", "l.csv").labels
    assert [*zip(labels.time, labels.label.numbers, strict=True)] == [(11, 1), (21, 2), (40, 4)]


def test_labels_are_not_dated_by_a_clock_that_the_predictions_lack():
    events = read_events(write_frame("p.csv", FRAME.drop(columns="timestamp")), write_frame("l.csv", FRAME))
    assert events.labels.time.tolist() == events.predictions.time.tolist()


def test_file_of_only_labels_joins_by_row_number_if_the_row_counts_match():
    write_frame("p.csv", FRAME.drop(columns=["id", "label"]))
    events = read_events("p.csv", write_frame("l.csv", FRAME[["label"]]))
    assert (list_ids(events.labels), events.labels.time.tolist()) == (list_ids(events.predictions), [*FRAME.timestamp])
    with pytest.raises(InputError, match=r"p\.csv has no column 'id'"):
        read_events("p.csv", write_frame("l.csv", FRAME[["label"]][1:]))


@pytest.mark.parametrize(
    "ids",
    [
        ["550E8400-E29B-41D4-A716-446655440000", "550e8400e29b41d4a716446655440001"],
        ["2026-01-02T03:04:05Z", "2026-01-02T03:04:06+01:00"],
        ["01-02-2026", "02-02-2026"],
        ["10:00:00.50", "10:00:01.00"],
        ["007", "7", "1e3", "1.10", "123456789012345678901234567890"],
    ],
)
def test_ids_and_categories_stay_as_written_in_every_format(ids):
    frame = FRAME[: len(ids)].assign(id=ids, zone=[{"code": value} for value in ids])
    labels_name = write_frame("l.csv", frame[["id", "label"]])
    for name in ("p.jsonl", "p.parquet"):
        events = read_events(write_frame(name, frame), labels_name)
        assert list_ids(events.predictions) == list_ids(events.labels) == ids
        assert ids[0] == "007" or get_column_values(events.predictions.features["zone.code"]) == ids


def test_numeric_ids_join_their_text():
    Path("l.csv").write_text(f"id,label\n{2**53},1\n17,2\n{2**100 + 1},3\n")
    write_frame("p.parquet", FRAME[:2].assign(id=[2.0**53, 17.0]))
    assert list_ids(read_events("p.parquet", "l.csv").labels) == [str(2**53), "17"]
    Path("p.jsonl").write_text(f'{{"id": 17, "prediction": 1}}\n{{"id": {2**100 + 1}, "prediction": 1}}\n')
    assert list_ids(read_events("p.jsonl", "l.csv").labels) == ["17", str(2**100 + 1)]


@pytest.mark.parametrize(
    ("has_label_file", "columns", "message"),
    [
        (False, {"prediction": "predicton"}, r"no column 'predicton'\. Its columns are 'id', .*--prediction-column"),
        (False, {"timestamp": "when"}, "no column 'when'.*--timestamp-column"),
        (False, {"label": "lable"}, r"Did you mean 'label'\?.*--label-column.*labels\.label"),
        (False, {"feature_columns": "load,sise"}, "no column 'sise'.*--feature-columns"),
        (True, {"label_timestamp": "at"}, r"l\.csv has no column 'at'.*--label-timestamp-column"),
        (True, {"label_id": "zone"}, r"No id in l\.csv occurs in"),
    ],
)
def test_flag_that_names_the_wrong_column_is_an_error(has_label_file, columns, message):
    labels_name = write_frame("l.csv", FRAME.drop(columns="timestamp")) if has_label_file else None
    for name, frame in (("p.csv", FRAME), ("p.jsonl", nest_features(FRAME))):
        with pytest.raises(InputError, match=message):
            read_events(write_frame(name, frame), labels_name, **columns)


def test_label_column_is_not_a_feature_when_labels_have_their_own_file():
    name = write_frame("log.csv", FRAME.rename(columns={"label": "took"}))
    assert list(read_events(name, name, label="took").predictions.features) == FEATURE_NAMES


def test_inline_label_has_the_id_that_the_predictions_map():
    name = write_frame("p.jsonl", nest_features(FRAME).rename(columns={"id": "request", "label": "took"}))
    events = read_events(name, model_table={"predictions": {"id": "request"}, "labels": {"label": "took"}})
    assert list_ids(events.labels) == FRAME.id.tolist()


def test_null_prediction_in_a_record_is_a_missing_value():
    frame = FRAME.assign(prediction=FRAME.prediction.where(FRAME.index != 3)).drop(columns="label")
    predictions = read_events(write_frame("p.jsonl", nest_features(frame))).predictions
    assert get_column_values(predictions.prediction)[2:4] == [FRAME.prediction[2], None]


def test_label_values_apply_to_a_table():
    Path("log.csv").write_text("prediction,label\nfraud,chargeback\nok,ok\n")
    events = read_events("log.csv", model_table={"labels": {"values": {"chargeback": "fraud"}}})
    assert get_column_values(events.labels.label) == ["fraud", "ok"]


@pytest.mark.parametrize(("is_nested", "has_timestamps"), [(False, True), (True, True), (True, False)])
def test_fallbacks_of_json_events_reach_the_status(is_nested, has_timestamps):
    """The log spans many label windows, and each fallback answers exactly, so it gains the model's whole error."""
    frame = traffic.make_regression_log(400, rate=1).round(3)
    frame = frame.assign(accepted=frame.index % 4 > 0, fallback=[{"answer": label, "cost": 0} for label in frame.label])
    frame = frame if has_timestamps else frame.drop(columns="timestamp")
    write_frame("p.jsonl", nest_features(frame) if is_nested else frame)
    write_frame("r.csv", traffic.make_reference(row_count=500))
    main(
        [
            "replay",
            "--predictions=p.jsonl",
            "--reference=r.csv",
            "--label-window=2m",
            "--set=predictions.accepted=accepted",
        ]
    )
    status, rejected = json.loads(Path("out/status.json").read_text()), frame[~frame.accepted]
    assert status["versions"][""]["fallback"]["rejections_judged"] == len(rejected)
    assert status["versions"][""]["fallback"]["total_gain"] == pytest.approx(
        (rejected.label - rejected.prediction).abs().sum(), rel=0.01
    )
    assert "fallback" not in Path("out/alerts.jsonl").read_text()


def test_features_take_the_letter_case_of_the_reference():
    FRAME.rename(columns=str.upper).to_csv("reference.csv", index=False)
    FRAME.to_csv("predictions.csv", index=False)
    expected = {name.upper() for name in FEATURE_NAMES}
    assert set(read_events("predictions.csv", reference="reference.csv").predictions.features) == expected

import io
import json

import duckdb
import pandas as pd
import pytest
from support import traffic
from support.deployment import build_events, wait_until

from trimtab.broker import joined_history


def test_samples_are_the_latest_logged_rows_also_when_ids_recur(deployment, run_cli, monkeypatch):
    monkeypatch.setattr(joined_history, "MAX_CHUNK_BYTES", 30_000)
    frame = traffic.make_regression_log(3_000).assign(note="=1+1", model_version="1")
    frame["id"] = [f"customer-{index % 700}" for index in frame.index]
    frame.loc[(frame.index >= 700) & (frame.zone == "south"), "label"] += 30
    shadow_frame = frame[:2_500:50].assign(model_version="2", prediction=frame.label)
    deployment.write_config(eta=deployment.write_reference(traffic.make_reference()))
    deployment.start_worker()
    events = build_events(frame[:2_500]) + build_events(pd.concat([frame[2_500:], shadow_frame]).drop(columns="label"))
    deployment.send_events("eta", sorted(events, key=lambda event: event[1]["timestamp"]), with_keys=True)
    deployment.wait_for_status("eta", lambda status: (status["predictions"], status["labels"]) == (3_050, 2_500))

    def export_samples(*options):
        return pd.read_csv(io.StringIO(run_cli("samples", "eta", *map(str, options))))

    def assert_rows(rows, expected, columns=("id", "load", "zone", "prediction", "label")):
        pd.testing.assert_frame_equal(rows[[*columns]], expected[[*columns]].reset_index(drop=True), check_dtype=False)

    assert_rows(rows := export_samples("--model-version", 1), frame[1_500:2_500])
    assert set(rows.note) == {"'=1+1"}
    assert export_samples("--all").model_version.value_counts().to_dict() == {1: 2_500, 2: 50}
    assert_rows(export_samples("--among", 520), frame[2_480:2_500])
    assert_rows(rows := export_samples("--unlabelled", "--count", 200), frame[2_800:], ("id", "prediction"))
    assert "label" not in rows

    since, until = frame.timestamp[[100, 1_300]] - 0.001
    options = f"--all --since {since} --until {until} --model-version 1 --out rows.parquet --json"
    summary = json.loads(run_cli("samples", "eta", *options.split()))
    assert (summary["rows"], summary["warnings"]) == (1_200, [])
    with duckdb.connect() as database:
        assert_rows(database.read_parquet("rows.parquet").df(), frame[100:1_300])
    with pytest.raises(SystemExit, match="holds no prediction of eta in the requested range"):
        export_samples("--until", "2001-01-01")

    trigger = wait_until(lambda: deployment.read_json_values("retrain"))[-1]["data"]
    rows = export_samples("--trigger")
    assert sorted(zip(rows.id, rows.timestamp, strict=True)) == sorted(
        zip(trigger["rows"], trigger["row_timestamps"], strict=True)
    )
    assert (set(rows.model_version), len(rows) > 200) == ({1}, True)

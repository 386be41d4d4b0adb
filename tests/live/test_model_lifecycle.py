import json

import msgspec
import pytest
from support import traffic
from support.deployment import build_events, wait_until
from support.release import extract_release

from trimtab.protocol.blocks import decode_block


def read_live_records(deployment, name):
    records = {(record.partition, record.key): record for record in deployment.read_records(name)}
    return {record.key: record for record in records.values() if record.value is not None}


def list_keys(deployment, model):
    keys = [
        key.decode() for name in ("policies", "thresholds", "status") for key in read_live_records(deployment, name)
    ]
    return {key for key in keys if key.partition("/")[0] == model}


@pytest.mark.real_kafka
def test_upgraded_group_sets_a_damaged_model_aside_and_an_operator_resets_and_removes_models(
    deployment, run_cli, tmp_path
):
    deployment.write_config(partition_count=1, broken="", eta="")
    frame = traffic.make_regression_log(2_500).drop(columns="label")
    deployment.send_events("eta", build_events(frame.assign(model_version=[f"v{i // 250}" for i in range(2_500)])))
    deployment.send_events("broken", build_events(frame[:10]))
    deployment.workers.append(old_worker := extract_release(tmp_path / "release").start_worker(tmp_path))
    wait_until(lambda: "Metrics are at" in old_worker.log.read_text())
    deployment.wait_for_status("eta", lambda status: status["predictions"] == 2_500)
    deployment.stop_worker(old_worker)
    assert "eta/policy/v0" in list_keys(deployment, "eta")

    checkpoints = read_live_records(deployment, "checkpoints")
    (manifest_key,) = [key for key in checkpoints if key.endswith(b"/manifest")]
    root_name = msgspec.msgpack.decode(checkpoints[manifest_key].value)["models"]["broken"][0]
    chunk = checkpoints[manifest_key.replace(b"manifest", root_name.encode())]
    deployment.cluster.send_records(chunk.topic, [(0, chunk.key, chunk.value[:100])])
    worker = deployment.start_worker()
    deployment.send_events(
        "eta", build_events(traffic.make_regression_log(5, first_index=2_500).assign(model_version="v9"))
    )
    versions = deployment.wait_for_status("eta", lambda status: status["predictions"] == 2_505)["versions"]
    assert "v0" not in versions
    assert {key.rpartition("/")[2] for key in list_keys(deployment, "eta") if "/" in key} == {"", *versions}
    assert "trimtab model reset broken --yes" in run_cli("status", "broken")
    assert read_live_records(deployment, "checkpoints")[chunk.key].value == chunk.value[:100]

    for arguments, message in [
        (("reset", "broken"), "add --yes"),
        (("reset", "eta", "--yes"), "is not set aside"),
        (("remove", "eta", "--yes"), "is in the group's configuration"),
        (("remove", "etta", "--yes"), "Known models"),
    ]:
        with pytest.raises(SystemExit, match=message):
            run_cli("model", *arguments)
    run_cli("model", "reset", "broken", "--yes")
    deployment.send_events("broken", build_events(frame[10:13]))
    assert not deployment.wait_for_status("broken", lambda status: status["predictions"] == 3)["alerts"]
    wait_until(lambda: chunk.key not in read_live_records(deployment, "checkpoints"))

    deployment.write_config(
        partition_count=1, broken="", eta="", private='exclude_features = ["email"]', with_source_topics=False
    )
    run_cli("config", "apply")
    deployment.wait_for_status("private", lambda _: True)
    deployment.write_config(partition_count=1, broken="")
    assert "- [models.eta]" in run_cli("config", "apply")
    assert json.loads(run_cli("model", "remove", "eta", "--yes", "--json")) == {"model": "eta", "removed": True}
    assert list_keys(deployment, "eta") == set()
    assert list_keys(deployment, "broken") == {"broken", "broken/alerts/", "broken/naming/"}
    assert {"eta", "broken"} & set().union(*deployment.scrape_metrics(worker)) == {"broken"}

    run_cli("model", "remove", "private", "--yes")
    assert list_keys(deployment, "private") == {"private/naming/"}
    deployment.create_guard("private").check("late", {"email": "a@example.com", "distance": 3.0}, 1.5)
    deployment.wait_for_status("private", lambda status: status["predictions"] == 1)
    blocks = [decode_block(record.value) for record in deployment.read_records("blocks")]
    (predictions,) = [block.predictions for block in blocks if block.model == "private" and block.predictions]
    assert list(predictions.features) == ["distance"]

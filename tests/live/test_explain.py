import json

import numpy as np
import pytest
from support import traffic
from support.deployment import build_events, wait_until

from trimtab.broker import history
from trimtab.cli.main import main
from trimtab.columnar.table import decode_msgpack
from trimtab.explain.explanation import explain_request
from trimtab.explain.text import format_explanation
from trimtab.protocol.topics import Topics
from trimtab.protocol.verdict import IS_REJECTED


def test_explain_finds_shadow_verdicts_guard_verdicts_and_notes(deployment, capsys, monkeypatch):
    monkeypatch.setattr(history, "_INITIAL_TAIL_RECORD_COUNT", 4)  # So that the search has to expand several times.
    reference, frame = traffic.make_reference(row_count=1_000), traffic.make_regression_log(1_000)
    frame.loc[700, "size"], frame.loc[710, "zone"] = 400, "west"
    deployment.write_config(eta=deployment.write_reference(reference))
    deployment.start_worker()
    deployment.send_events("eta", build_events(frame))
    status = deployment.wait_for_status("eta", lambda status: status["labels_joined"] == 1_000)

    def run_command(*arguments):
        main([*arguments, f"--config={deployment.config_path}"])
        return capsys.readouterr().out

    verdicts_key = history.build_verdicts_key("eta")
    records = [record for record in deployment.read_records("history") if record.key == verdicts_key]
    reasons = np.concatenate([decode_msgpack(record.value, history.ShadowVerdicts).reasons for record in records])
    assert (len(reasons), IS_REJECTED[reasons].sum()) == (1_000, status["rejections"])

    outlier = json.loads(run_command("explain", "eta", "q700", "--json"))
    assert (outlier["judged_by"], outlier["accepted"], outlier["reason"]) == ("worker", False, "uncovered")
    assert outlier["label"] == frame.label[700]
    influence = outlier["scoring"]["influences"][0]
    assert (influence["feature"], influence["typical"]) == ("size", pytest.approx(100, abs=2))
    assert influence["deviations"] == pytest.approx(30, rel=0.15)
    assert "zone = west, a new or rare category" in run_command("explain", "eta", "q710")

    highest_load_row = frame[frame.index > 300].nlargest(1, "load").iloc[0]
    text = run_command("explain", "eta", highest_load_row.id)
    assert "REJECTED (uncertain) in shadow mode" in text
    assert "features  load = " in text
    assert "Holding the target rejection rate of 10%." in text

    with pytest.raises(SystemExit, match=r"no prediction 'q7000' of eta. Its oldest .* from 2026-05-28.*the id 'q"):
        run_command("explain", "eta", "q7000")
    with pytest.raises(SystemExit, match="Known models: eta"):
        run_command("explain", "eat", "q700")
    all_policies = json.loads(run_command("policy", "history", "eta", "--all", "--json", "--limit=9999"))
    assert json.loads(run_command("policy", "history", "eta", "--all", "--json", "--limit=9")) == all_policies[-9:]

    guard = deployment.create_guard("eta")
    wait_until(lambda: guard.stats().policy_version)
    context = {"nodes": [{"name": f"n{index}", "note": "\x9b2J"} for index in range(500)]}
    verdict = guard.check(17, {"load": 0.2, "size": 100, "idle": 0, "zone": "north"}, 100.0, context=context)
    notes = [{"page": page, "text": "x" * 60_000} for page in range(20)]  # Together they exceed one Kafka message.
    for note in notes:
        guard.note(17, note)
    guard.note("note-only", {"why": "no node fits"})
    guard.close()
    deployment.wait_for_status("eta", lambda status: status["predictions"] == 1_001)

    explanation = explain_request(deployment.cluster, Topics.from_prefix(deployment.prefix), "eta", "17")
    assert explanation.judged_by == "guard"
    assert (explanation.reason, explanation.policy_version) == (verdict.reason, verdict.policy_version)
    scoring = explanation.scoring
    assert (scoring.uncertainty, scoring.upper) == pytest.approx((verdict.uncertainty, verdict.upper))
    assert json.loads(bytes(explanation.context)) == context
    text = format_explanation(explanation)
    assert (text.count("\\x9b2J"), "\x9b" in text) == (500, False)
    assert [json.loads(bytes(note.context)) for note in explanation.notes] == notes
    assert "note      why: no node fits" in run_command("explain", "eta", "note-only")
    assert json.loads(run_command("explain", "eta", "note-only", "--json"))["predicted"] is False

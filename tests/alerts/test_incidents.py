from datetime import datetime

import pytest
from support.scenarios import make_degraded_log
from support.traffic import MonitorHarness, make_reference, make_regression_log

from trimtab.columnar.table import decode_msgpack, encode_msgpack
from trimtab.monitor import Monitor
from trimtab.monitor.state import MonitorState
from trimtab.outputs.notifiers.slack import build_slack_payload


def test_incident_gives_one_notification_and_one_resolution():
    harness, frame = MonitorHarness.from_reference(make_reference()), make_regression_log(4_000)
    harness.run_traffic(frame.assign(idle=frame.idle + 12, label=frame.label + 30))
    harness.run_traffic(make_regression_log(9_000, first_index=4_000))
    opened, resolved = harness.incidents
    assert (opened.state, opened.kind, resolved.state, resolved.id) == ("firing", "retrain", "resolved", opened.id)
    assert "feature_drift" in [alert.kind for alert in opened.alerts]
    assert {"retrain", "target_conflict"} <= {alert.kind for alert in harness.get_paging_alerts()}
    assert {alert.incident for alert in harness.get_paging_alerts()} == {opened.id}
    assert len(harness.retrains) == len(harness.get_alerts("retrain", "resolved")) == 1


def test_retrain_event_names_the_region_the_start_and_the_rows():
    harness = MonitorHarness.from_reference(make_reference())
    harness.run_traffic(make_regression_log(1_000))
    served = harness.run_traffic(make_degraded_log(3_000, first_index=1_000)).set_index("id")
    (event,) = harness.retrains
    reference = make_reference()
    errors = (reference.label - reference.prediction).abs()
    assert f"zone = south: MAE rose from {errors[reference.zone == 'south'].mean():.3g} to 30" in event.data.summary
    reference_mae = errors.mean()
    assert (event.data.metric.name, event.data.metric.reference) == ("mae", pytest.approx(reference_mae))
    assert event.data.metric.value == pytest.approx(0.3 * 30 + 0.7 * reference_mae, rel=0.15)
    assert (event.data.observed, event.data.expected) == pytest.approx((0.37, 0.1), abs=0.04)
    assert abs(datetime.fromisoformat(event.data.data_from).timestamp() - served.timestamp.iloc[0]) < 12
    newest_index = served.index.get_loc(event.data.rows[0])
    assert event.data.rows[:200] == served.index[newest_index::-1][:200].tolist()
    row_times = [datetime.fromisoformat(timestamp).timestamp() for timestamp in event.data.row_timestamps]
    assert row_times[:200] == pytest.approx(served.timestamp[event.data.rows[:200]].tolist(), abs=1e-5, rel=0)
    assert datetime.fromisoformat(event.data.data_to).timestamp() - row_times[0] < 12  # Labels take 10 s.


def test_canary_rollback_resolves_its_alerts():
    harness = MonitorHarness.from_reference(make_reference())
    harness.run_traffic(make_regression_log(600).assign(model_version="1"))
    harness.run_traffic(make_degraded_log(2_000, first_index=600).assign(model_version="2"))
    harness.run_traffic(make_regression_log(2_600, first_index=2_600).assign(model_version="1"))
    notifications = [(incident.kind, incident.state) for incident in harness.incidents]
    assert notifications == [("performance", "firing"), ("performance", "resolved")]


@pytest.mark.parametrize("restart_index", [400, 800, 2_000])
def test_restart_neither_repeats_nor_loses_an_alert(restart_index):
    frame = make_degraded_log(3_000)
    expected, restarted = (MonitorHarness.from_reference(make_reference()) for _ in range(2))
    expected.run_traffic(frame)
    restarted.run_traffic(frame[:restart_index])
    state = decode_msgpack(encode_msgpack(restarted.monitor.state), MonitorState)
    restarted.monitor = Monitor("m", state.settings, state)
    restarted.run_traffic(frame[restart_index:])
    assert expected.retrains
    assert restarted.alerts == expected.alerts
    assert (restarted.retrains, restarted.incidents) == (expected.retrains, expected.incidents)


def test_category_with_markup_is_escaped_in_a_slack_message():
    harness = MonitorHarness.from_reference(make_reference().replace("south", "<!channel> & co"))
    harness.run_traffic(make_degraded_log(2_000, zone="<!channel> & co"))
    text = build_slack_payload(harness.incidents[0])["text"]
    assert "&lt;!channel&gt; &amp; co" in text
    assert "<" not in text

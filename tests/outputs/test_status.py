"""A model's status as terminal text and as metrics, and the worker's health probes."""

from typing import get_args
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import pytest
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families
from support.traffic import MonitorHarness, make_classification_log, make_reference, make_regression_log

from trimtab.agents import health
from trimtab.alerts.runbook import RUNBOOK_ENTRIES
from trimtab.alerts.tracker import HYSTERESIS_BY_KIND
from trimtab.outputs.endpoints import serve_endpoints
from trimtab.outputs.snapshots import ModelSnapshot, WorkerSnapshot
from trimtab.outputs.text import format_status, format_statuses
from trimtab.status import ThresholdConstraint, Totals


def fetch_url(url):
    """Return the status code and the body."""
    try:
        with build_opener(ProxyHandler({})).open(url) as response:
            return response.status, response.read().decode()
    except HTTPError as error:
        with error:
            return error.code, error.read().decode()


def scrape_samples(status):
    with serve_endpoints("127.0.0.1", 0, lambda: WorkerSnapshot([ModelSnapshot(status, Totals())])) as url:
        _, body = fetch_url(url)
    samples = [sample for family in text_string_to_metric_families(body) for sample in family.samples]
    assert len({(sample.name, *sample.labels.items()) for sample in samples}) == len(samples)
    return samples


def get_values_by_label(samples, metric, label):
    return {sample.labels[label]: sample.value for sample in samples if sample.name == f"trimtab_{metric}"}


@pytest.fixture(scope="module")
def broken_status():
    """The status of a model whose features `size` and `idle` are missing."""
    harness = MonitorHarness.from_reference(make_reference(row_count=1_000))
    harness.run_traffic(make_regression_log(600).assign(size=None).rename(columns={"idle": "\x1b[2J"}))
    return replace(harness.monitor.get_status(), reported_at=1_000.0)


def test_most_urgent_model_is_first_and_has_cause_and_steps(broken_status):
    healthy_status = replace(broken_status, model="a", condition="ok", state="Holding.", alerts=[])
    stale_status = replace(healthy_status, model="b", reported_at=400.0)
    lines = format_statuses([healthy_status, broken_status, stale_status], 1_001).splitlines()
    assert [line for line in lines if line[:1].isalpha()] == [
        "b (regression): STALE",
        "m (regression): WARNING, data_quality",
        "a: OK. Holding. 600 predictions.",
        "Run `trimtab status MODEL` for details.",
    ]
    assert "No worker has reported for 10 min" in lines[1]
    cause, *steps = lines[lines.index("m (regression): WARNING, data_quality") + 1 :][:4]
    assert "size is missing in 100%" in cause
    assert "`trimtab reference accept m`" in steps[2]


def test_shadow_mode_is_shown_only_without_a_guard(broken_status):
    guarded_status = replace(broken_status, versions={"": replace(broken_status.versions[""], guarded=True)})
    assert "Shadow: no guard" in format_statuses([broken_status], 1_001)
    assert "Shadow: no guard" not in format_statuses([guarded_status], 1_001)


@pytest.mark.parametrize(("condition", "state"), [("ok", "Primary reason."), ("warning", "A feature is missing.")])
def test_each_serving_version_shows_its_policy_reason_once(broken_status, condition, state):
    version = broken_status.versions[""]
    versions = {
        "replaced": replace(version, predictions=900, reason="Replaced reason.", serving=False),
        "canary": replace(version, predictions=100, reason="Canary reason."),
        "primary": replace(version, predictions=500, reason="Primary reason."),
    }
    text = format_status(replace(broken_status, condition=condition, state=state, versions=versions))
    assert [text.count(version.reason) for version in versions.values()] == [0, 1, 1]


def test_every_alert_kind_has_a_runbook_entry():
    assert set(RUNBOOK_ENTRIES) == set(HYSTERESIS_BY_KIND)


def test_metrics_identify_missing_features(broken_status):
    samples = scrape_samples(broken_status)
    missing_shares = get_values_by_label(samples, "feature_missing_ratio", "feature")
    assert missing_shares == {"size": 1, "idle": 1, "load": 0, "zone": 0}
    assert set(get_values_by_label(samples, "alert_cause_ratio", "feature")) == {"size", "idle"}
    assert get_values_by_label(samples, "condition", "model") == {"m": 2}
    assert set(get_values_by_label(samples, "threshold_limit", "limit")) == set(get_args(ThresholdConstraint))


def test_decision_series_are_bounded_and_replaced_version_is_not_exported():
    reference = make_reference(make_classification_log, row_count=500, classes=15)
    harness = MonitorHarness.from_reference(reference.assign(model_version="1"))
    harness.run_traffic(make_classification_log(200, classes=15).assign(model_version="1"))
    second_version_log = make_classification_log(2_200, first_index=200, classes=15).assign(model_version="2")
    recent_rows = harness.run_traffic(second_version_log)[-1_000:]
    samples = scrape_samples(harness.monitor.get_status())
    assert list(get_values_by_label(samples, "rejection_ratio", "version")) == ["2"]
    shares = get_values_by_label(samples, "decision_ratio", "decision")
    expected_shares = recent_rows.prediction.value_counts(normalize=True)
    assert (len(shares), sum(shares.values())) == (11, pytest.approx(1))
    assert all(share == pytest.approx(expected_shares[name]) for name, share in shares.items() if name != "(other)")
    trusted_share = get_values_by_label(samples, "verdict_ratio", "reason")["trusted"]
    assert trusted_share == pytest.approx((recent_rows.reason == "trusted").mean())


def test_stalled_worker_becomes_unready_and_then_unhealthy(monkeypatch):
    now, health_state = 100.0, health.HealthState()
    monkeypatch.setattr(health, "monotonic", lambda: now)

    def get_snapshot():
        return WorkerSnapshot(
            unready_reason=health_state.get_unready_reason(), unhealthy_reason=health_state.get_unhealthy_reason()
        )

    with serve_endpoints("127.0.0.1", 0, get_snapshot) as url:

        def fetch_probe_codes(after_seconds=0, has_heartbeat=True):
            """Advance the clock, and return the status codes of /readyz and /healthz."""
            nonlocal now
            now += after_seconds
            if has_heartbeat:
                health_state.record_heartbeat(None)
            return [fetch_url(url.replace("metrics", path))[0] for path in ("readyz", "healthz")]

        assert fetch_probe_codes(has_heartbeat=False) == [503, 200]
        assert fetch_probe_codes() == [200, 200]
        with health_state.track_activity("monitor"):
            assert fetch_probe_codes(after_seconds=5) == [200, 200]
            assert fetch_probe_codes(after_seconds=30) == [503, 200]
            assert fetch_probe_codes(after_seconds=600) == [503, 503]
        assert fetch_probe_codes() == [200, 200]
        assert fetch_probe_codes(after_seconds=700, has_heartbeat=False) == [503, 503]
        assert fetch_url(url.replace("metrics", "health"))[0] == 404

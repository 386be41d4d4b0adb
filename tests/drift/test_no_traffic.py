from support.scenarios import run_change
from support.traffic import MonitorHarness, make_reference, make_regression_log


def send_ticks(harness, tick_count, elapsed_seconds):
    for _ in range(tick_count):
        harness.record_output(harness.monitor.process_tick(elapsed_seconds))


def test_no_traffic_fires_after_five_minutes_and_resolves_with_traffic():
    harness = run_change(lambda frame: frame)
    send_ticks(harness, 29, 10)
    assert not harness.get_alerts()
    send_ticks(harness, 1, 20)
    assert [alert.kind for alert in harness.get_paging_alerts()] == ["no_traffic"]
    harness.run_traffic(make_regression_log(200, first_index=10_000))
    assert harness.get_alerts("no_traffic", "resolved")


def test_idle_nights_do_not_page_but_a_longer_pause_does():
    harness = MonitorHarness.from_reference(make_reference())
    for day in range(5):
        harness.run_traffic(make_regression_log(600, first_index=day * 1_800, rate=1_800 / 86_400))
        send_ticks(harness, 16, 3_600)
    assert not harness.get_paging_alerts()
    send_ticks(harness, 20, 3_600)
    assert [alert.kind for alert in harness.get_paging_alerts()] == ["no_traffic"]

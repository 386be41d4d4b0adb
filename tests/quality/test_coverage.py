from support.scenarios import run_change


def test_frozen_intervals_that_miss_fire_coverage():
    harness = run_change(
        lambda frame: frame.assign(label=frame.label + 2 * (frame.label - frame.prediction)), adapt=False
    )
    summary = harness.get_alerts("coverage")[0].summary
    assert summary.startswith("Intervals contain")
    assert "the target is 90%" in summary

import numpy as np

from trimtab.quality.cusum import CusumDetector


def test_clock_reset_into_a_resolved_period_delays_a_new_alarm_by_a_bounded_number_of_windows():
    detector = CusumDetector()

    def add_window(start_seconds, bad_share):
        detector.update_statistic(
            np.arange(100) < 100 * bad_share,
            baseline_share=0.1,
            alarm_share=0.2,
            timestamps=start_seconds + np.arange(100) / 100,
            weights=np.ones(100),
            min_duration_seconds=0,
        )
        return detector.is_sustained

    # Five degraded windows, and then a clock that is a year ahead during the 15 windows that resolve the alarm.
    alarms = [add_window(index, 0.9) for index in range(5)] + [add_window(3e7 + index, 0.1) for index in range(15)]
    assert alarms == [False, False, *[True] * 17, False]
    assert [add_window(100 + index, 0.9) for index in range(90)].index(True) == 4 * 20 + 2

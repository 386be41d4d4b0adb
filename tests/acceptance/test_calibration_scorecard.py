import pytest
from support.scorecards import run_scorecard


@pytest.mark.shared
def test_calibration_scorecard_passes(shared):
    result = run_scorecard(shared, "score.py")
    assert result.returncode == 0, result.stdout

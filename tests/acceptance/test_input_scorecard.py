import pytest
from support.scorecards import run_scorecard


@pytest.mark.shared
def test_input_scorecard_passes(shared):
    result = run_scorecard(shared, "score_inputs.py")
    assert result.returncode == 0, result.stdout

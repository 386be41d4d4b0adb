import pytest
from support.brokers import has_java
from support.faults import FAULT_NAMES, run_fault_injection


@pytest.mark.skipif(not has_java(), reason="needs Java 25 and Maven, for a broker that can be restarted")
def test_no_fault_causes_lost_events_duplicate_events_or_conflicting_policies(tmp_path):
    result = run_fault_injection(tmp_path, round_count=1, seed=0)
    assert result.fault_counts == dict.fromkeys(FAULT_NAMES, 1)
    assert (result.violations, result.unexpected_exits) == ([], [])

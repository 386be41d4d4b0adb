from trimtab.protocol.policy import THRESHOLD_LEVEL_COUNT, Rule
from trimtab.scoring.rate_controller import RateController


def test_request_of_a_delayed_thread_counts_only_its_own_rejection():
    rule = Rule(1.0, threshold_levels=[(1.0, 0.0)] * THRESHOLD_LEVEL_COUNT, target_rejection=0.1)
    controller = RateController()
    initial_error = controller.integral_error
    # One request in ten is rejected, and the first of them reaches the controller 900 requests late.
    for sequence_number in [*range(20, 911, 10), 10, *range(920, 1_001, 10)]:
        controller.update_level(rule, sequence_number, rejection_count=1)
    assert controller.integral_error == initial_error

import pytest

from trimtab.agents.batching import TopicScheduler


@pytest.mark.parametrize(("pending_load", "expected_batch_count"), [(1_000, 3), (50_000, 60)])
def test_topic_of_many_models_is_rate_limited_and_delays_no_other_topic(pending_load, expected_batch_count):
    """With half of 80 batches a second, the group of 802 subscriptions waits just over 20 s."""
    scheduler = TopicScheduler([("shared", "labels")] * 400 + [("labels", "linked")] + [("separate",)])
    loads = {"shared": pending_load, "linked": 1, "separate": 1}
    selections = [scheduler.select_due_topics(loads, now) for now in range(60)]
    assert all(topics in (["separate"], ["shared", "linked", "separate"]) for topics in selections)
    assert sum("shared" in topics for topics in selections) == expected_batch_count

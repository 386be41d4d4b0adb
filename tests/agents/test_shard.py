"""Many models on one partition, on a simulated clock."""

from itertools import count

from hypothesis import given, settings
from hypothesis import strategies as st
from support import traffic
from support.shards import ShardHarness

from trimtab.protocol.blocks import Block, Command
from trimtab.protocol.events import build_text_column

FRAME = traffic.make_regression_log(3_000, rate=1)
PREDICTIONS, LABELS = traffic.build_predictions(FRAME), traffic.build_labels(FRAME)
MANY_MODELS = 500  # With this many active models, each gets a batch every 25 s.
ACTIONS = st.tuples(st.sampled_from(["send", "send", "step", "save", "crash"]), st.sampled_from("abc"))


@settings(max_examples=40)
@given(st.lists(ACTIONS, min_size=25))
def test_each_block_counts_once_when_models_are_saved_at_different_times(actions):
    harness, sent_counts = ShardHarness(a={}), dict.fromkeys("abc", 0)
    for action, model in [*actions, *[("send", model) for model in sent_counts]]:
        if action == "send":  # A drop count has no id, so only the block's offset can detect its duplicate.
            row_index = sent_counts[model]
            harness.send_block(Block(1, model, PREDICTIONS[row_index : row_index + 1], dropped=1))
            sent_counts[model] += 1
        elif action == "step":
            harness.run_step(10, MANY_MODELS)
        elif action == "save":
            harness.write_checkpoint({model} & set(harness.shard.runtimes))
        else:
            harness.restart_shard()
    harness.run_step(60, active_model_count=1)
    for model, sent_count in sent_counts.items():
        totals = harness.get_totals(model)
        assert (totals.predictions, totals.guard_drops, totals.duplicate_predictions) == (sent_count, sent_count, 0)


def test_rate_limit_delays_slow_models_but_not_busy_models_or_commands():
    harness, joined_counts = ShardHarness(slow={"max_silence": "5s"}), []
    for second in range(80):
        harness.send_block(Block(1, "slow", PREDICTIONS[second : second + 1], LABELS[second : second + 1]))
        if second in (3, 4):
            harness.send_block(Block(1, "busy", PREDICTIONS[(second - 3) * 1_000 : (second - 2) * 1_000]))
        harness.run_step(1, MANY_MODELS)
        joined_counts.append(harness.get_totals("slow").labels_joined)
        assert second != 4 or harness.get_totals("busy").predictions == 2_000
    assert sorted(set(joined_counts)) == [1, 26, 51, 76]
    assert harness.get_alert_kinds("slow") == []
    harness.send_block(Block(1, "slow", command=Command("unpin", "command-1")))
    harness.run_step(1, MANY_MODELS)
    assert harness.get_totals("slow").labels_joined == 80
    assert "command-1" in harness.shard.runtimes["slow"].monitor.state.command_results

    for _ in range(60):  # The time without batches raised no alert, but time without traffic does.
        harness.run_step(1, MANY_MODELS)
    assert "no_traffic" in harness.get_alert_kinds("slow")


def test_backlog_is_processed_in_larger_batches_at_most_half_a_second_apart():
    harness, prediction_counts = ShardHarness(), []
    for start in range(0, 3_000, 250):
        harness.send_block(Block(1, "m", PREDICTIONS[start : start + 250]))
        harness.run_step(0.125, active_model_count=1, is_caught_up=start == 2_750)
        prediction_counts.append(harness.get_totals("m").predictions)
    assert sorted(set(prediction_counts)) == [250, 1_250, 2_250, 3_000]


def test_pending_blocks_are_bounded_in_bytes():
    harness = ShardHarness()
    for row_index in range(20):
        block = Block(1, "m", PREDICTIONS[row_index : row_index + 1])
        block.predictions.context = build_text_column([f'"{"x" * 500_000}"'], str)
        harness.send_block(block)
        harness.run_step(0.1, MANY_MODELS)
        assert harness.get_totals("m").predictions >= row_index


def test_no_traffic_fires_under_the_rate_limit_while_labels_still_arrive():
    harness = ShardHarness(m={"max_silence": "30s"})
    harness.send_block(Block(1, "m", PREDICTIONS[:200]))
    for second in count():
        harness.send_block(Block(1, "m", labels=LABELS[second : second + 1]))
        harness.run_step(1, MANY_MODELS)
        if harness.shard.unsent_alerts or second > 100:
            break
    assert harness.get_alert_kinds("m")[0] == "no_traffic"
    assert 30 <= second <= 30 + 25

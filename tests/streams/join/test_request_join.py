import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from support import traffic

from trimtab.agents.checkpoint import ModelCheckpoint, decode_checkpoint, encode_checkpoint
from trimtab.monitor import Monitor
from trimtab.protocol.blocks import Block
from trimtab.settings import Settings
from trimtab.streams.applied_offsets import AppliedOffsets

FRAME = traffic.make_regression_log(400)


def build_block(requests=(), responses=()):
    request_rows = traffic.build_predictions(FRAME.iloc[list(requests)].assign(prediction=np.nan))
    response_rows = traffic.build_predictions(FRAME.iloc[list(responses)][["id", "timestamp", "prediction"]])
    return Block(
        1,
        "m",
        requests=request_rows if len(request_rows) else None,
        responses=response_rows if len(response_rows) else None,
    )


def restart_monitor(monitor):
    names = encode_checkpoint(ModelCheckpoint(monitor.state, AppliedOffsets()), chunks := {})
    return Monitor("m", Settings(), decode_checkpoint(names, chunks.__getitem__).state)


@given(st.permutations(range(24)), st.integers(1, 9))
def test_requests_and_responses_join_in_any_order_and_across_restarts(order, batch_size):
    monitor = Monitor("m", Settings())
    for start in range(0, 24, batch_size):
        batch = order[start : start + batch_size]
        monitor.process_block(
            build_block([number for number in batch if number < 12], [number - 12 for number in batch if number >= 12])
        )
        monitor = restart_monitor(monitor)
    rows = monitor.state.label_join.pending_predictions.drain_rows()
    expected = FRAME.set_index("id").loc[np.strings.decode(rows.ids)]
    assert (len(rows), len(monitor.state.request_join.requests), len(monitor.state.request_join.responses)) == (
        12,
        0,
        0,
    )
    np.testing.assert_allclose(rows.prediction, expected.prediction)
    np.testing.assert_allclose(monitor.state.schema.decode_features(rows)["load"].numbers, expected.load, rtol=1e-6)


def test_unmatched_response_counts_after_the_timeout_and_unmatched_request_is_dropped():
    monitor = Monitor("m", Settings())
    monitor.process_block(build_block(range(5), [4, 5, 6, 6]))
    monitor.process_tick(59)
    assert monitor.get_status().predictions == 1
    monitor.process_tick(2)
    status = monitor.get_status()
    assert (status.predictions, status.duplicate_predictions) == (3, 1)
    assert (status.requests_unmatched, status.responses_unmatched) == (4, 2)


def test_pending_messages_are_bounded_and_no_response_is_lost():
    monitor = Monitor("m", Settings(max_pending=100))
    for start in range(0, 200, 20):
        monitor.process_block(build_block(range(start, start + 20), range(200 + start, 220 + start)))
        assert max(len(monitor.state.request_join.requests), len(monitor.state.request_join.responses)) <= 100
    monitor.process_tick(61)
    assert monitor.get_status().predictions == 200


def test_shadow_versions_and_recurring_ids_each_get_their_request():
    frame = FRAME[:40].assign(id=FRAME.id[:40].index % 5)
    frame = frame.loc[frame.index.repeat(2)].assign(model_version=["live", "shadow"] * 40)
    requests = traffic.build_predictions(frame.drop(columns="model_version").assign(prediction=np.nan))
    responses = traffic.build_predictions(frame[["id", "timestamp", "prediction", "model_version"]])
    monitor = Monitor("m", Settings())
    monitor.process_block(Block(1, "m", requests=requests[:30], responses=responses[:50]))
    monitor.process_block(Block(1, "m", requests=requests[30:], responses=responses[50:]))
    rows = monitor.state.label_join.pending_predictions.drain_rows()
    rows = rows[rows.time.argsort()]
    np.testing.assert_allclose(monitor.state.schema.decode_features(rows)["load"].numbers, frame.load, rtol=1e-6)


def test_response_that_is_redelivered_after_its_join_counts_once():
    monitor, block = Monitor("m", Settings()), build_block(range(5), range(5))
    block.requests.version = traffic.build_text_column(["v1"] * 5)
    monitor.process_block(block)
    monitor.process_block(build_block(responses=range(5)))
    monitor.process_tick(61)
    assert (monitor.get_status().predictions, monitor.get_status().duplicate_predictions) == (5, 5)

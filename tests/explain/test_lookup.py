from support import traffic

from trimtab.explain.lookup import build_trace
from trimtab.protocol.blocks import Block


def test_trace_joins_a_separately_logged_request_and_response():
    frame = traffic.make_regression_log(20)
    requests = Block(1, "m", requests=traffic.build_predictions(frame.assign(prediction=None)[:10]))
    responses = Block(1, "m", responses=traffic.build_predictions(frame[["id", "timestamp", "prediction"]]))
    row = build_trace([responses, requests], b"q1").prediction
    assert (*row.prediction.numbers, *row.features["load"].numbers) == (frame.prediction[1], frame.load[1])
    response_only = build_trace([requests, responses], b"q11")
    assert (response_only.prediction, *response_only.unmatched_response.ids) == (None, b"q11")


def test_trace_of_a_recurring_id_has_its_latest_request_with_that_requests_label():
    frame = traffic.make_regression_log(3, rate=0.01).assign(id="customer", model_version="live")
    shadow = frame.assign(model_version="shadow", timestamp=frame.timestamp + 1, prediction=0.0)
    blocks = [Block(1, "m", traffic.build_predictions(rows)) for rows in (frame, shadow, frame[:1])]
    trace = build_trace([*blocks, Block(1, "m", labels=traffic.build_labels(frame, 5))], b"customer")
    assert (*trace.prediction.prediction.numbers, *trace.label.label.numbers) == (frame.prediction[2], frame.label[2])
    assert build_trace([*blocks, Block(1, "m", labels=traffic.build_labels(frame[:2], 5))], b"customer").label is None

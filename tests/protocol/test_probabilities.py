"""A guard and a worker convert percentages, and refuse any other scale."""

import numpy as np
import pytest
from support import traffic
from support.decoding import build_records, decode_records

from trimtab.guard.local import LocalGuard
from trimtab.protocol.policy import FeatureNaming
from trimtab.protocol.verdict import Reason

CLASSES = ["c0", "c1", "c2"]
INVALID_PROBABILITIES = [73.0, [700, 200, 100], {"c0": -0.1, "c1": -2.5}, [101, 0, -1], {"c0": "99"}]


@pytest.fixture(scope="module")
def guard():
    reference = traffic.make_reference(traffic.make_classification_log, 600)
    bundle = traffic.MonitorHarness.from_reference(reference, estimator="reported").monitor.get_policy()
    guard = LocalGuard("m", FeatureNaming(1), classes=CLASSES)
    guard.set_policy(bundle.disable_rate_control())
    return guard


def test_guard_gives_percentages_the_verdicts_of_probabilities(guard):
    frame = traffic.make_classification_log(100, seed=1)
    arguments = frame.id, frame[["load", "size", "idle", "zone"]].to_dict("records"), frame.prediction
    probabilities = frame[[f"p_{name}" for name in CLASSES]].to_numpy()
    expected, *others = [
        guard.check_many(*arguments, probabilities=probabilities),
        guard.check_many(*arguments, probabilities=100 * probabilities),
        [guard.check(*row, probabilities=values) for *row, values in zip(*arguments, 100 * probabilities, strict=True)],
    ]
    assert len({verdict.classes for verdict in expected}) > 3
    for verdicts in others:
        assert [set(verdict.classes) for verdict in verdicts] == [set(verdict.classes) for verdict in expected]
        assert [verdict.uncertainty for verdict in verdicts] == pytest.approx([v.uncertainty for v in expected])


def test_guard_refuses_any_other_scale_and_logs_the_cause(guard, caplog):
    reasons = {guard.check(1, {}, "c0", probabilities=values).reason for values in INVALID_PROBABILITIES}
    assert reasons == {Reason.UNSCORABLE}
    assert len(caplog.messages) == 3
    assert "`probabilities`" in caplog.messages[0]


def test_worker_converts_percentages_and_skips_records_of_any_other_scale():
    rows = [{"c0": 75, "c1": 25}, [75, 25, 0], {"c0": 1.0000001, "c1": None}, *INVALID_PROBABILITIES]
    events = [{"id": index, "prediction": "c0", "p": row} for index, row in enumerate(rows)]
    model_table = {"predictions": {"topic": "t", "probabilities": "p"}, "classes": CLASSES}
    result = decode_records(build_records(*events), model_table)
    np.testing.assert_allclose(result.predictions.probabilities["c0"].numbers, [0.75, 0.75, 1], atol=1e-6)
    assert len(result.dead_letter_causes) == len(INVALID_PROBABILITIES)
    assert all("probabilities at p: Probabilities must be from 0 to 1" in cause for cause in result.dead_letter_causes)


def test_worker_refuses_several_outputs_also_as_text():
    values = [[3, 4], "[3, 4]", {"a": 3, "b": 4}, [2.5], "[2.5]", "[UNK]"]
    result = decode_records(build_records(*[{"id": index, "prediction": value} for index, value in enumerate(values)]))
    assert [row["prediction"] for row in result.get_prediction_rows()] == [2.5, 2.5, "[UNK]"]
    assert ["Several outputs need one model each" in cause for cause in result.dead_letter_causes] == [True] * 3

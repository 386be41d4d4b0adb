import pytest
from msgspec.structs import replace
from support import traffic

from trimtab.estimators.tasks import TASKS
from trimtab.explain.explanation import Explanation, rescore_request
from trimtab.explain.text import format_explanation
from trimtab.protocol.verdict import IS_REJECTED, REASON_CODES, Reason


def score_outlier(make_log):
    """Score a request whose `size` is 30 standard deviations above the mean."""
    bundle = traffic.MonitorHarness.from_reference(traffic.make_reference(make_log, row_count=1_000)).policies[0]
    return rescore_request(bundle, traffic.build_predictions(make_log(1).assign(size=400.0)))


def format_verdict(reason, scoring):
    explanation = Explanation(
        model="m",
        id="q0",
        time="2026-05-28T20:27:15.000000Z",
        judged_by="guard",
        accepted=not IS_REJECTED[REASON_CODES[reason]],
        reason=reason,
        policy_version=1,
        scoring=scoring,
    )
    return format_explanation(explanation)


@pytest.fixture(scope="module")
def scoring():
    return score_outlier(traffic.make_regression_log)


def test_regression_text_names_the_outlier_and_the_interval(scoring):
    text = format_verdict(Reason.UNCOVERED, scoring)
    assert TASKS["regression"].error_description in text
    assert "input     Not covered." in text
    assert "features  size = 400, " in text
    assert "deviations above typical" in text
    assert "with an interval from" in text


def test_classification_text_names_the_measure_and_the_class_set():
    text = format_verdict(Reason.UNCOVERED, score_outlier(traffic.make_classification_log))
    assert TASKS["classification"].error_description in text
    assert "with the class set {" in text


def test_text_names_the_limit_of_the_predicted_class(scoring):
    scoring = replace(scoring, uncertainty=1.0, threshold=2.0, is_class_limited=True, policy_reason="R.")
    accepted, rejected = (
        " ".join(format_verdict(reason, scoring).split()) for reason in (Reason.TRUSTED, Reason.UNCERTAIN)
    )
    assert "threshold 2, raised for the predicted class by max_class_rejection. R. policy" in accepted
    assert "so the guard used the common threshold." in rejected


@pytest.mark.parametrize("reason", Reason)
def test_every_reason_has_a_description(scoring, reason):
    assert f"({reason}) by the guard. " in format_verdict(reason, scoring)


@pytest.mark.parametrize(
    ("reason", "uncertainty", "expected_remark"),
    [
        (Reason.TRUSTED, 1.0, ""),
        (Reason.UNCERTAIN, 3.0, ""),
        (Reason.TRUSTED, 2.0, " The uncertainty equals the threshold"),
        (Reason.TRUSTED, 3.0, " The recent rejection rate was above its target, so the guard had raised"),
        (Reason.UNCERTAIN, 1.0, " The recent rejection rate was below its target, so the guard had lowered"),
    ],
)
def test_remark_appears_only_if_the_threshold_does_not_explain_the_verdict(
    scoring, reason, uncertainty, expected_remark
):
    scoring = replace(scoring, uncertainty=uncertainty, threshold=2.0, steered_between=(0.5, 4.0), policy_reason="R.")
    assert "threshold 2. R." + (expected_remark or "\n") in format_verdict(reason, scoring)

"""With `adapt = false`, intervals and class sets equal those of MAPIE's split conformal prediction."""

import numpy as np
import pandas as pd
import pytest
from mapie.classification import SplitConformalClassifier
from mapie.regression import SplitConformalRegressor
from mapie.risk_control import BinaryClassificationController
from scipy.stats import beta
from sklearn.linear_model import LinearRegression, LogisticRegression
from support.traffic import MonitorHarness, make_regression_log

from trimtab.calibration.certify import certify_curve
from trimtab.status import CurvePoint

EACH_REFERENCE_SIZE = pytest.mark.parametrize(
    ("reference_row_count", "coverage"), [(50, 0.9), (199, 0.9), (1_000, 0.8), (6_000, 0.95)]
)


def make_logs(reference_row_count):
    """Return independent training, reference and live logs."""
    return [make_regression_log(row_count, seed) for seed, row_count in enumerate((500, reference_row_count, 1_000))]


def get_inputs(frame):
    return frame[["load", "size", "idle"]].to_numpy()


@EACH_REFERENCE_SIZE
def test_intervals_equal_split_conformal_intervals(reference_row_count, coverage):
    training, reference, live = make_logs(reference_row_count)
    model = LinearRegression().fit(get_inputs(training), training.label)
    for frame in (reference, live):
        frame["prediction"] = model.predict(get_inputs(frame))
    served = MonitorHarness.from_reference(reference, adapt=False, coverage=coverage).run_traffic(live)
    mapie = SplitConformalRegressor(model, confidence_level=coverage)
    _, expected = mapie.conformalize(get_inputs(reference), reference.label).predict_interval(get_inputs(live))
    np.testing.assert_allclose(served[["lower", "upper"]], expected[:, :, 0], rtol=1e-12)


@EACH_REFERENCE_SIZE
def test_class_sets_equal_split_conformal_sets(reference_row_count, coverage):
    training, reference, live = make_logs(reference_row_count)
    for frame in (training, reference, live):
        frame["label"] = pd.cut(frame.label, [0, 96, 100, 104, 999], labels=list("abcd")).astype(str)
    model = LogisticRegression(max_iter=2_000).fit(get_inputs(training), training.label)
    for frame in (reference, live):
        frame["prediction"] = model.predict(get_inputs(frame))
        frame[[f"p_{name}" for name in model.classes_]] = model.predict_proba(get_inputs(frame))
    served = MonitorHarness.from_reference(reference, adapt=False, coverage=coverage).run_traffic(live)
    mapie = SplitConformalClassifier(model, confidence_level=coverage)
    _, expected = mapie.conformalize(get_inputs(reference), reference.label).predict_set(get_inputs(live))
    assert served.classes.tolist() == [set(model.classes_[is_member]) for is_member in expected[:, :, 0]]


# MAPIE warns if no threshold is valid, or if all are. The lowest and the highest `max_risk` test those cases.
@pytest.mark.filterwarnings("ignore:No predict parameters were found:UserWarning")
@pytest.mark.filterwarnings("ignore:All provided predict_params control the risk:UserWarning")
@pytest.mark.parametrize("max_risk", [0.001, 0.06, 0.1, 0.3])
def test_threshold_certified_from_counts_equals_that_from_rows(max_risk):
    rng = np.random.default_rng(0)
    scores = rng.random(3_000)
    is_bad, thresholds = rng.random(3_000) < 0.4 * scores**2, np.array([0.99, 0.9, 0.8, 0.7, 0.5, 0.3])

    def build_point(threshold):
        outcomes = is_bad[scores <= threshold]
        return CurvePoint(
            threshold=threshold,
            rejection=1 - threshold,
            accepted=len(outcomes),
            bad=int(outcomes.sum()),
            risk=outcomes.mean(),
        )

    curve = certify_curve([build_point(threshold) for threshold in thresholds], max_risk, 0.95)

    controller = BinaryClassificationController(
        lambda rows: np.hstack([rows, 1 - rows]), "precision", 1 - max_risk, 0.95, list_predict_params=1 - thresholds
    )
    controller.calibrate(scores[:, None], (~is_bad).astype(int))
    expected = 1 - controller.valid_predict_params.min() if len(controller.valid_predict_params) else None
    assert (curve.certified and curve.certified.threshold) == pytest.approx(expected)
    for point in curve.points:
        assert point.risk_high == pytest.approx(beta.ppf(0.975, point.bad + 1, point.accepted - point.bad))

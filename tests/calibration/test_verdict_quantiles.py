"""The setting `quantiles`, on errors whose true quantiles are known."""

from functools import cache

import msgspec
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import traffic

from trimtab import Guard, Loop
from trimtab.cli.main import main
from trimtab.config import convert_config
from trimtab.errors import ConfigError
from trimtab.explain.explanation import Explanation, rescore_request
from trimtab.explain.text import format_explanation
from trimtab.protocol.verdict import Reason
from trimtab.settings import Settings

LEVELS = [0.01, 0.05, 0.25, 0.5, 0.95, 0.99]
COLUMNS = [f"quantile_{level}" for level in LEVELS]
SHIFT_INDEX = 5_000


def make_skewed_log(row_count, seed=0, first_index=0):
    """The residual is exponential, and its mean is `1 + 5 * load`."""
    frame = traffic.make_regression_log(row_count, seed, first_index)
    residuals = np.random.default_rng([seed, first_index, 3]).exponential(1 + 5 * frame.load)
    return frame.assign(label=frame.prediction + residuals)


@cache
def serve_shifted_log():
    """From SHIFT_INDEX on, the residuals have three times the scale and the opposite skew."""
    frame = make_skewed_log(11_000)
    frame.loc[SHIFT_INDEX:, "label"] = frame.prediction - 3 * (frame.label - frame.prediction)
    harness = traffic.MonitorHarness.from_reference(traffic.make_reference(make_skewed_log), quantiles=LEVELS)
    return harness.run_traffic(frame)


@pytest.mark.parametrize("rows", [slice(SHIFT_INDEX), slice(SHIFT_INDEX + 1_500, None)], ids=["steady", "shifted"])
@pytest.mark.parametrize("level", LEVELS)
def test_quantile_holds_its_level(level, rows):
    served = serve_shifted_log()[rows]
    standard_error = np.sqrt(level * (1 - level) / len(served))
    assert (served.label <= served[f"quantile_{level}"]).mean() == pytest.approx(level, abs=4 * standard_error)


def test_quantiles_follow_the_true_conditional_quantiles():
    served = serve_shifted_log()[:SHIFT_INDEX]
    for level in (0.5, 0.95, 0.99):
        expected = stats.expon.ppf(level, scale=1 + 5 * served.load)
        assert ((served[f"quantile_{level}"] - served.prediction) / expected - 1).abs().median() < 0.25


def test_quantiles_never_cross_and_agree_with_the_interval():
    served = serve_shifted_log()
    assert (np.diff(served[COLUMNS], axis=1) >= 0).all()
    np.testing.assert_allclose(served[["quantile_0.05", "quantile_0.95"]], served[["lower", "upper"]], rtol=1e-9)


def test_quantiles_change_nothing_else_in_the_policy():
    reference = make_skewed_log(600)
    with_levels, without_levels = (
        traffic.MonitorHarness.from_reference(reference, quantiles=levels).policies[-1].policy
        for levels in ([0.9, 0.5, 0.9, 0.999], [])
    )
    # The level 0.999 needs 999 labels.
    assert [level for level, _ in with_levels.rule.quantile_margins] == [0.5, 0.9]
    assert msgspec.structs.replace(with_levels.rule, quantile_margins=[]) == without_levels.rule


def test_split_conformal_quantiles_are_order_statistics_of_the_reference(tmp_path):
    reference = make_skewed_log(999)
    reference.to_csv(tmp_path / "reference.csv", index=False)
    with Loop("m", reference=tmp_path / "reference.csv", clock=lambda: 0.0, adapt=False, quantiles=[0.1, 0.99]) as loop:
        quantiles = loop.guard().check(1, [0.5, 100, 0, "north"], 100.0).quantiles
    residuals = np.sort(reference.label - reference.prediction)
    assert dict(quantiles) == pytest.approx({0.1: 100 + residuals[99], 0.99: 100 + residuals[989]})


def test_a_small_segment_lacks_only_its_extreme_level(tmp_path):
    make_skewed_log(1_500).to_csv(tmp_path / "reference.csv", index=False)
    settings = {"segments": "zone", "quantiles": [0.5, 0.995]}
    with Loop("m", reference=tmp_path / "reference.csv", clock=lambda: 0.0, **settings) as loop:
        guard, rows = loop.guard(), [[0.5, 100, 0, zone] for zone in ("north", "east", "north")]
        predictions = [100.0, 100.0, None]
        single = [guard.check(1, row, prediction) for row, prediction in zip(rows, predictions, strict=True)]
        batch = guard.check_many(range(300), rows * 100, predictions * 100)
    assert [list(verdict.quantiles) for verdict in single] == [[0.5, 0.995], [0.5], []]
    for batch_verdict, verdict in zip(batch, single * 100, strict=True):
        assert dict(batch_verdict.quantiles) == pytest.approx(dict(verdict.quantiles))


def test_a_verdict_without_a_policy_has_no_quantiles():
    assert Guard("m", None).check(1, {}, 1.0).quantiles.get(0.5) is None


def test_replay_writes_a_column_for_each_level(tmp_path):
    make_skewed_log(900).to_csv(tmp_path / "log.csv", index=False)
    main(["replay", f"--predictions={tmp_path / 'log.csv'}", f"--out={tmp_path}/out", "--set", "quantiles=[0.95, 0.5]"])
    decisions = pd.read_csv(tmp_path / "out" / "decisions.csv")
    assert list(decisions)[3:8] == ["lower", "upper", "quantile_0.5", "quantile_0.95", "reason"]
    assert decisions["quantile_0.5"].isna().iloc[[0, -1]].tolist() == [True, False]
    np.testing.assert_allclose(decisions["quantile_0.95"], decisions.upper)


def test_explain_shows_the_quantiles():
    bundle = traffic.MonitorHarness.from_reference(make_skewed_log(400), quantiles=[0.5, 0.95]).policies[-1]
    scoring = rescore_request(bundle, traffic.build_predictions(make_skewed_log(1)))
    explanation = Explanation(model="m", id="q0", time="2026-05-28T20:27:15Z", reason=Reason.TRUSTED, scoring=scoring)
    assert f"quantiles 0.5: {scoring.quantiles[0.5]:.6g}, 0.95: {scoring.upper:.6g}" in format_explanation(explanation)
    assert list(msgspec.json.decode(msgspec.json.encode(explanation))["scoring"]["quantiles"]) == ["0.5", "0.95"]


@pytest.mark.parametrize(
    "settings",
    [
        {"quantiles": [95]},
        {"quantiles": [0]},
        {"quantiles": [float("nan")]},
        {"quantiles": 0.5},
        {"quantiles": [0.5] * 33},
        {"quantiles": [0.5], "task": "classification"},
    ],
    ids=str,
)
def test_invalid_quantiles_are_refused(settings):
    with pytest.raises(ConfigError, match="quantiles"):
        convert_config(settings, Settings)

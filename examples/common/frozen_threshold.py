"""The baseline for the loop: a guard with one fixed threshold and a calibration that is never updated."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from examples.common.deployment import open_loop
from trimtab import Guard, Reason, Verdict


class FrozenThresholdGuard(Guard):
    """Rejects every prediction whose uncertainty exceeds `threshold`, with no limit on the rejection rate.

    The uncertainty is computed by `scorer`. If that is None, the uncertainty that the model reports is used.
    """

    def __init__(self, threshold: float, scorer: Guard | None = None) -> None:
        super().__init__("frozen", None)
        self.threshold, self.scorer = threshold, scorer

    def check(self, request_id: Any, features: Any, prediction: Any, **options: Any) -> Verdict:
        uncertainty = options.get("uncertainty")
        if self.scorer:
            uncertainty = self.scorer.check(request_id, features, prediction, **options).uncertainty
        is_accepted = (uncertainty or 0.0) <= self.threshold
        return Verdict(is_accepted, Reason.TRUSTED if is_accepted else Reason.UNCERTAIN, uncertainty)


def create_frozen_scorer(reference: pd.DataFrame, **settings: Any) -> Guard:
    """Return a guard that keeps the loop's initial policy, so that it differs from the loop only by not learning."""
    with (
        open_loop("frozen", reference, clock=lambda: 0.0, **settings) as loop,
        TemporaryDirectory() as temporary_directory,
    ):
        loop.save_policy(path := Path(temporary_directory, "policy.json"))
        return Guard.from_file(path)


def compute_reference_threshold(scorer: Guard, features: pd.DataFrame, predictions: pd.Series) -> float:
    """Return the threshold that an operator would set: the 90th percentile of the uncertainty on reference data."""
    verdicts = scorer.check_many(features.index, features, predictions)
    return float(pd.Series([verdict.uncertainty for verdict in verdicts]).quantile(0.9))

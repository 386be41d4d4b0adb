"""Seeded traffic of two model versions whose true difference is known, and a gate that polls their comparison."""

from dataclasses import dataclass
from math import ceil, log

import numpy as np
from scipy.signal import lfilter
from scipy.special import ndtr, ndtri

from trimtab.quality.comparison.rows import VersionRows, create_array_context
from trimtab.quality.comparison.verdict import Criterion, compare_versions

REGRESSION, BINARY = create_array_context("regression"), create_array_context("classification", 2)
MARGIN_ERROR_RATIO = 1.05  # Version B is exactly at the default margin, so any verdict but "unknown" is wrong.


def list_poll_counts(max_request_count, growth):
    """Return request counts from 200 on, each at most `growth` times the one before it."""
    return np.geomspace(200, max_request_count, ceil(log(max_request_count / 200, growth)) + 1).round().astype(int)


@dataclass(frozen=True)
class Scenario:
    """Version B's error is `error_ratio` times version A's."""

    metric: str = "mae"
    b_share: float | None = None  # Of split traffic. None means that both versions answer every request.
    errors: str = "normal"
    correlation_length: float = 0.0  # In requests, of a factor that scales version B's errors alone.
    flagged_label_rate: float = 1.0  # Version B flags its largest errors.
    window_length: int | None = None  # Of a sliding window, in requests.

    @property
    def context(self):
        return REGRESSION if self.metric in ("mae", "rmse") else BINARY

    def generate_versions(self, request_count, error_ratio, seed):
        rng, ids = np.random.default_rng(seed), np.arange(request_count)
        generate = self._generate_numbers if self.context is REGRESSION else self._generate_classes
        labels, predictions, probabilities = generate(rng, request_count, error_ratio)
        is_flagged = np.zeros((2, request_count), bool)
        if self.flagged_label_rate < 1:
            errors = np.abs(predictions[1] - labels)
            is_flagged[1] = errors > np.quantile(errors, 0.9)
            labels = np.where(is_flagged[1] & (rng.random(request_count) > self.flagged_label_rate), np.nan, labels)
        versions = [
            VersionRows.from_arrays(
                ids, ids, predictions[index], labels, probabilities=probabilities[index], is_flagged=is_flagged[index]
            )
            for index in range(2)
        ]
        if self.b_share is None:
            return versions
        is_b = rng.random(request_count) < self.b_share
        return versions[0][~is_b], versions[1][is_b]

    def _generate_numbers(self, rng, count, error_ratio):
        normals = rng.normal(size=(2, count))
        normals[1] = 0.9 * normals[0] + np.sqrt(1 - 0.9**2) * normals[1]
        errors = {"normal": normals, "lognormal": np.exp(1.5 * normals)}[self.errors]
        if self.correlation_length:
            decay = np.exp(-1 / self.correlation_length)
            factor = lfilter([np.sqrt(1 - decay**2)], [1, -decay], rng.normal(size=count), zi=[decay * rng.normal()])[0]
            errors[1] *= np.exp(0.3 * factor - 0.3**2 / 2)
        labels = rng.normal(100, 10, count)
        return labels, labels + errors * [[1], [error_ratio]], (None, None)

    def _generate_classes(self, rng, count, error_ratio):
        """20% of the labels are positive. Scores are binormal, with a separation that gives the metric its value."""
        labels, normals = (rng.random(count) < 0.2) * 1.0, rng.normal(size=(2, count))
        normals[1] = 0.9 * normals[0] + np.sqrt(1 - 0.9**2) * normals[1]
        errors = 0.1 * np.array([[1], [error_ratio]])
        if self.metric == "f1":  # With an error rate e in both classes, F1 is 0.4 (1 - e) / (0.4 + 0.6 e).
            errors = 0.4 * (2 * errors) / (1 - 0.6 * (2 * errors))
        half_separations = -ndtri(errors) / (np.sqrt(2) if self.metric == "roc_auc" else 1)
        scores = ndtr(normals + (2 * labels - 1) * half_separations)
        probabilities = [np.column_stack([1 - row, row]) if self.metric == "roc_auc" else None for row in scores]
        return labels, (scores > 0.5) * 1.0, probabilities

    def poll_verdict(self, request_counts, error_ratio, seed):
        """Compare after each of `request_counts`. Return the first verdict, and the request count at that time."""
        versions = self.generate_versions(request_counts[-1], error_ratio, seed)
        for count in request_counts:
            start = max(count - (self.window_length or count), 0)
            a, b = (rows[slice(*rows.time.searchsorted([start, count]))] for rows in versions)
            criterion, window_count = Criterion(metric=self.metric), count / (count - start)
            verdict = compare_versions(self.context, a, b, criterion, window_count=window_count).verdict
            if verdict != "unknown":
                return verdict, int(count)
        return "unknown", int(request_counts[-1])


SCENARIOS = {
    "`mae`, shadow": Scenario(),
    "`mae`, 10% canary": Scenario(b_share=0.1),
    "`mae`, log-normal errors": Scenario(errors="lognormal"),
    "`rmse`, log-normal errors": Scenario("rmse", errors="lognormal"),
    "`mae`, errors correlated over 200 requests": Scenario(correlation_length=200),
    "`mae`, labels for 10% of rejections": Scenario(flagged_label_rate=0.1),
    "`mae`, sliding window of 2,000": Scenario(window_length=2_000),
    "`f1`, shadow": Scenario("f1"),
    "`accuracy`, 50% split": Scenario("accuracy", b_share=0.5),
    "`roc_auc`, shadow": Scenario("roc_auc"),
}

"""Scrape the values that the demo shows from the worker's Prometheus endpoint."""

from urllib.request import ProxyHandler, build_opener

import msgspec
from prometheus_client.parser import text_string_to_metric_families

_FIELD_BY_METRIC = frozendict(
    trimtab_rejection_ratio="rejection_rate",
    trimtab_risk_ratio="risk",
    trimtab_bad_ratio="bad_rate",
    trimtab_coverage_ratio="coverage",
    trimtab_target_rejection_ratio="target_rejection",
    trimtab_max_risk_ratio="max_risk",
    trimtab_predictions_total="prediction_count",
    trimtab_labels_joined_total="joined_label_count",
)
_MAX_TARGET_DEVIATION = 0.02
_SCRAPE_TIMEOUT_SECONDS = 5


class DemoMetrics(msgspec.Struct, frozen=True, kw_only=True):
    """One scrape for one model version. A rate is a share in [0, 1], or None if the worker does not report it yet."""

    version: str
    rejection_rate: float | None = None
    risk: float | None = None
    bad_rate: float | None = None
    coverage: float | None = None
    target_rejection: float | None = None
    max_risk: float | None = None
    prediction_count: float = 0
    joined_label_count: float = 0

    def is_near_target(self) -> bool:
        if self.rejection_rate is None or self.target_rejection is None:
            return False
        return abs(self.rejection_rate - self.target_rejection) <= _MAX_TARGET_DEVIATION


def scrape_metrics(url: str, version: str) -> DemoMetrics:
    # The worker is on the loopback interface, so the environment's proxy must not be used.
    with build_opener(ProxyHandler({})).open(url, timeout=_SCRAPE_TIMEOUT_SECONDS) as response:
        families = text_string_to_metric_families(response.read().decode())
    values = {
        _FIELD_BY_METRIC[sample.name]: sample.value
        for family in families
        for sample in family.samples
        if sample.name in _FIELD_BY_METRIC and sample.labels.get("version", version) == version
    }
    return DemoMetrics(version=version, **values)

"""The report's headline and its summary sentences."""

import msgspec

from trimtab.alerts.runbook import get_entry
from trimtab.calibration.policy_reason import format_percent
from trimtab.calibration.reference import MIN_REFERENCE_ROWS
from trimtab.detection.descriptions import format_duration
from trimtab.report.alert_spans import AlertSpan
from trimtab.report.history_details import HistoryDetails
from trimtab.report.rates import RateSeries, ReportRates
from trimtab.status import Condition, ModelStatus
from trimtab.streams.clock import parse_iso_timestamp

_SAMPLING_MARGIN = 0.03  # A rate over 1,000 requests can exceed its limit by this much through sampling error alone.
_MAX_LISTED_FEATURE_COUNT = 5


class Conclusion(msgspec.Struct, frozen=True):
    condition: Condition
    headline: str
    paragraphs: list[str]
    steps: list[str] = []


def build_conclusion(status: ModelStatus, spans: list[AlertSpan], history: HistoryDetails | None) -> Conclusion:
    """`spans` are sorted with the most severe first. A range with gaps is never shown as `ok`."""
    conclusion = _describe_condition(status, spans, is_replay=history is None)
    if not history or not history.gaps:
        return conclusion
    return Conclusion(
        "warning" if conclusion.condition == "ok" else conclusion.condition,
        f"{conclusion.headline} (part of the range is missing)",
        [*conclusion.paragraphs, *history.gaps],
        conclusion.steps,
    )


def _describe_condition(status: ModelStatus, spans: list[AlertSpan], is_replay: bool) -> Conclusion:
    if status.condition == "starting":
        return Conclusion(status.condition, "There are too few rows to evaluate the model", [status.state])
    if status.condition != "ok":
        entry = get_entry(status.alerts[0].kind)
        return Conclusion(status.condition, entry.title, [status.state], entry.format_steps(status.model))
    if paging_spans := [span for span in spans if span.is_paging]:
        return _describe_past_incidents(paging_spans)
    return _describe_no_incident(status, spans, is_replay)


def _describe_past_incidents(paging_spans: list[AlertSpan]) -> Conclusion:
    incident_count = len({span.firing_alert.incident for span in paging_spans})
    span = paging_spans[0]
    duration = format_duration(parse_iso_timestamp(span.latest_alert.time) - span.start_time)
    subject = "The incident" if incident_count == 1 else "The most severe incident"
    return Conclusion(
        "ok",
        "One incident, now over" if incident_count == 1 else f"{incident_count} incidents, all now over",
        [
            f"{subject} lasted {duration}. When the alert fired, it said: “{span.firing_alert.summary}”",
            f"When the alert resolved, it said: “{span.resolution}”",
        ],
    )


def _describe_no_incident(status: ModelStatus, spans: list[AlertSpan], is_replay: bool) -> Conclusion:
    drift_spans = [span for span in spans if span.firing_alert.kind == "feature_drift"]
    drifted_features = list(dict.fromkeys(feature for span in drift_spans for feature in span.features))
    no_page = "No alert would have paged anyone." if is_replay else "No warning or critical alert fired."
    if (label_count := status.labels_joined - status.labels_unusable) < MIN_REFERENCE_ROWS:
        drift_headline = "Features drifted, and the effect on errors is unknown"
        labels = f"only {label_count} usable labels" if label_count > 0 else "no labels"
        summary = f"{no_page} With {labels}, degradation cannot be detected."
    else:
        drift_headline = "Features drifted, with no sustained degradation"
        summary = f"The labels show no sustained degradation. {no_page}"
        if is_replay and status.reference == "provisional":
            summary += " No reference file was given, so the reference was taken from these same rows."
    if not drifted_features:
        return Conclusion("ok", "No incident", [summary])
    feature_list = f"Features that drifted: {', '.join(drifted_features[:_MAX_LISTED_FEATURE_COUNT])}."
    return Conclusion("ok", drift_headline, [summary, feature_list])


def format_rate_comparison(
    status: ModelStatus, served: ReportRates, frozen: ReportRates, history: HistoryDetails | None
) -> str:
    """Describe trimtab's rates and the frozen threshold's with the same wording and the same limits."""
    sentences = []
    if served.unguarded_risk:
        sentences.append(f"With no guard, {format_percent(served.unguarded_risk.overall)} of predictions were bad.")
    served_opening = "trimtab sent"
    if history:
        served_opening = "trimtab would have sent" if history.is_shadow else "The service sent"
    for opening, rates in ((served_opening, served), ("A frozen threshold would have sent", frozen)):
        if not (rejection := rates.rejection):
            continue
        sentence = f"{opening} {format_percent(rejection.overall)} of requests to the fallback"
        sentence += _describe_peak(rejection, "max_rejection", status.max_rejection)
        if risk := rates.risk:
            sentence += f", and {format_percent(risk.overall)} of the accepted predictions were bad"
            sentence += _describe_peak(risk, "max_risk", status.max_risk)
        sentences.append(f"{sentence}.")
    return " ".join(sentences)


def _describe_peak(rate: RateSeries, setting_name: str, limit: float | None) -> str:
    """Return a remark in parentheses if the rate's maximum clearly exceeds `limit`, or else an empty string."""
    if limit is None or rate.maximum <= limit + _SAMPLING_MARGIN:
        return ""
    return f" (the peak was {format_percent(rate.maximum)}, and {setting_name} is {format_percent(limit)})"

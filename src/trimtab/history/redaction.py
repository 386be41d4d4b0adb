"""Keep the values of features that are now excluded or hidden out of a report of earlier records."""

from math import inf

from trimtab.alerts.tracker import REDACTED_SUMMARY, redact_alert
from trimtab.monitor.state import MonitorState
from trimtab.protocol.naming import is_excluded
from trimtab.protocol.policy import Policy
from trimtab.status import Alert
from trimtab.streams.clock import parse_iso_timestamp

_ROUNDING_MARGIN_SECONDS = 0.001  # An alert's time is rounded.


def redact_past_alert(state: MonitorState, alert: Alert) -> Alert:
    if _may_predate_settings(state, parse_iso_timestamp(alert.time)):
        return redact_alert(alert, lambda name: is_excluded(name, state.settings.exclude_features))
    return alert


def get_shown_reason(state: MonitorState, policy: Policy) -> str:
    """A reason may name a value of the segment feature."""
    return REDACTED_SUMMARY if policy.segment_feature and _may_predate_settings(state, policy.time) else policy.reason


def _may_predate_settings(state: MonitorState, time: float) -> bool:
    """A state that was reset has no record of the changes before its first prediction."""
    if not state.settings.exclude_features and not state.settings.hide_values:
        return False
    state_start = inf if state.first_prediction_time is None else state.first_prediction_time
    return time <= max(state.alerts.redacted_at, state_start) + _ROUNDING_MARGIN_SECONDS

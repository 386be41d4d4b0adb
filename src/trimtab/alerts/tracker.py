"""Turn findings into alerts that fire once and resolve once, and group a model's alerts into an incident."""

from collections.abc import Callable, Iterable
from uuid import NAMESPACE_URL, uuid5

import msgspec
from msgspec.structs import replace

from trimtab.detection.descriptions import MAX_CAUSE_COUNT, describe_causes
from trimtab.detection.findings import AlertState, Finding, Findings, Resolution, StillFiring
from trimtab.protocol.silences import Silence
from trimtab.status import Alert, Incident
from trimtab.streams.clock import format_timestamp

REDACTED_SUMMARY = "The details were removed, because exclude_features or hide_values changed."
_SEVERITY_RANKS = frozendict(info=0, warning=1, critical=2)
_MIN_UPDATE_INTERVAL_SECONDS = 3_600.0  # Between the notifications of one incident's new causes.
# A cause that is confirmed within this many findings after the alert fired began in the same window as the first.
_ONSET_FINDING_COUNT = 2


class Hysteresis(msgspec.Struct, frozen=True):
    """The number of consecutive evaluations that fire an alert, and that resolve it."""

    windows_to_fire: int
    windows_to_resolve: int


# Causes precede their symptoms: among equally severe alerts, the first kind names the incident.
# A kind whose detector uses a CUSUM or a timeout needs no hysteresis here.
HYSTERESIS_BY_KIND = frozendict(
    telemetry=Hysteresis(1, 1),
    no_traffic=Hysteresis(1, 1),
    data_quality=Hysteresis(2, 10),
    retrain=Hysteresis(1, 1),
    performance=Hysteresis(1, 1),
    importance_drift=Hysteresis(2, 4),
    labels_missing=Hysteresis(1, 1),
    decision_rate=Hysteresis(2, 10),
    target_conflict=Hysteresis(2, 25),
    coverage=Hysteresis(1, 1),
    feature_drift=Hysteresis(2, 10),
    prediction_drift=Hysteresis(2, 10),
)


def redact_alert(alert: Alert, is_excluded: Callable[[str], bool]) -> Alert:
    """Remove every text that may hold a feature's value, and the causes whose feature is excluded."""
    causes = [replace(cause, detail=cause.feature) for cause in alert.causes if not is_excluded(cause.feature)]
    return replace(alert, summary=REDACTED_SUMMARY, causes=causes, resolution=None)


class AlertTracker(msgspec.Struct):
    """One model's alerts. `version` is None for an alert that concerns all versions, and times are epoch seconds."""

    model: str
    states: dict[str, AlertState] = {}  # By "kind" or "kind/version".
    pending_changes: list[Alert] = []  # Until `take_changes`.
    incident: Incident | None = None
    pending_update: Alert | None = None  # The latest record of a new cause that has not been notified.
    updated_at: float | None = None  # When the open incident last notified one.
    silences: list[Silence] = []  # At most one for each kind, and one for all kinds.
    silenced_alert_ids: list[str] = []  # Of the alerts above `info` that were silenced at the last `take_changes`.
    redacted_at: float = 0.0  # Alerts up to this time may name features or values that are now excluded or hidden.

    def apply_findings(self, findings: Findings, version: str | None, now: float, window_start: float) -> None:
        for kind, finding in findings.items():
            state = self.get_state(kind, version)
            match finding:
                case Resolution(explanation):
                    self.resolve_alert(kind, version, now, explanation)
                case StillFiring() if state:
                    state.breach_count = state.normal_count = 0
                case Finding() if not _is_less_severe(finding, state):
                    self._record_breach(kind, version, finding, now, window_start)
                case _ if state:
                    # A less severe finding counts as normal here. It fires by itself once this alert has resolved.
                    state.breach_count, state.normal_count, state.unconfirmed_features = 0, state.normal_count + 1, []
                    if state.alert is None or state.normal_count >= HYSTERESIS_BY_KIND[kind].windows_to_resolve:
                        self.resolve_alert(kind, version, now, "The condition has ended.")

    def _record_breach(self, kind: str, version: str | None, finding: Finding, now: float, window_start: float) -> None:
        key = _build_key(kind, version)
        started_at = window_start if finding.started_at is None else finding.started_at
        state = self.states.setdefault(key, AlertState(started_at))
        state.normal_count, since = 0, format_timestamp(state.started_at)
        summary = f"{finding.summary} It began at {since[:19].replace('T', ' ')} UTC."
        if state.alert and finding.severity == state.alert.severity:
            state.alert, state.breach_count = replace(state.alert, summary=summary, causes=finding.causes), 0
            self._report_new_causes(state, state.alert, finding, now)
            return
        state.breach_count += 1
        if state.breach_count >= HYSTERESIS_BY_KIND[kind].windows_to_fire or finding.fires_immediately:
            state.alert = Alert(
                id=self._derive_id(f"{key}/{since}"),
                model=self.model,
                model_version=version,
                kind=kind,
                severity=finding.severity,
                state="firing",
                time=format_timestamp(now),
                since=since,
                summary=summary,
                causes=finding.causes,
            )
            self.pending_changes.append(state.alert)
            state.reported_features = [cause.feature for cause in finding.all_causes]
            state.unconfirmed_features, state.finding_count = [], 0

    def _report_new_causes(self, state: AlertState, alert: Alert, finding: Finding, now: float) -> None:
        """Repeat the firing `alert` for features that it has not named, once two consecutive windows have them."""
        if not state.reported_features:  # As in a checkpoint of an earlier release.
            state.reported_features = [cause.feature for cause in finding.all_causes]
        reported = set(state.reported_features)
        unconfirmed = set(state.unconfirmed_features) - reported
        state.finding_count += 1
        state.unconfirmed_features = [cause.feature for cause in finding.all_causes if cause.feature not in reported]
        if not (new_causes := [cause for cause in finding.all_causes if cause.feature in unconfirmed]):
            return
        earlier_names = ", ".join(state.reported_features[:MAX_CAUSE_COUNT])
        if (omitted_count := len(reported) - MAX_CAUSE_COUNT) > 0:
            earlier_names += f" and {omitted_count} more"
        subject = "Another feature is" if len(new_causes) == 1 else f"{len(new_causes)} more features are"
        update = replace(
            alert,
            time=format_timestamp(now),
            summary=f"{subject} affected: {describe_causes(new_causes)}. Already reported: {earlier_names}.",
            causes=[*new_causes, *[cause for cause in finding.causes if cause not in new_causes]][:MAX_CAUSE_COUNT],
        )
        state.reported_features = [*[cause.feature for cause in new_causes], *state.reported_features]
        self.pending_changes.append(update)
        if alert.severity != "info" and state.finding_count > _ONSET_FINDING_COUNT:
            self.pending_update = update

    def get_state(self, kind: str, version: str | None) -> AlertState | None:
        return self.states.get(_build_key(kind, version))

    def get_alert(self, kind: str, version: str | None) -> Alert | None:
        """Return the alert if it is firing."""
        state = self.get_state(kind, version)
        return state.alert if state else None

    def get_firing_alerts(self, kind: str | None = None) -> list[Alert]:
        """Return the firing alerts of one `kind` or of all kinds, the most severe first."""
        alerts = [state.alert for state in self.states.values() if state.alert and kind in (None, state.alert.kind)]
        return sorted(alerts, key=get_severity_key)

    def resolve_alert(self, kind: str, version: str | None, now: float, explanation: str) -> None:
        state = self.states.pop(_build_key(kind, version), None)
        if state and state.alert:
            summary = f"{explanation} Last summary: {state.alert.summary}"
            self.pending_changes.append(
                replace(
                    state.alert, state="resolved", time=format_timestamp(now), summary=summary, resolution=explanation
                )
            )

    def redact_alerts(self, is_excluded: Callable[[str], bool], now: float) -> None:
        """Apply `redact_alert` to each stored alert, and to the incident."""
        self.redacted_at = max(self.redacted_at, now)
        for state in self.states.values():
            state.alert = state.alert and redact_alert(state.alert, is_excluded)
            state.reported_features = [name for name in state.reported_features if not is_excluded(name)]
            state.unconfirmed_features = []
        self.pending_update = self.pending_update and redact_alert(self.pending_update, is_excluded)
        if self.incident:
            alerts = [redact_alert(alert, is_excluded) for alert in self.incident.alerts]
            self.incident = replace(self.incident, summary=REDACTED_SUMMARY, alerts=alerts)

    def resolve_version(self, version: str, now: float, explanation: str, except_kind: str = "") -> None:
        for kind in HYSTERESIS_BY_KIND:
            if kind != except_kind:
                self.resolve_alert(kind, version, now, explanation)

    def resolve_unknown_kinds(self, now: float) -> None:
        """Resolve the alerts of a later release's detectors. Nothing here evaluates them, so they would never end."""
        for key in list(self.states):
            kind, separator, version = key.partition("/")
            if kind not in HYSTERESIS_BY_KIND:
                explanation = f"This release of trimtab has no detector for {kind}, so the problem may still exist."
                self.resolve_alert(kind, version if separator else None, now, explanation)

    def add_silences(self, silences: list[Silence]) -> None:
        """Each replaces an earlier silence of the same kind."""
        self.silences = list({silence.kind: silence for silence in (*self.silences, *silences)}.values())

    def end_silences(self, is_selected: Callable[[Silence], bool]) -> bool:
        """Return whether any silence has ended."""
        previous_count = len(self.silences)
        self.silences = [silence for silence in self.silences if not is_selected(silence)]
        return len(self.silences) < previous_count

    def _is_silenced(self, kind: str) -> bool:
        return any(silence.includes_kind(kind) for silence in self.silences)

    def take_changes(self, now: float) -> tuple[list[Alert], Incident | None]:
        """Return the alerts that changed since the last call, and the incident if it needs a notification.

        That is when it begins, escalates or ends, when an alert above `info` has a new cause, and when the silence of
        such an alert ends. A silenced alert causes no notification, except the resolution of a notified incident.
        """
        changes, self.pending_changes = self.pending_changes, []
        if not (changes or self.silences or self.silenced_alert_ids):
            return [], self._take_incident_update(now)
        firing, previous, notification = self.get_firing_alerts(), self.incident, None
        paging_alerts = [alert for alert in firing if alert.severity != "info"]
        unsilenced_alerts = [alert for alert in paging_alerts if not self._is_silenced(alert.kind)]
        if unsilenced_alerts and self._needs_notification(unsilenced_alerts):
            notification = self.incident = self._build_incident(unsilenced_alerts[0], firing, now)
        elif paging_alerts and previous and previous.notified:
            self.incident = replace(previous, alerts=firing, silenced=not unsilenced_alerts)
        elif paging_alerts:
            self.incident = replace(self._build_incident(paging_alerts[0], firing, now), silenced=True, notified=False)
        elif previous:
            if previous.notified:
                resolved_at = format_timestamp(now)
                notification = replace(previous, state="resolved", time=resolved_at, alerts=firing, silenced=False)
            self.incident = self.pending_update = self.updated_at = None
        self.silenced_alert_ids = [alert.id for alert in paging_alerts if self._is_silenced(alert.kind)]
        notification = notification or self._take_incident_update(now)
        incident = self.incident or previous
        return [replace(alert, incident=incident.id if incident else None) for alert in changes], notification

    def _needs_notification(self, unsilenced_alerts: list[Alert]) -> bool:
        """Return whether the last notification does not represent these alerts, given the most severe first."""
        return (
            not (incident := self.incident)
            or _SEVERITY_RANKS[unsilenced_alerts[0].severity] > _SEVERITY_RANKS[incident.severity]
            or incident.silenced
            or self._is_silenced(incident.kind)
            or any(alert.id in self.silenced_alert_ids for alert in unsilenced_alerts)
        )

    def _build_incident(self, primary: Alert, firing: list[Alert], now: float) -> Incident:
        """Return the open incident, or a new one, with the kind, the severity and the summary of `primary`."""
        return Incident(
            id=self.incident.id if self.incident else self._derive_id(primary.id),
            model=self.model,
            kind=primary.kind,
            severity=primary.severity,
            state="firing",
            time=format_timestamp(now),
            since=self.incident.since if self.incident else primary.since,
            summary=primary.summary,
            alerts=firing,
        )

    def _take_incident_update(self, now: float) -> Incident | None:
        """Return the open incident with `pending_update` in place of its alert, unless the last update was recent."""
        is_too_soon = self.updated_at is not None and abs(now - self.updated_at) < _MIN_UPDATE_INTERVAL_SECONDS
        if not (update := self.pending_update) or not self.incident or is_too_soon:
            return None
        self.pending_update, firing = None, self.get_firing_alerts()
        if self._is_silenced(update.kind) or all(alert.id != update.id for alert in firing):
            return None
        self.updated_at = now
        self.incident = replace(
            self.incident,
            time=format_timestamp(now),
            summary=update.summary if update.kind == self.incident.kind else self.incident.summary,
            alerts=[update if alert.id == update.id else alert for alert in firing],
        )
        return self.incident

    def _derive_id(self, name: str) -> str:
        """Ids are deterministic, so that a message that is sent again after a crash keeps its id."""
        return str(uuid5(NAMESPACE_URL, f"/trimtab/{self.model}/{name}"))


def get_severity_key(alert: Alert) -> tuple[int, int]:
    """Return a sort key that puts the most severe alert first, and unknown kinds after equally severe known ones."""
    return -_SEVERITY_RANKS[alert.severity], [*HYSTERESIS_BY_KIND, alert.kind].index(alert.kind)


def describe_unknown_kinds(kinds: Iterable[str]) -> str | None:
    """Return an error message for the first of `kinds` that is not a kind of alert, or None."""
    for kind in kinds:
        if kind not in HYSTERESIS_BY_KIND:
            return f"{kind[:100]!r} is not a kind of alert; use one of {', '.join(sorted(HYSTERESIS_BY_KIND))}"
    return None


def _is_less_severe(finding: Finding, state: AlertState | None) -> bool:
    return bool(state and state.alert and _SEVERITY_RANKS[finding.severity] < _SEVERITY_RANKS[state.alert.severity])


def _build_key(kind: str, version: str | None) -> str:
    return kind if version is None else f"{kind}/{version}"

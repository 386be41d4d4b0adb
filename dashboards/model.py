"""One model's prediction quality, drift and policy."""

from dashboards.board import assemble_dashboard
from dashboards.panels import (
    CONDITION_MAPPINGS,
    RATIO_UNIT,
    STATE_COLORS,
    build_value_mappings,
    create_alert_table,
    create_problem_timeline,
    create_stat,
    create_state_timeline,
    create_time_series,
)
from dashboards.queries import build_rate_query, build_top_query
from trimtab.protocol.policy import VERSIONS_PER_EPOCH


def _build_version_series(legend, metric):
    """Return {legend: query} for one series per model version."""
    return {f"{legend} {{{{version}}}}": f"max by (version) (trimtab_{metric})"}


def _build_setting_series(legend, metric):
    return {legend: f"max(trimtab_{metric}_ratio)"}


def _build_policy_sequence_series(legend, metric):
    """A policy version is an epoch and a sequence number. Show only the sequence number."""
    return {name: f"{query} % {VERSIONS_PER_EPOCH}" for name, query in _build_version_series(legend, metric).items()}


def _create_feature_panel(title, description, metric):
    query = build_top_query(8, f"trimtab_feature_{metric}_ratio", "feature")
    return create_time_series(title, f"{description} Shows the 8 highest.", RATIO_UNIT, {"{{feature}}": query})


def _create_share_panel(title, description, metric, label):
    # All versions have the same weight here, because the gauge does not say how many requests each one serves.
    query = f"sum by ({label}) (trimtab_{metric}_ratio) / on () group_left sum(trimtab_{metric}_ratio) > 0"
    return create_time_series(title, description, RATIO_UNIT, {f"{{{{{label}}}}}": query}, is_stacked=True)


def _create_overview_panels():
    scope = "For the latest 1,000 rows of the worst version."
    prediction_rate = build_rate_query("predictions", by="")
    labeled_share = f"{build_rate_query('labels_joined', by='')} / {prediction_rate}"
    return [
        create_stat(
            "Condition",
            "The severity of the most severe open alert.",
            "none",
            "max(trimtab_condition)",
            mappings=CONDITION_MAPPINGS,
        ),
        create_stat(
            "Rejection", f"The share of requests rejected. {scope}", RATIO_UNIT, "max(trimtab_rejection_ratio)"
        ),
        create_stat(
            "Risk", f"The share of accepted predictions that were bad. {scope}", RATIO_UNIT, "max(trimtab_risk_ratio)"
        ),
        create_stat(
            "Coverage",
            f"The share of labels in their interval or class set. {scope}",
            RATIO_UNIT,
            "min(trimtab_coverage_ratio)",
        ),
        create_stat("Predictions", "Predictions per second, for all versions.", "reqps", prediction_rate),
        create_stat("Labeled", "Joined labels divided by predictions, in the same period.", RATIO_UNIT, labeled_share),
        create_alert_table(),
    ]


def _create_quality_panels():
    overall_risk = 'label_replace(max(trimtab_risk_ratio), "segment", "(all)", "", "")'
    return [
        create_time_series(
            "Risk",
            "Risk is the share of accepted predictions that are bad. If `with no guard` rises and the risk does not, "
            "the guard is rejecting the extra bad predictions. In shadow mode, it only would reject them. The estimate "
            "needs no labels, so it changes first.",
            RATIO_UNIT,
            _build_version_series("risk", "risk_ratio")
            | _build_version_series("with no guard", "bad_ratio")
            | _build_version_series("estimated, with no guard", "estimated_bad_ratio"),
            _build_setting_series("max_risk", "max_risk"),
            width=12,
        ),
        create_time_series(
            "Rejection",
            "The share of requests sent to the fallback. In shadow or observe mode, the share that would be sent. It "
            "exceeds the target when max_risk requires that, and while new inputs have no similar labeled inputs.",
            RATIO_UNIT,
            _build_version_series("rejected", "rejection_ratio")
            | _build_version_series("uncovered", "uncovered_ratio"),
            _build_setting_series("target", "target_rejection")
            | _build_setting_series("max_rejection", "max_rejection"),
            width=12,
        ),
        create_time_series(
            "Coverage",
            "The share of labels in the interval or class set that was served.",
            RATIO_UNIT,
            _build_version_series("coverage", "coverage_ratio"),
            _build_setting_series("target", "target_coverage"),
            starts_at_zero=False,
        ),
        create_time_series(
            "Interval width",
            "The mean width, in the label's units. A classifier has no intervals.",
            "short",
            _build_version_series("width", "interval_width"),
        ),
        create_time_series(
            "Risk by segment",
            "The risk for each value of the `segments` feature, if that setting is used.",
            RATIO_UNIT,
            {"{{segment}}": f"max by (segment) (trimtab_segment_risk_ratio) or {overall_risk}"},
            _build_setting_series("max_risk", "max_risk"),
        ),
    ]


def _create_metric_panels():
    """Each task has only some of the metrics, and those share a unit."""
    names = 'metric=~"mae|rmse|bias|accuracy|precision|recall"'
    realized, estimated = (
        f'label_replace(max by (version, metric) ({selector}), "source", "{source}", "", "")'
        for source, selector in (
            ("labels", f'trimtab_quality{{slice="",{names}}}'),
            ("estimate", f"trimtab_quality_estimate{{{names}}}"),
        )
    )
    by_verdict = 'max by (version, metric, slice) (trimtab_quality{slice=~"verdict=.+",metric=~"mae|accuracy"})'
    return [
        create_time_series(
            "Metrics",
            "The model's metrics over about its latest 2,000 labels, and their estimates before labels arrive.",
            "short",
            {"{{metric}} {{version}} ({{source}})": f"{realized} or {estimated}"},
            width=12,
            starts_at_zero=False,
        ),
        create_time_series(
            "Accepted and rejected",
            "MAE or accuracy for each verdict. The difference between the two is what the guard gains.",
            "short",
            {"{{metric}} {{version}} {{slice}}": by_verdict},
            width=12,
        ),
    ]


def _create_drift_panels():
    severities = dict(enumerate(("info", "warning", "critical"), 1))
    severity_ranks = " or ".join(
        f'{rank} * trimtab_alert_firing{{severity="{name}"}}' for rank, name in severities.items()
    )
    return [
        create_state_timeline(
            "Alerts",
            "When each kind of alert was open.",
            {"{{kind}}": f"max by (kind) ({severity_ranks})"},
            build_value_mappings({rank: (name, STATE_COLORS[name]) for rank, name in severities.items()}),
            width=16,
        ),
        create_problem_timeline("{{cause}}", width=8),
        _create_feature_panel(
            "Drift",
            "Each feature's distance from the reference. A distance under 25% does not count as drift.",
            "drift",
        ),
        _create_feature_panel("Missing", "The share of requests that lack each feature.", "missing"),
        _create_feature_panel("Importance", "Each feature's share of the importance in the predictions.", "importance"),
        _create_share_panel(
            "Decisions",
            "The share of requests with each `decision` that the service reports. Without one, the shares are by "
            "predicted class. Without classes, they are by model and fallback.",
            "decision",
            "decision",
        ),
        _create_share_panel(
            "Verdicts",
            "The share of requests with each reason. `capped` requests should have been rejected, but were accepted "
            "because of max_rejection.",
            "verdict",
            "reason",
        ),
        create_time_series(
            "Traffic",
            "Events per second. A model failure is a request on which the model raised an exception or timed out.",
            "reqps",
            {
                counter.replace("_", " "): build_rate_query(counter)
                for counter in ("predictions", "labels_joined", "model_failures")
            },
        ),
    ]


def _create_policy_panels():
    return [
        create_time_series(
            "Threshold",
            "The uncertainty above which a prediction is rejected.",
            "short",
            _build_version_series("threshold", "threshold"),
        ),
        create_state_timeline(
            "Constraint on the threshold",
            "What sets the threshold: target_rejection (`target`), max_risk (`risk`), uncovered inputs (`uncovered`) "
            "or max_rejection (`cap`). The threshold can also be `fixed`, `pinned` or `frozen`.",
            {"{{limit}}": "max by (limit) (trimtab_threshold_limit) == 1"},
            build_value_mappings({1: ("active", "purple")}),
        ),
        create_time_series(
            "Policy in use",
            "The last six digits of the policy version. If `used by guards` stops rising while there is traffic, the "
            "guards are not receiving policies. That line is absent in shadow mode.",
            "none",
            _build_policy_sequence_series("published", "policy_version")
            | _build_policy_sequence_series("used by guards", "guard_policy_version"),
            starts_at_zero=False,
        ),
        create_time_series(
            "Label delay",
            "The median time from a prediction to its label. Confirming a degradation takes at least this long.",
            "s",
            {"delay": "max(trimtab_label_delay_seconds)"},
        ),
        create_time_series(
            "Waiting in the join",
            "Predictions and labels that are not joined yet. If both counts grow, their ids do not match.",
            "short",
            {name: f"max(trimtab_waiting_{name})" for name in ("predictions", "labels")},
        ),
        create_time_series(
            "Calibration set",
            "The number of labeled rows in the calibration set.",
            "short",
            _build_version_series("rows", "calibration_rows"),
        ),
    ]


def build_dashboard():
    panels_by_row = {
        "": _create_overview_panels(),
        "Prediction quality": _create_quality_panels() + _create_metric_panels(),
        "Alerts, drift and traffic": _create_drift_panels(),
        "Policy and labels": _create_policy_panels(),
    }
    return assemble_dashboard("model", __doc__, panels_by_row, is_per_model=True)

"""The condition of all models, most severe first."""

from dashboards.board import assemble_dashboard
from dashboards.panels import (
    CONDITION_MAPPINGS,
    RATIO_UNIT,
    STATE_COLORS,
    create_alert_table,
    create_model_table,
    create_stat,
    create_state_timeline,
    create_time_series,
)
from dashboards.queries import build_rate_query, build_top_query
from trimtab.outputs.metrics import CONDITION_CODES

_CONDITION_QUERY = "max by (model) (trimtab_condition)"


def _build_ratio_query(metric, aggregation="max"):
    return f"{aggregation} by (model) (trimtab_{metric}_ratio)"


def _create_condition_count(condition):
    query = f"sum({_CONDITION_QUERY} == bool {CONDITION_CODES[condition]})"
    description = f"Models whose most severe open alert is {condition}."
    return create_stat(condition.title(), description, "none", query, alarm_color=STATE_COLORS[condition])


def _create_overview_panels():
    unowned_models = "max by (model) (max_over_time(trimtab_condition[1h])) unless on (model) trimtab_condition"
    return [
        _create_condition_count("critical"),
        _create_condition_count("warning"),
        create_stat(
            "Not monitored",
            "Models that a worker monitored in the last hour, and that no worker monitors now. The panels below do "
            "not show them.",
            "none",
            f"count({unowned_models}) or vector(0)",
            alarm_color="red",
        ),
        create_stat("Models", "Models that workers are monitoring.", "none", f"count({_CONDITION_QUERY})"),
        create_stat("Workers ready", "See the Pipeline dashboard for details.", "none", "sum(trimtab_worker_ready)"),
        create_stat(
            "Predictions", "Predictions per second, for all models.", "reqps", build_rate_query("predictions", by="")
        ),
        create_model_table(
            "Models by condition",
            "The most severe condition is first. Shares are for the latest 1,000 rows of the worst version. Click a "
            "model's name to open its dashboard.",
            {
                "condition": ("none", _CONDITION_QUERY),
                "predictions": ("reqps", build_rate_query("predictions")),
                "rejection": (RATIO_UNIT, _build_ratio_query("rejection")),
                "target": (RATIO_UNIT, _build_ratio_query("target_rejection")),
                "risk": (RATIO_UNIT, _build_ratio_query("risk")),
                "max_risk": (RATIO_UNIT, _build_ratio_query("max_risk")),
                "coverage": (RATIO_UNIT, _build_ratio_query("coverage", "min")),
                "largest drift": (RATIO_UNIT, _build_ratio_query("feature_drift")),
            },
        ),
        create_alert_table(),
    ]


def _create_history_panels():
    highest_risks = build_top_query(10, "trimtab_risk_ratio", "model")
    return [
        create_state_timeline(
            "Condition",
            "The severity of each model's most severe open alert.",
            {"{{model}}": _CONDITION_QUERY},
            CONDITION_MAPPINGS,
            width=24,
        ),
        create_time_series(
            "Risk relative to max_risk",
            "Above 100%, a model serves more bad predictions than max_risk allows. Shows the 10 models with the "
            "highest risk.",
            RATIO_UNIT,
            {"{{model}}": f"({highest_risks}) / {_build_ratio_query('max_risk')}"},
            {"max_risk": "vector(1)"},
        ),
        create_time_series(
            "Rejection",
            "The share of requests sent to the fallback. Shows the 10 models with the highest share.",
            RATIO_UNIT,
            {"{{model}}": build_top_query(10, "trimtab_rejection_ratio", "model")},
        ),
        create_time_series(
            "Traffic", "Predictions per second.", "reqps", {"{{model}}": build_rate_query("predictions")}
        ),
    ]


def build_dashboard():
    return assemble_dashboard("fleet", __doc__, {"": _create_overview_panels(), "History": _create_history_panels()})

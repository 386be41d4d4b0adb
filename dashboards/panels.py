"""One factory for each type of panel.

A factory returns a function that takes the dashboard's query rewriter and returns the panel's builder. Widths and
heights are in Grafana's grid units, of which a row has 24.
"""

from string import ascii_uppercase

from grafana_foundation_sdk.builders import common, prometheus, stat, statetimeline, table, text, timeseries
from grafana_foundation_sdk.builders import dashboard as builders
from grafana_foundation_sdk.models import common as style
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from dashboards.board import DATA_SOURCE
from dashboards.queries import build_problem_query
from trimtab.alerts.runbook import RUNBOOK_ENTRIES
from trimtab.outputs.metrics import CONDITION_CODES

RATIO_UNIT = "percentunit"  # Displays a value from 0 to 1 as a percentage.
STATE_COLORS = frozendict(ok="green", starting="blue", info="blue", warning="orange", critical="red")
_MODEL_DASHBOARD_URL = "/d/trimtab-model?var-model=${__data.fields.model}&${__url_time_range}&${datasource:queryparam}"


def build_value_mappings(displays):
    """`displays` maps each value to the text and the color that show it."""
    results = {
        str(value): models.ValueMappingResult(display_text, color, index=index)
        for index, (value, (display_text, color)) in enumerate(displays.items())
    }
    return [models.ValueMap(results)]


CONDITION_MAPPINGS = build_value_mappings({code: (name, STATE_COLORS[name]) for name, code in CONDITION_CODES.items()})


def _create_panel(builder, queries, *, title, description, unit, width, height, is_instant=False, is_table=False):
    def build_panel(rewrite_query):
        for ref_id, (legend, query) in zip(ascii_uppercase, queries.items(), strict=False):
            target = prometheus.Dataquery().ref_id(ref_id).datasource(DATA_SOURCE).expr(rewrite_query(query))
            target = target.format(PromQueryFormat.TABLE) if is_table else target.legend_format(legend)
            builder.with_target(target.instant() if is_instant else target.range())
        builder.title(title).description(description).datasource(DATA_SOURCE)
        return builder.unit(unit).span(width).height(height)

    return build_panel


def create_time_series(
    title, description, unit, queries, limits=frozendict(), *, width=8, is_stacked=False, starts_at_zero=True
):
    """`queries` and `limits` map legends to PromQL. Limits are drawn as dashed lines."""
    builder = (
        timeseries.Panel()
        .line_width(1 if is_stacked else 2)
        .fill_opacity(60 if is_stacked else 0)
        .color_scheme(builders.FieldColor().mode(models.FieldColorModeId.PALETTE_CLASSIC))
        .legend(common.VizLegendOptions().show_legend(True).placement(style.LegendPlacement.BOTTOM))
        .tooltip(common.VizTooltipOptions().mode(style.TooltipDisplayMode.MULTI).sort(style.SortOrder.DESCENDING))
    )
    if starts_at_zero:
        builder.min(0)
    if is_stacked:
        builder.stacking(common.StackingConfig().mode(style.StackingMode.NORMAL))
    for legend in limits:
        color = "text" if legend == "target" else "red"
        properties = [
            models.DynamicConfigValue("custom.lineStyle", {"fill": "dash", "dash": [6, 6]}),
            models.DynamicConfigValue("color", {"mode": "fixed", "fixedColor": color}),
            models.DynamicConfigValue("custom.lineWidth", 1),
        ]
        builder.override_by_name(legend, properties)
    return _create_panel(
        builder, queries | limits, title=title, description=description, unit=unit, width=width, height=8
    )


def create_stat(title, description, unit, query, *, alarm_color=None, mappings=()):
    """Show one value. With `alarm_color`, the background is green below 1 and has that color from 1 upward."""
    steps = [models.Threshold(None, "text")]
    if alarm_color:
        steps = [models.Threshold(None, "green"), models.Threshold(1, alarm_color)]
    builder = (
        stat.Panel()
        .graph_mode(style.BigValueGraphMode.NONE)
        .color_mode(style.BigValueColorMode.BACKGROUND if alarm_color or mappings else style.BigValueColorMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .thresholds(builders.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps))
        .mappings(list(mappings))
    )
    return _create_panel(
        builder, {title: query}, title=title, description=description, unit=unit, width=4, height=4, is_instant=True
    )


def create_state_timeline(title, description, queries, mappings, *, width=8):
    """`queries` maps legends to PromQL, and `mappings` is a result of `build_value_mappings`."""
    builder = (
        statetimeline.Panel()
        .mappings(mappings)
        # With the default scheme, which colors by thresholds, a timeline shows ranges instead of the mapped texts.
        .color_scheme(builders.FieldColor().mode(models.FieldColorModeId.FIXED).fixed_color("text"))
        .legend(common.VizLegendOptions().show_legend(False))
    )
    return _create_panel(builder, queries, title=title, description=description, unit="none", width=width, height=8)


def _build_table(column_order, display_names, hidden_columns=("Time",)):
    """Join the rows of all queries by their labels. A model's name links to its dashboard."""
    options = {
        "excludeByName": dict.fromkeys(hidden_columns, True),
        "indexByName": {name: index for index, name in enumerate(column_order)},
        "renameByName": display_names,
    }
    links = [{"title": "Open the Model dashboard", "url": _MODEL_DASHBOARD_URL}]
    return (
        table.Panel()
        .with_transformation(models.DataTransformerConfig("merge", options={}))
        .with_transformation(models.DataTransformerConfig("organize", options=options))
        .override_by_name("model", [models.DynamicConfigValue("links", links)])
    )


def _build_colored_cell_properties(mappings):
    return [
        models.DynamicConfigValue("mappings", mappings),
        models.DynamicConfigValue("custom.cellOptions", {"type": "color-background"}),
    ]


def _build_sort_order(column, *, descending):
    return [common.TableSortByFieldState().display_name(column).desc(descending)]


def create_model_table(title, description, columns):
    """Show one row per model. `columns` maps each column's name to its unit and its query."""
    display_names = {f"Value #{ref_id}": name for ref_id, name in zip(ascii_uppercase, columns, strict=False)}
    builder = _build_table(["model", *display_names], display_names)
    builder.sort_by(_build_sort_order("condition", descending=True))
    for name, (unit, _) in columns.items():
        if name == "condition":
            builder.override_by_name(name, _build_colored_cell_properties(CONDITION_MAPPINGS))
        else:
            builder.override_by_name(name, [models.DynamicConfigValue("unit", unit)])
    queries = {name: query for name, (_, query) in columns.items()}
    return _create_panel(
        builder,
        queries,
        title=title,
        description=description,
        unit="none",
        width=24,
        height=8,
        is_instant=True,
        is_table=True,
    )


def create_alert_table():
    """Show each firing alert, with its strongest cause and the title of its runbook entry."""
    labels = "model, version, kind"
    firing = f"max by ({labels}, severity) (trimtab_alert_firing)"
    strongest_cause = f"topk by ({labels}) (1, trimtab_alert_cause_ratio)"
    with_cause = f"{firing} * on ({labels}) group_left (feature) {strongest_cause} or on ({labels}) {firing}"
    query = f'label_replace({with_cause}, "meaning", "$1", "kind", "(.*)")'
    column_order = ["severity", "model", "version", "kind", "feature", "meaning"]
    severities = build_value_mappings({name: (name, STATE_COLORS[name]) for name in ("critical", "warning", "info")})
    titles = build_value_mappings({kind: (entry.title, None) for kind, entry in RUNBOOK_ENTRIES.items()})
    links = [{"title": "Open the runbook", "url": "/d/trimtab-runbook"}]
    builder = (
        _build_table(column_order, {"feature": "strongest cause"}, hidden_columns=("Time", "Value"))
        .no_value("none")
        .sort_by(_build_sort_order("severity", descending=False))
        .override_by_name("severity", _build_colored_cell_properties(severities))
        .override_by_name(
            "meaning", [models.DynamicConfigValue("mappings", titles), models.DynamicConfigValue("links", links)]
        )
    )
    description = "Only warning and critical alerts page a person. Run `trimtab status MODEL` for the full text."
    return _create_panel(
        builder,
        {"": query},
        title="Open alerts",
        description=description,
        unit="none",
        width=24,
        height=6,
        is_instant=True,
        is_table=True,
    )


def create_problem_timeline(legend, *, width):
    """Show when each cause of the alert `telemetry` was open."""
    return create_state_timeline(
        "Telemetry problems",
        "What trimtab has lost, discarded or cannot see. `trimtab status` describes each open problem.",
        {legend: f"clamp_max({build_problem_query('trimtab_open_problems')}, 1)"},
        build_value_mappings({0: ("none", "green"), 1: ("open", STATE_COLORS["warning"])}),
        width=width,
    )


def create_text_panel(title, markdown):
    return lambda _rewrite_query: text.Panel().title(title).content(markdown).span(12).height(7)

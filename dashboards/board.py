"""What all dashboards share: variables, links, annotations and layout."""

from functools import partial
from itertools import count

from grafana_foundation_sdk.builders import dashboard as builders
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.common import DataSourceRef

from dashboards.queries import add_variable_matchers, build_rate_query

DATA_SOURCE = DataSourceRef("prometheus", "${datasource}")
_DASHBOARD_NAMES = ("fleet", "model", "pipeline", "runbook")
_FIRST_ROW_ID = 1_000  # Panel ids count from 1, so that rules can link to a runbook entry by its position.


def _build_variable(name, query):
    variable = builders.QueryVariable(name).label(name.title()).datasource(DATA_SOURCE).query(query)
    return variable.refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED).sort(models.VariableSort.ALPHABETICAL_ASC)


def _build_multi_value_variable(name, query):
    all_option = models.VariableOption(True, "All", "$__all")
    return _build_variable(name, query).multi(True).include_all(True).all_value(".+").current(all_option)


def _build_annotation(name, color, query, text):
    annotation = builders.AnnotationQuery().name(name).datasource(DATA_SOURCE).icon_color(color).enable(True)
    return annotation.expr(query).step("5s").title_format(name).text_format(text).tag_keys("model")


def assemble_dashboard(name, description, panels_by_row, *, is_per_model=False):
    """Return a dashboard builder. With `is_per_model`, the dashboard shows the one model that a variable selects.

    `panels_by_row` maps each row's title to its panels, as `dashboards.panels` creates them. An empty title adds no
    row header.
    """
    dashboard = (
        builders.Dashboard(f"trimtab: {name.title()}")
        .uid(f"trimtab-{name}")
        .description(description)
        .tags(["trimtab"])
        .readonly()
        .time("now-30m", "now")
        .refresh("10s")
        .timezone("utc")  # Alert summaries also use UTC.
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .with_variable(builders.DatasourceVariable("datasource").label("Data source").type("prometheus"))
        .with_variable(_build_multi_value_variable("job", "label_values(trimtab_worker_ready, job)"))
        .with_variable(
            _build_multi_value_variable("instance", 'label_values(trimtab_worker_ready{job=~"$job"}, instance)')
        )
    )
    if is_per_model:
        dashboard.with_variable(_build_variable("model", 'label_values(trimtab_condition{job=~"$job"}, model)'))
    for other_name in _DASHBOARD_NAMES:
        if other_name != name:
            link = builders.DashboardLink(other_name.title()).type(models.DashboardLinkType.LINK).icon("dashboard")
            dashboard.link(link.url(f"/d/trimtab-{other_name}").keep_time(True).include_vars(True))

    rewrite_query = partial(add_variable_matchers, is_per_model=is_per_model)
    trigger_query = rewrite_query(f"{build_rate_query('retrain_triggers')} > 0")
    dashboard.annotation(_build_annotation("Retrain trigger", "red", trigger_query, "{{model}}"))
    change_query = rewrite_query(f"{build_rate_query('policy_changes', 'model, limit')} > 0")
    changes = _build_annotation("Policy change", "blue", change_query, "{{model}}: the constraint is now {{limit}}")
    # The changes of all models would cover the charts, so they are off by default on the other dashboards.
    dashboard.annotation(changes.enable(is_per_model))

    panel_ids, row_ids = count(1), count(_FIRST_ROW_ID)
    for title, panels in panels_by_row.items():
        if title:
            dashboard.with_row(builders.Row(title).id(next(row_ids)))
        for build_panel in panels:
            dashboard.with_panel(build_panel(rewrite_query).id(next(panel_ids)))
    return dashboard

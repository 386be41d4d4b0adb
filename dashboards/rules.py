"""Prometheus alerting rules."""

import yaml

from dashboards.failures import FAILURES
from dashboards.runbook import get_panel_id
from trimtab.alerts.runbook import RUNBOOK_ENTRIES

_GRAFANA_URL = "http://localhost:3000"
_MODEL_TEMPLATE = "{{ $labels.model }}"
_INFO_ONLY_KINDS = ("feature_drift", "prediction_drift")
_CAUSE_TEMPLATES = frozendict(  # For the kinds whose causes are not features.
    telemetry='{{ range printf "trimtab_open_problems{job=%q,model=%q}" $labels.job $labels.model | query }}'
    " Cause: {{ .Labels.cause }}.{{ end }}"
)


def _build_annotations(alert_name, entry, summary, dashboard_path):
    return {
        "summary": summary,
        "description": " ".join([entry.description, *entry.format_steps(_MODEL_TEMPLATE)]),
        "runbook_url": f"{_GRAFANA_URL}/d/trimtab-runbook?viewPanel={get_panel_id(alert_name)}",
        "dashboard_url": f"{_GRAFANA_URL}/d/trimtab-{dashboard_path}",
    }


def _render_rule_file(group_name, purpose, rules):
    header = (
        f"# {purpose}\n"
        f"# `make dashboards` generates this file. In your copy, replace {_GRAFANA_URL} with your Grafana's URL.\n"
    )
    return header + yaml.safe_dump({"groups": [{"name": group_name, "rules": rules}]}, sort_keys=False, width=110)


def _exclude_silenced_models(query, kind):
    """The range covers a rebalance, and equals the one that keeps a resolved alert's rule firing."""
    if kind is None:
        return query
    return f'({query}) unless on (job, model) max_over_time(trimtab_silenced{{kind="{kind}"}}[2m])'


def render_pipeline_rules():
    rules = []
    for name, failure in FAILURES.items():
        subject = f"{{{{ $labels.{failure.subject_label} }}}}" if failure.subject_label else "trimtab"
        rules.append(
            {
                "alert": name,
                "expr": _exclude_silenced_models(failure.query, failure.alert_kind),
                "for": failure.min_duration,
                "labels": {"severity": failure.severity},
                "annotations": _build_annotations(
                    name, failure.entry, f"{subject}: {failure.entry.title}.", "pipeline"
                ),
            }
        )
    return _render_rule_file("trimtab-pipeline", "Failures of trimtab, which it cannot report itself.", rules)


def render_model_rules():
    rules = []
    for kind, entry in RUNBOOK_ENTRIES.items():
        if kind in _INFO_ONLY_KINDS:
            continue
        # The two-minute range keeps an alert firing while its model moves to another worker.
        firing_query = f'max_over_time(trimtab_alert_firing{{kind="{kind}",severity!="info"}}[2m])'
        cause_query = f"topk(1, trimtab_alert_cause_ratio{{kind='{kind}',job=%q,model=%q,version=%q}})"
        cause_template = (
            f'{{{{ range printf "{cause_query}" $labels.job $labels.model $labels.version | query }}}}'
            " Strongest cause: {{ .Labels.feature }}.{{ end }}"
        )
        summary = f"{_MODEL_TEMPLATE}: {entry.title}.{_CAUSE_TEMPLATES.get(kind, cause_template)}"
        rules.append(
            {
                "alert": f"Trimtab{kind.title().replace('_', '')}",
                "expr": _exclude_silenced_models(
                    f"max by (job, model, version, kind, severity) ({firing_query})", kind
                ),
                "annotations": _build_annotations(kind, entry, summary, f"model?var-model={_MODEL_TEMPLATE}"),
            }
        )
    purpose = "The warning and critical alerts of each model. Load this file only if you do not use [notify]."
    return _render_rule_file("trimtab-models", purpose, rules)

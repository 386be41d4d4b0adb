"""PromQL helpers."""

import re

_SELECTOR_PATTERN = re.compile(r"\b(trimtab_\w+|process_\w+|up)\b(?:\{(.*?)\})?")


def add_variable_matchers(query, *, is_per_model):
    """Add a label matcher for each of the dashboard's variables to every selector in `query`."""
    variable_matchers = ['job=~"$job"', 'instance=~"$instance"']
    if is_per_model:
        variable_matchers.append('model="$model"')

    def rewrite_selector(match):
        metric, existing_matchers = match.groups()
        return f"{metric}{{{','.join(filter(None, [*variable_matchers, existing_matchers]))}}}"

    return _SELECTOR_PATTERN.sub(rewrite_selector, query)


def build_rate_query(counter, by="model"):
    """Return the per-second rate of `trimtab_<counter>_total`, summed by the labels in `by`."""
    return f"sum by ({by}) (rate(trimtab_{counter}_total[$__rate_interval]))"


def build_top_query(series_count, metric, label):
    """Select the series with the highest peaks in the whole time range, so that every step shows the same series."""
    top_series = f"topk({series_count}, max by ({label}) (max_over_time({metric}[$__range] @ end())))"
    return f"max by ({label}) ({metric}) and on ({label}) {top_series}"


def build_problem_query(metric):
    """Select `metric` by model and cause. While it has no series, the result is 0 with the cause "none"."""
    no_problem = 'label_replace(0 * max(trimtab_condition), "cause", "none", "", "")'
    return f"(max by (model, cause) ({metric}) or on () {no_problem})"

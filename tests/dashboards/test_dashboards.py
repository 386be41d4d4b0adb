"""The generated dashboards, Prometheus rules and runbook."""

import re
import shutil
import subprocess

import pytest
import yaml
from support.prometheus import DASHBOARDS, REPOSITORY_ROOT, get_dashboard_queries

from dashboards.__main__ import generate_files
from dashboards.failures import FAILURES
from trimtab.alerts.runbook import RUNBOOK_ENTRIES
from trimtab.outputs.metrics import WorkerCollector
from trimtab.outputs.snapshots import WorkerSnapshot

RULES_DIRECTORY = REPOSITORY_ROOT / "deploy" / "prometheus"
VALID_UNITS = ("percentunit", "short", "none", "s", "bytes", "reqps", "cps")


def read_rules():
    """Return the committed Prometheus rules by alert name."""
    rule_files = [yaml.safe_load(path.read_text()) for path in RULES_DIRECTORY.glob("*.rules.yml")]
    return {rule["alert"]: rule for file in rule_files for group in file["groups"] for rule in group["rules"]}


def read_repository_file(path):
    return (REPOSITORY_ROOT / path).read_text(encoding="utf-8")


def test_committed_files_match_their_source():
    stale_paths = [path for path, content in generate_files().items() if read_repository_file(path) != content]
    assert not stale_paths, "run `make dashboards`"


@pytest.mark.parametrize("name", DASHBOARDS)
def test_dashboard_follows_grafana_linter_rules(name):
    dashboard = DASHBOARDS[name]
    data_source, *variables = dashboard["templating"]["list"]
    expected_data_source = {"type": "datasource", "query": "prometheus", "name": "datasource", "label": "Data source"}
    assert {key: data_source[key] for key in expected_data_source} == expected_data_source
    assert [[variable[key] for key in ("name", "label", "multi", "allValue")] for variable in variables[:2]] == [
        ["job", "Job", True, ".+"],
        ["instance", "Instance", True, ".+"],
    ]
    for variable in variables:
        assert (variable["type"], variable["refresh"], variable["datasource"]["uid"]) == ("query", 2, "${datasource}")
    assert dashboard["editable"] is False
    for panel in (panel for panel in dashboard["panels"] if panel["type"] not in ("row", "text")):
        assert all(panel[key] for key in ("title", "description", "targets"))
        assert panel["datasource"]["uid"] == "${datasource}"
        assert panel["fieldConfig"]["defaults"]["unit"] in VALID_UNITS
    for query in get_dashboard_queries(dashboard).values():
        for metric, matchers in re.findall(r"\b((?:trimtab|process)_\w+|up)\b(\{.*?\})?", query):
            assert matchers.startswith('{job=~"$job",instance=~"$instance"')
            assert not metric.endswith("_total") or f"rate({metric}{matchers}[$__rate_interval])" in query


@pytest.mark.parametrize("name", DASHBOARDS)
def test_dashboard_links_to_all_others(name):
    expected_urls = {f"/d/{other['uid']}" for other_name, other in DASHBOARDS.items() if other_name != name}
    assert {link["url"] for link in DASHBOARDS[name]["links"]} == expected_urls


@pytest.mark.parametrize("name", DASHBOARDS)
def test_panels_have_unique_ids_and_do_not_overlap(name):
    panels = DASHBOARDS[name]["panels"]
    cells = [
        (position["x"] + x, position["y"] + y)
        for position in (panel["gridPos"] for panel in panels)
        for x in range(position["w"])
        for y in range(position["h"])
    ]
    assert len(set(cells)) == len(cells)
    assert max(x for x, _ in cells) == 23
    assert len({panel["id"] for panel in panels}) == len(panels)


def test_queried_metrics_are_exported_and_exported_metrics_are_documented():
    families = WorkerCollector(WorkerSnapshot).collect()
    exported_names = {family.name + "_total" * (family.type == "counter") for family in families}
    queries = [query for dashboard in DASHBOARDS.values() for query in get_dashboard_queries(dashboard).values()]
    assert set(re.findall(r"trimtab_\w+", " ".join([*queries, str(read_rules())]))) <= exported_names
    documented_names = set(re.findall(r"`(\w+)`", read_repository_file("docs/operating.md")))
    assert {name.removeprefix("trimtab_") for name in exported_names} - documented_names == set()


def test_every_rule_links_to_its_runbook_entry():
    panels = DASHBOARDS["runbook"]["panels"]
    titles_by_id = {str(panel["id"]): panel["title"] for panel in panels if panel["type"] == "text"}
    assert set(titles_by_id.values()) == {*RUNBOOK_ENTRIES, *FAILURES}
    for name, rule in read_rules().items():
        kind_match = re.search(r'alert_firing\{kind="(\w+)"', rule["expr"])
        panel_id = rule["annotations"]["runbook_url"].rpartition("=")[2]
        assert titles_by_id[panel_id] == (kind_match[1] if kind_match else name)


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
def test_rules_pass_promtool_cases():
    cases_path = REPOSITORY_ROOT / "tests" / "dashboards" / "rules.yml"
    result = subprocess.run(["promtool", "test", "rules", cases_path], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert all(name in cases_path.read_text() for name in FAILURES)

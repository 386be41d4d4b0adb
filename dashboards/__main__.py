"""Write the generated files into the repository."""

import json
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from dashboards import fleet, model, pipeline, rules, runbook

REPOSITORY_ROOT = Path(__file__).parents[1]


def _encode_dashboard(builder):
    dashboard = json.loads(JSONEncoder().encode(builder.build()))
    for control in (*dashboard["links"], *dashboard["annotations"]["list"]):
        del control["placement"]  # The only value that the SDK allows would hide the control in a menu.
    return json.dumps(dashboard, indent=1) + "\n"


def generate_files():
    """Return the content of each generated file, by its path relative to the repository."""
    modules = {"fleet": fleet, "model": model, "pipeline": pipeline, "runbook": runbook}
    files = {f"dashboards/{name}.json": _encode_dashboard(module.build_dashboard()) for name, module in modules.items()}
    return files | {
        "deploy/prometheus/pipeline.rules.yml": rules.render_pipeline_rules(),
        "deploy/prometheus/models.rules.yml": rules.render_model_rules(),
        "docs/runbook.md": runbook.render_markdown(),
    }


if __name__ == "__main__":
    for path, content in generate_files().items():
        (REPOSITORY_ROOT / path).write_text(content, encoding="utf-8")

"""Each format end to end: `init`, `check`, `replay` and a worker's metrics, with the mapping that `init` writes."""

import tomllib

import pandas as pd
import pytest
from producers.messages import FEATURE_NAMES, FORMATS_REQUIRING_JAVA, MESSAGE_BUILDERS
from support import traffic
from support.brokers import has_java

from trimtab.cli.main import main

pytestmark = pytest.mark.real_kafka
FORMAT_NAMES = [name for name in MESSAGE_BUILDERS if has_java() or name not in FORMATS_REQUIRING_JAVA]


def test_every_format_gives_the_results_of_plain_json(deployment, get_messages, source_rows, shared_registry, capsys):
    directory, row_count, model_sections = deployment.directory, len(source_rows), []
    deployment.write_reference(traffic.make_reference()[[*FEATURE_NAMES, "prediction", "label"]])
    for format_name in FORMAT_NAMES:
        messages, model_table = get_messages(format_name)
        deployment.publish_messages(messages)
        config_path = directory / f"{format_name}.toml"
        main(
            [
                "init",
                f"--bootstrap-servers={deployment.broker.address}",
                f"--prefix={deployment.prefix}",
                "--model=eta",
                *[f"--{role}={source['topic']}" for role, source in model_table.items()],
                f"--registry={shared_registry.url}",
                f"--reference={directory}/reference.csv",
                "--set=metrics.port=0",
                f"--out={config_path}",
            ]
        )
        main(["check", f"--config={config_path}"])
        output = capsys.readouterr().out
        assert "1,500 of 1,500 labels (100%)" in output, output
        assert "half come within 5.01 s" in output, output
        assert "note" not in output, output
        inferred_source = tomllib.loads(config_path.read_text())["models"]["eta"]["predictions"]
        assert inferred_source.get("format") == model_table["predictions"].get("format")

        main(["replay", f"--config={config_path}", "--since=earliest", f"--out={directory / format_name}"])
        decisions, expected = (pd.read_csv(directory / name / "decisions.csv") for name in (format_name, "plain"))
        if format_name == "debezium":  # Each update repeats its prediction, and duplicates count in the update cadence.
            assert decisions.id.equals(expected.id)
            assert (decisions.accepted == expected.accepted).mean() > 0.95
        else:
            pd.testing.assert_frame_equal(decisions, expected, obj=format_name)

        config_header, _, model_section = config_path.read_text().partition("[models.eta]")
        # One worker runs all formats, so each model is named after its format. Its records still say "eta".
        if model_path := inferred_source.get("model"):
            model_section = model_section.replace(
                f'predictions.model = "{model_path}"', f"""predictions.where = {{ "{model_path} | 'eta'" = "eta" }}"""
            )
        model_sections.append(f"[models.{format_name}]{model_section}")
    deployment.config_path.write_text(config_header + "".join(model_sections))

    worker = deployment.start_worker()
    statuses = {
        format_name: deployment.wait_for_status(format_name, lambda status: status["labels_joined"] == row_count)
        for format_name in FORMAT_NAMES
    }
    metrics = deployment.scrape_metrics(worker)
    for format_name, status in statuses.items():
        assert metrics["trimtab_predictions_total", format_name] == status["predictions"] == row_count
        assert (status["labels"], status["dead_letters"]) == (row_count, 0)
        for counter in ("rejections", "intervals_covered", "accepted_bad"):
            assert status[counter] == pytest.approx(statuses["plain"][counter], abs=15), (format_name, counter)

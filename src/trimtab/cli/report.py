"""`trimtab report`."""

import argparse
from functools import partial
from pathlib import Path

lazy from msgspec.structs import replace

from trimtab.cli.options import (
    Subparsers,
    add_command,
    add_json_option,
    add_kafka_options,
    format_json,
    resolve_kafka_config,
)
from trimtab.cli.progress import open_progress_bar
from trimtab.cli.status import read_status
from trimtab.cli.time_range import add_time_range_options, resolve_time_range
from trimtab.errors import ConfigError, InputError
lazy from trimtab.history.model_state import read_model_state
lazy from trimtab.history.report import FILE_NAMES, ReportSummary, write_history_report
lazy from trimtab.history.rows import open_model_history
lazy from trimtab.outputs.metrics_text import format_metric_value
lazy from trimtab.outputs.text import escape_control_characters


def register_command(commands: Subparsers) -> None:
    parser = add_command(commands, "report", "write the report and metrics.csv of a model's recorded traffic")
    parser.epilog = "The range must be within the retention of trimtab's topics: 7 days by default."
    parser.add_argument("model", metavar="MODEL")
    add_time_range_options(parser, default_since="1d")
    parser.add_argument("--out", type=Path, default=Path("out"), metavar="DIR", help="default: out")
    parser.add_argument(
        "--metrics-window",
        metavar="X",
        help="the window of metrics.csv: a number of predictions, or a duration such as 1h; default: the model's",
    )
    add_json_option(parser, "print the summary as JSON")
    add_kafka_options(parser)
    parser.set_defaults(run_command=run_command)


def run_command(options: argparse.Namespace) -> None:
    kafka, time_range, model = resolve_kafka_config(options), resolve_time_range(options), options.model
    cluster, read_latest_status = kafka.create_cluster_client(), partial(read_status, kafka, model)
    status = read_latest_status()
    state = read_model_state(cluster, kafka.topics, model)
    if not state or not state.get_context():
        advice = "Try again after the next checkpoint, within 2 minutes." if status.task else status.state
        raise InputError(f"no checkpoint of {model} has its task yet. {advice}")
    if options.metrics_window is not None:
        try:
            state.settings = replace(state.settings, metrics_window=options.metrics_window)
        except ValueError as error:
            raise ConfigError(f"--metrics-window: {error}.") from error
    with (
        open_progress_bar("Reading records, then rows") as report_progress,
        open_model_history(cluster, kafka.topics, state, time_range, report_progress) as history,
    ):
        summary = write_history_report(cluster, kafka.topics, history, read_latest_status, options.out, report_progress)
    print(format_json(summary) if options.json else _format_summary(summary, options.out))


def _format_summary(summary: ReportSummary, output_directory: Path) -> str:
    lines = [
        f"{summary.model}, from {summary.start[:19]}Z to {summary.end[:19]}Z",
        f"predictions {summary.prediction_count:,}, labels {summary.label_count:,}, alerts {summary.alert_count:,}",
        ", ".join(f"{name} {format_metric_value(value)}" for name, value in summary.metrics.items()),
        *summary.gaps,
        *summary.notes,
        f"Wrote {', '.join(FILE_NAMES)} to {output_directory}.",
    ]
    return "\n".join(escape_control_characters(line) for line in lines if line)

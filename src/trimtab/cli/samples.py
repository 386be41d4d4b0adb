"""`trimtab samples`."""

import argparse
import sys
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from time import time

from trimtab.cli.options import (
    Subparsers,
    add_command,
    add_json_option,
    add_kafka_options,
    format_json,
    resolve_kafka_config,
)
from trimtab.cli.progress import open_progress_bar
from trimtab.cli.signals import exit_on_sigterm
from trimtab.cli.status import read_status
from trimtab.cli.time_range import add_time_range_options, resolve_time_range
from trimtab.errors import ConfigError, InputError
lazy from trimtab.alerts.retrain import RetrainData
lazy from trimtab.broker.samples import (
    RowFilter,
    compute_trigger_mask,
    compute_version_mask,
    get_trigger_range,
    read_latest_trigger,
)
lazy from trimtab.files.csv_export import write_csv_table
lazy from trimtab.files.export_table import ExportTable
lazy from trimtab.files.parquet_export import write_parquet_table
lazy from trimtab.history.recent_rows import RowSelection, open_recent_rows
lazy from trimtab.streams.clock import format_timestamp
lazy from trimtab.streams.time_range import TimeRange


def register_command(commands: Subparsers) -> None:
    parser = add_command(commands, "samples", "export a model's most recent labeled rows, as CSV or Parquet")
    parser.add_argument("model", metavar="MODEL")
    selection = parser.add_mutually_exclusive_group()
    selection.add_argument("--unlabelled", action="store_true", help="export the rows that have no label instead")
    selection.add_argument("--trigger", action="store_true", help="export the rows of the latest retrain trigger")
    limit = parser.add_mutually_exclusive_group()
    limit.add_argument("--count", type=int, default=1_000, metavar="N", help="export the latest N rows; default: 1000")
    limit.add_argument("--all", action="store_true", help="export every selected row")
    add_time_range_options(parser)
    parser.add_argument("--among", type=int, metavar="N", help="select only from the latest N predictions")
    parser.add_argument("--model-version", metavar="V", help="default: every version, with a row for each")
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="Parquet if it ends in .parquet, else CSV; default: standard output"
    )
    add_json_option(parser, "print a summary as JSON; requires --out")
    add_kafka_options(parser)
    parser.set_defaults(run_command=run_command)


@exit_on_sigterm()
def run_command(options: argparse.Namespace) -> None:
    _validate_options(options)
    time_range, kafka, model = resolve_time_range(options), resolve_kafka_config(options), options.model
    status, cluster, trigger = read_status(kafka, model), kafka.create_cluster_client(), None
    if options.trigger and not (trigger := read_latest_trigger(cluster, kafka.topics, model)):
        raise InputError(f"{model} has had no retrain trigger.")
    selection = _build_selection(options, time_range, trigger)
    with ExitStack() as exit_stack:
        with open_progress_bar("Reading records") as report_progress:
            opened_rows = open_recent_rows(cluster, kafka.topics, status, selection, time(), report_progress)
            rows = exit_stack.enter_context(opened_rows)
        if not rows.history.row_count:
            problem = f"{kafka.topics.blocks} holds no prediction of {model} in the requested range."
            raise InputError(" ".join(filter(None, [problem, rows.history.describe_deletion()])))
        table = ExportTable(rows.read_chunks, with_labels=selection.is_labeled)
        _write_table(table, options.out)
    warnings = rows.list_warnings()
    if trigger and not rows.has_reached_limit and table.row_count < len(trigger.rows):
        warnings.append(f"Found {table.row_count} of the trigger's {len(trigger.rows)} rows.")
    _print_summary(options, table, warnings)


def _validate_options(options: argparse.Namespace) -> None:
    for flag, value in (("--count", options.count), ("--among", options.among)):
        if value is not None and value < 1:
            raise ConfigError(f"{flag} must be at least 1, got {value}.")
    if options.json and not options.out:
        raise ConfigError("--json requires --out, because the rows would otherwise be on standard output too.")
    if options.out and not options.out.parent.is_dir():
        raise ConfigError(f"--out: the directory {options.out.parent} does not exist.")


def _build_selection(options: argparse.Namespace, time_range: TimeRange, trigger: RetrainData | None) -> RowSelection:
    filters: list[RowFilter] = []
    if options.model_version is not None:
        filters.append(partial(compute_version_mask, options.model_version))
    if trigger:
        filters.append(partial(compute_trigger_mask, trigger))
    if trigger and not options.among:  # Otherwise the later predictions are needed, to be counted.
        trigger_range = get_trigger_range(trigger)
        time_range = TimeRange(max(time_range.since, trigger_range.since), min(time_range.until, trigger_range.until))
    return RowSelection(
        time_range=time_range,
        is_labeled=not options.unlabelled,
        filters=filters,
        max_count=None if options.all else options.count,
        max_candidate_count=options.among,
    )


def _write_table(table: ExportTable, path: Path | None) -> None:
    if path and path.suffix.lower() == ".parquet":
        write_parquet_table(path, table)
        return
    with path.open("w", newline="", encoding="utf-8") if path else nullcontext(sys.stdout) as file:
        write_csv_table(file, table)


def _print_summary(options: argparse.Namespace, table: ExportTable, warnings: list[str]) -> None:
    first, last = map(format_timestamp, (table.first_time, table.last_time)) if table.row_count else (None, None)
    if options.json:
        period = {"first_timestamp": first, "last_timestamp": last}
        print(format_json({"rows": table.row_count, **period, "warnings": warnings}))
        return
    period_text = f", from {first[:19]}Z to {last[:19]}Z" if first and last else ""
    print(f"Exported {table.row_count:,} rows{period_text}.", *warnings, sep="\n", file=sys.stderr)

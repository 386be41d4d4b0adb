"""`trimtab compare`."""

import argparse
import sys
from math import inf, nan

lazy import msgspec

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
from trimtab.errors import ConfigError
lazy from trimtab.history.comparison import compare_recorded_versions
lazy from trimtab.outputs.comparison_text import format_comparison
lazy from trimtab.quality.comparison.verdict import Criterion

_EXIT_CODE_BY_VERDICT = frozendict(better=0, no_worse=0, worse=1, unknown=3)
_ROLLOUT = "rollout"
_ERROR_EXIT_CODE = 2  # The usual 1 would read as the verdict `worse`.


def register_command(commands: Subparsers) -> None:
    parser = add_command(commands, "compare", "decide whether version B of a model is worse than version A")
    parser.epilog = (
        "The exit code is 0 if B is better or no worse, 1 if it is worse, 3 if that is not yet known, and 2 for an "
        "error. The verdict stays valid however often the command is run. `--since rollout` is an hour before the "
        "newer version's first prediction."
    )
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("a", metavar="A", help="the current version; '' for predictions that name no version")
    parser.add_argument("b", metavar="B", help="the candidate version")
    parser.add_argument(
        "--metric", help="the metric of the verdict; default: mae, f1 for two classes, or accuracy for more"
    )
    parser.add_argument(
        "--margin",
        default="5%",
        metavar="X",
        help="the largest loss that is no worse: a number in the metric's unit, or a percentage of A's distance from "
        "the metric's best value; default: %(default)s",
    )
    parser.add_argument("--confidence", type=float, default=0.95, metavar="X", help="default: %(default)s")
    add_time_range_options(parser, default_since=_ROLLOUT)
    add_json_option(parser)
    add_kafka_options(parser)
    parser.set_defaults(run_command=run_command, error_exit_code=_ERROR_EXIT_CODE)


def run_command(options: argparse.Namespace) -> None:
    model, names, criterion = options.model, (options.a, options.b), _build_criterion(options)
    if options.a == options.b:
        raise ConfigError(f"A and B must be different versions, got {options.a!r} twice.")
    if starts_at_rollout := options.since == _ROLLOUT:
        options.since = "earliest"
    kafka, time_range = resolve_kafka_config(options), resolve_time_range(options)
    status = read_status(kafka, model)
    with open_progress_bar("Reading records") as report_progress:
        comparison = compare_recorded_versions(
            kafka.create_cluster_client(),
            kafka.topics,
            status,
            names,
            criterion=criterion,
            time_range=time_range,
            starts_at_rollout=starts_at_rollout,
            report_progress=report_progress,
        )
    if options.json:
        print(format_json({"model": model, "versions": names} | msgspec.structs.asdict(comparison)))
    else:
        print(format_comparison(model, names, comparison))
    if exit_code := _EXIT_CODE_BY_VERDICT[comparison.verdict]:
        sys.exit(exit_code)


def _build_criterion(options: argparse.Namespace) -> Criterion:
    is_relative = options.margin.endswith("%")
    try:
        margin = float(options.margin.removesuffix("%")) / (100 if is_relative else 1)
    except ValueError:
        margin = nan
    if not 0 <= margin < inf:
        raise ConfigError(f"--margin must be a number or a percentage of at least 0, got {options.margin!r}.")
    if not 0.5 <= options.confidence < 1:
        raise ConfigError(f"--confidence must be at least 0.5 and below 1, got {options.confidence:g}.")
    return Criterion(
        metric=options.metric, margin=margin, is_margin_relative=is_relative, confidence=options.confidence
    )

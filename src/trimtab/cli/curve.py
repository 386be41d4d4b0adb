"""`trimtab curve`."""

import argparse
from pathlib import Path

lazy import msgspec

from trimtab.cli.options import (
    Subparsers,
    add_command,
    add_json_option,
    add_kafka_options,
    format_json,
    resolve_kafka_config,
)
from trimtab.cli.status import read_statuses
from trimtab.errors import ConfigError, InputError
lazy from trimtab.calibration.certify import certify_curve
lazy from trimtab.outputs.text import format_curve
lazy from trimtab.status import ModelStatus


def register_command(commands: Subparsers) -> None:
    parser = add_command(commands, "curve", "show the risk at each rejection rate, to choose a target")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("model", nargs="?", metavar="MODEL", help="a model that a worker monitors")
    source.add_argument("--replay", type=Path, metavar="DIR", help="the output directory of `trimtab replay`")
    parser.add_argument("--model-version", metavar="V", help="default: the version with the most predictions")
    parser.add_argument(
        "--max-risk", type=float, metavar="X", help="the risk to certify; default: the model's max_risk"
    )
    parser.add_argument("--confidence", type=float, default=0.95, metavar="X", help="default: 0.95")
    add_json_option(parser)
    add_kafka_options(parser)
    parser.set_defaults(run_command=run_command)


def run_command(options: argparse.Namespace) -> None:
    for flag, value in (("--confidence", options.confidence), ("--max-risk", options.max_risk)):
        if value is not None and not 0 < value < 1:
            raise ConfigError(f"{flag} must be between 0 and 1, got {value:g}.")
    if options.replay:
        status = _read_replay_status(options.replay / "status.json")
    else:
        status = read_statuses(resolve_kafka_config(options), options.model)[options.model]
    versions = [version for name, version in status.versions.items() if options.model_version in (None, name)]
    version = max(versions, key=lambda version: version.predictions, default=None)
    if version is None or not version.risk_curve:
        raise InputError(f"{status.model} has no such version, or the version has too few labels for a curve.")
    curve = certify_curve(version.risk_curve, options.max_risk or status.max_risk or 1, options.confidence)
    print(format_json(curve) if options.json else format_curve(curve))


def _read_replay_status(path: Path) -> ModelStatus:
    try:
        return msgspec.json.decode(path.read_bytes(), type=ModelStatus)
    except msgspec.DecodeError as error:
        raise InputError(f"{path} is not from `trimtab replay`: {error}") from error

"""`trimtab status`."""

import argparse
from time import time

from trimtab.cli.options import (
    Subparsers,
    add_command,
    add_json_option,
    add_kafka_options,
    format_json,
    resolve_kafka_config,
)
from trimtab.errors import InputError
lazy from trimtab.broker.statuses import StatusTable
lazy from trimtab.config import KafkaConfig
lazy from trimtab.outputs.text import format_statuses
lazy from trimtab.status import ModelStatus


def register_command(commands: Subparsers) -> None:
    parser = add_command(commands, "status", "show each model's state, the reason for it, and what to do")
    parser.add_argument("model", nargs="?", metavar="MODEL", help="default: all models")
    add_json_option(parser, "print JSON, with the exact totals since the first event")
    add_kafka_options(parser)
    parser.set_defaults(run_command=run_command)


def run_command(options: argparse.Namespace) -> None:
    statuses = read_statuses(resolve_kafka_config(options), options.model)
    if options.json:
        print(format_json({"models": statuses}))
    else:
        print(format_statuses(list(statuses.values()), time()) or "No worker has reported on any model yet.")


def read_statuses(kafka: KafkaConfig, model: str | None) -> dict[str, ModelStatus]:
    """Return the latest status of `model`, or of all models if it is None. Raises InputError for an unknown model."""
    with kafka.create_cluster_client().open_reader([kafka.topics.status]) as reader:
        statuses = StatusTable().apply_records(reader.read_to_end())
    if model and model not in statuses:
        raise InputError(f"no worker has reported on a model {model!r}. Known models: {', '.join(statuses) or 'none'}.")
    return {model: statuses[model]} if model else statuses


def read_status(kafka: KafkaConfig, model: str) -> ModelStatus:
    """Return the latest status of `model`. Raises InputError if it is unknown or empty."""
    if not model:
        raise InputError("MODEL must not be empty.")
    return read_statuses(kafka, model)[model]


def require_known_model(kafka: KafkaConfig, model: str) -> None:
    """Raise InputError unless a worker has published a status for `model`."""
    read_statuses(kafka, model)

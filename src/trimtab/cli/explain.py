"""`trimtab explain`."""

import argparse

from trimtab.cli.options import (
    Subparsers,
    add_command,
    add_json_option,
    add_kafka_options,
    format_json,
    resolve_kafka_config,
)
from trimtab.cli.status import require_known_model
from trimtab.errors import InputError
lazy from trimtab.explain.explanation import explain_request
lazy from trimtab.explain.text import format_explanation


def register_command(commands: Subparsers) -> None:
    parser = add_command(commands, "explain", "show why one request got its verdict")
    parser.epilog = "The request must be within the retention of the block and history topics: 7 days by default."
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("id", metavar="ID", help="the request's id")
    add_json_option(parser)
    add_kafka_options(parser)
    parser.set_defaults(run_command=run_command)


def run_command(options: argparse.Namespace) -> None:
    kafka = resolve_kafka_config(options)
    try:
        explanation = explain_request(kafka.create_cluster_client(), kafka.topics, options.model, options.id)
    except InputError:
        require_known_model(kafka, options.model)  # A mistyped model name is the more likely cause.
        raise
    print(format_json(explanation) if options.json else format_explanation(explanation))

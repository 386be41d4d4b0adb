"""`trimtab reference accept`."""

import argparse
from uuid import uuid4

from trimtab.cli.options import Subparsers, add_command, add_kafka_options, resolve_kafka_config
from trimtab.cli.worker_commands import send_worker_command
lazy from trimtab.protocol.blocks import Command


def register_command(commands: Subparsers) -> None:
    reference_parser = add_command(commands, "reference", "change the data that live traffic is compared with")
    actions = reference_parser.add_subparsers(metavar="ACTION", required=True)
    parser = add_command(actions, "accept", "use the latest inputs as the reference")
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument(
        "--errors", action="store_true", help="also use the latest errors; this resets the tolerance and max_risk"
    )
    add_kafka_options(parser)
    parser.set_defaults(run_command=run_command)


def run_command(options: argparse.Namespace) -> None:
    command = Command("accept_inputs_and_errors" if options.errors else "accept_inputs", uuid4().hex)
    send_worker_command(resolve_kafka_config(options), options.model, command)
    print(f"The latest {'inputs and errors' if options.errors else 'inputs'} of {options.model} are now its reference.")

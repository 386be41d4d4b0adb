"""`trimtab model remove` and `reset`."""

import argparse
from uuid import uuid4

from trimtab.cli.options import (
    Subparsers,
    add_command,
    add_json_option,
    add_kafka_options,
    format_json,
    resolve_kafka_config,
)
from trimtab.cli.status import require_known_model
from trimtab.cli.worker_commands import run_worker_command, send_worker_command, wait_for_status
from trimtab.errors import BrokerError, ConfigError
lazy from trimtab.agents.configuration.publisher import read_current_config
lazy from trimtab.broker.config_log import read_config_log
lazy from trimtab.protocol.blocks import Command

_HANDOVER_TIMEOUT_SECONDS = 90.0  # Workers first decode the records that precede a new configuration, for up to 60 s.


def register_command(commands: Subparsers) -> None:
    model_parser = add_command(commands, "model", "retire a model, or start one afresh")
    actions = model_parser.add_subparsers(metavar="ACTION", required=True)
    remove = add_command(actions, "remove", "delete a model's state, alerts, metrics, policies and status")
    remove.epilog = (
        "First drop the model from the configuration, and stop its guards. "
        "A guard that still sends events creates the model again, with the default settings."
    )
    reset = add_command(actions, "reset", "discard the checkpoint of a model that is set aside, and start it afresh")
    for parser, run_action in ((remove, run_remove), (reset, run_reset)):
        parser.add_argument("model", metavar="MODEL")
        parser.add_argument("--yes", action="store_true", help="required, because the deletion cannot be undone")
        add_json_option(parser)
        add_kafka_options(parser)
        parser.set_defaults(run_command=run_action)


def run_remove(options: argparse.Namespace) -> None:
    kafka, model = resolve_kafka_config(options), options.model
    require_known_model(kafka, model)
    shared = read_current_config(read_config_log(kafka.create_cluster_client(), kafka.topics.config))
    if shared and model in shared.tables.get("models", {}):
        raise ConfigError(
            f"{model} is in the group's configuration. Delete its table from the file, run `trimtab config apply`, "
            "and then remove it."
        )
    _require_confirmation(options, f"the state, the policies and the status of {model}")
    is_dropped, _ = wait_for_status(
        kafka, model, lambda status: not (status and status.configured), _HANDOVER_TIMEOUT_SECONDS
    )
    if not is_dropped:
        raise BrokerError(
            f"no worker has taken up the configuration without {model} in {_HANDOVER_TIMEOUT_SECONDS:.0f} s, so "
            "nothing was removed. Check `trimtab status`."
        )
    run_worker_command(kafka, model, Command("remove", uuid4().hex))
    print(format_json({"model": model, "removed": True}) if options.json else f"Removed {model}.")


def run_reset(options: argparse.Namespace) -> None:
    kafka, model = resolve_kafka_config(options), options.model
    _require_confirmation(options, f"the checkpoint of {model}, with its totals, its calibration and its waiting rows")
    send_worker_command(kafka, model, Command("reset", uuid4().hex))
    print(format_json({"model": model, "reset": True}) if options.json else f"{model} has started afresh.")


def _require_confirmation(options: argparse.Namespace, deleted_data: str) -> None:
    if not options.yes:
        raise ConfigError(f"this deletes {deleted_data}, and cannot be undone. To confirm, add --yes.")

"""`trimtab policy history`, `pin` and `unpin`."""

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
from trimtab.cli.worker_commands import send_worker_command
from trimtab.errors import InputError
lazy from trimtab.broker.history import find_bundle, read_latest_policies
lazy from trimtab.outputs.text import escape_control_characters
lazy from trimtab.protocol.blocks import Command
lazy from trimtab.protocol.policy import Policy
lazy from trimtab.streams.clock import format_timestamp


def register_command(commands: Subparsers) -> None:
    policy_parser = add_command(commands, "policy", "list, freeze or roll back policies")
    actions = policy_parser.add_subparsers(metavar="ACTION", required=True)
    history = add_command(actions, "history", "list the policy changes, with the reason for each")
    history.add_argument("--all", action="store_true", help="also list each small threshold adjustment")
    history.add_argument("--limit", type=int, default=50, metavar="N", help="list the latest N; default: 50")
    add_json_option(history)
    pin = add_command(actions, "pin", "freeze the current policy, or roll back to an earlier one")
    unpin = add_command(actions, "unpin", "resume automatic policy updates")
    for parser, run_action in ((history, run_history), (pin, run_pin), (unpin, run_unpin)):
        parser.add_argument("model", metavar="MODEL")
        parser.add_argument("--model-version", metavar="V", help="default: every version")
        add_kafka_options(parser)
        parser.set_defaults(run_command=run_action)
    pin.add_argument("policy", nargs="?", type=int, metavar="POLICY", help="a number from `trimtab policy history`")


def run_history(options: argparse.Namespace) -> None:
    kafka = resolve_kafka_config(options)
    require_known_model(kafka, options.model)
    cluster, limit = kafka.create_cluster_client(), max(options.limit, 1)
    policies = read_latest_policies(cluster, kafka.topics, options.model, options.model_version, limit, options.all)
    if options.json:
        print(format_json(policies))
        return
    print(f"{'policy':<16}  {'time':<20}  {'version':<8}  {'threshold':>9}  reason")
    for policy in policies:
        print(escape_control_characters(_format_history_row(policy)))


def _format_history_row(policy: Policy) -> str:
    timestamp = f"{format_timestamp(policy.time)[:19]}Z" if policy.time else "before traffic"
    model_version = policy.model_version or "-"
    threshold = policy.rule.resolve_thresholds().threshold
    return f"{policy.version:<16}  {timestamp:<20}  {model_version:<8}  {threshold:>9.4g}  {policy.reason}"


def run_pin(options: argparse.Namespace) -> None:
    kafka = resolve_kafka_config(options)
    command = Command("pin", uuid4().hex, options.model_version)
    if options.policy is not None:
        command.rollback = find_bundle(kafka.create_cluster_client(), kafka.topics, options.model, options.policy)
        if not command.rollback:
            raise InputError(
                f"{kafka.topics.history} does not hold policy {options.policy} of {options.model}. "
                f"List the policies with `trimtab policy history {options.model}`."
            )
        command.version = options.model_version or command.rollback.policy.model_version
    status = send_worker_command(kafka, options.model, command)
    print(f"Pinned. Guards of {options.model} now get policy {status.policy_version}, until `trimtab policy unpin`.")


def run_unpin(options: argparse.Namespace) -> None:
    command = Command("unpin", uuid4().hex, options.model_version)
    send_worker_command(resolve_kafka_config(options), options.model, command)
    print(f"Unpinned. The policy of {options.model} is updated automatically again.")

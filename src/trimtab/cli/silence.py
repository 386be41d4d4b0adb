"""`trimtab silence`."""

import argparse
from time import time
from uuid import uuid4

from trimtab.cli.options import (
    Subparsers,
    add_command,
    add_json_option,
    add_kafka_options,
    format_json,
    resolve_kafka_config,
)
from trimtab.cli.status import read_statuses
from trimtab.cli.worker_commands import send_worker_command
from trimtab.errors import ConfigError, InputError
lazy from trimtab.alerts.tracker import describe_unknown_kinds
lazy from trimtab.outputs.text import describe_silence, escape_control_characters
lazy from trimtab.protocol.blocks import Command
lazy from trimtab.protocol.silences import MAX_COMMENT_LENGTH, MAX_SILENCE_SECONDS, Silence
lazy from trimtab.settings import parse_duration
lazy from trimtab.status import ModelStatus


def register_command(commands: Subparsers) -> None:
    parser = add_command(commands, "silence", "stop a model's notifications for some time, or list or end silences")
    parser.epilog = (
        "Alerts, the model's condition and retrain triggers are not affected. "
        "An alert that is still open when its silence ends is notified then."
    )
    parser.add_argument("model", nargs="?", metavar="MODEL", help="optional with --list")
    actions = parser.add_mutually_exclusive_group(required=True)
    actions.add_argument(
        "--for",
        dest="duration",
        metavar="DURATION",
        help="such as 30m or 1h, and at most 30d; replaces an earlier silence of the same kind",
    )
    actions.add_argument("--end", action="store_true", help="end all of the model's silences, or those of --kind")
    actions.add_argument("--list", action="store_true", help="list the active silences")
    parser.add_argument(
        "--kind", action="append", default=[], help="a kind of alert, such as no_traffic; repeatable; default: all"
    )
    parser.add_argument("--comment", default="", metavar="TEXT", help="the reason, which `trimtab status` shows")
    add_json_option(parser, "print the active silences as JSON")
    add_kafka_options(parser)
    parser.set_defaults(run_command=run_command)


def run_command(options: argparse.Namespace) -> None:
    _validate_options(options)
    kafka = resolve_kafka_config(options)
    if options.list:
        statuses = list(read_statuses(kafka, options.model).values())
    else:
        statuses = [send_worker_command(kafka, options.model, _build_command(options))]
        if options.end and options.kind and any(silence.kind is None for silence in statuses[0].silences):
            raise InputError(
                f"{options.model} has a silence of all kinds, which still includes {', '.join(options.kind)}. "
                "End it with --end and no --kind."
            )
    now, listed_kinds = time(), options.kind if options.list else []
    silences = {
        status.model: [
            silence
            for silence in status.silences
            if silence.ends_at > now and (not listed_kinds or any(map(silence.includes_kind, listed_kinds)))
        ]
        for status in statuses
    }
    if options.json:
        print(format_json({"silences": {model: entries for model, entries in silences.items() if entries}}))
        return
    lines = [f"{model}: {describe_silence(silence, now)}" for model, entries in silences.items() for silence in entries]
    lines = lines or [f"{options.model} has no silence." if options.model else "No model has a silence."]
    if options.duration and (kinds := _list_notifying_kinds(statuses[0])):
        lines.append(f"These open alerts are not silenced: {', '.join(kinds)}.")
    print("\n".join(map(escape_control_characters, lines)))


def _validate_options(options: argparse.Namespace) -> None:
    if not options.model and not options.list:
        raise ConfigError("--for and --end need a MODEL.")
    if problem := describe_unknown_kinds(options.kind):
        raise ConfigError(f"--kind: {problem}.")
    if options.comment and options.duration is None:
        raise ConfigError("--comment needs --for.")
    if len(options.comment) > MAX_COMMENT_LENGTH:
        raise ConfigError(f"--comment must have at most {MAX_COMMENT_LENGTH} characters, got {len(options.comment)}.")


def _build_command(options: argparse.Namespace) -> Command:
    if options.end:
        return Command("end_silences", uuid4().hex, kinds=options.kind)
    try:
        duration_seconds = parse_duration(options.duration)
    except ValueError as error:
        raise ConfigError(f"--for: {error}.") from error
    if duration_seconds > MAX_SILENCE_SECONDS:
        raise ConfigError(f"--for must be at most {MAX_SILENCE_SECONDS / 86_400:.0f}d, got {options.duration}.")
    # The end is absolute, so a command that is read late, or again after a crash, does not extend the silence.
    ends_at, comment = time() + duration_seconds, options.comment.encode(errors="replace").decode()
    return Command(
        "silence", uuid4().hex, silences=[Silence(kind, ends_at, comment) for kind in options.kind or [None]]
    )


def _list_notifying_kinds(status: ModelStatus) -> list[str]:
    paging_kinds = dict.fromkeys(alert.kind for alert in status.alerts if alert.severity != "info")
    return [kind for kind in paging_kinds if not any(silence.includes_kind(kind) for silence in status.silences)]

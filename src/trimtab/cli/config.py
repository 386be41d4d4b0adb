"""`trimtab config apply` and `show`."""

import argparse
from typing import Any

lazy import msgspec
lazy import tomlkit
lazy from msgspec.structs import replace

from trimtab.cli.options import (
    DEFAULT_CONFIG_PATH,
    Subparsers,
    add_command,
    add_json_option,
    add_kafka_options,
    format_json,
    resolve_kafka_config,
)
from trimtab.errors import ConfigError
lazy from trimtab.agents.configuration.difference import ConfigChange, compare_configs
lazy from trimtab.agents.configuration.publisher import publish_config, read_current_config, validate_config
lazy from trimtab.agents.configuration.shared import SharedConfig
lazy from trimtab.broker.config_log import read_config_log
lazy from trimtab.broker.provisioning import create_topics
lazy from trimtab.config import load_config_file
lazy from trimtab.outputs.text import escape_control_characters
lazy from trimtab.protocol.naming import hash_feature_names
lazy from trimtab.streams.clock import format_timestamp


def register_command(commands: Subparsers) -> None:
    config_parser = add_command(commands, "config", "change or show the configuration that all workers share")
    actions = config_parser.add_subparsers(metavar="ACTION", required=True)
    apply = add_command(actions, "apply", "validate the file, print the difference, and publish it to the workers")
    apply.epilog = "It asks no question, and publishes nothing if the content is unchanged. An old file rolls back."
    apply.add_argument("--dry-run", action="store_true", help="validate and print, but write nothing to Kafka")
    show = add_command(actions, "show", "print the group's current configuration")
    for parser, run_action in ((apply, run_apply), (show, run_show)):
        add_json_option(parser)
        add_kafka_options(parser)
        parser.set_defaults(run_command=run_action)


def run_apply(options: argparse.Namespace) -> None:
    file, kafka = load_config_file(options.config or DEFAULT_CONFIG_PATH), resolve_kafka_config(options)
    content, cluster = SharedConfig.from_file(file), kafka.create_cluster_client()
    validate_config(replace(file.config, kafka=kafka), content)
    log = read_config_log(cluster, kafka.topics.config)
    previous_content, previous_number = read_current_config(log), len(log.versions)
    is_changed = not previous_content or previous_content.compute_content_hash() != content.compute_content_hash()
    excluded_names = [name for model in file.config.models.values() for name in model.exclude_features]
    changes = _restore_names(compare_configs(previous_content or SharedConfig(), content), excluded_names)
    if not options.json:
        for line in _format_changes(changes):
            print(escape_control_characters(line), flush=True)
    if is_published := is_changed and not options.dry_run:
        if not log.versions:
            create_topics(cluster, kafka)
        log = publish_config(kafka, log, content, "config apply")
    variables = file.config.list_secret_variables()
    if options.json:
        result = {"version": len(log.versions), "previous_version": previous_number, "changed": is_changed}
        print(format_json(result | {"published": is_published, "changes": changes, "variables": variables}))
    elif not is_changed:
        print(f"No change. The group has this configuration as version {previous_number}.")
    else:
        if variables:
            print(f"Each worker needs these environment variables: {', '.join(variables)}.")
        if is_published:
            print(f"Published version {len(log.versions)}. Running workers take it up by themselves.")
        else:
            print(f"Dry run. This would be version {previous_number + 1}.")


def _restore_names(changes: list[ConfigChange], excluded_names: list[str]) -> list[ConfigChange]:
    """Kafka has only the hashes of excluded names. Show those that the file lists as it spells them."""
    name_by_hash = {name_hash: name for name in excluded_names for name_hash in hash_feature_names([name])}

    def restore_value(value: Any) -> Any:
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            return value
        return list(dict.fromkeys(name_by_hash.get(item, item) for item in value))

    return [replace(change, old=restore_value(change.old), new=restore_value(change.new)) for change in changes]


def _format_changes(changes: list[ConfigChange]) -> list[str]:
    return [
        f"{sign} [{change.key}]" if value == {} else f"{sign} {change.key} = {msgspec.json.encode(value).decode()}"
        for change in changes
        for sign, value in (("-", change.old), ("+", change.new))
        if value is not None
    ]


def run_show(options: argparse.Namespace) -> None:
    kafka = resolve_kafka_config(options)
    log = read_config_log(kafka.create_cluster_client(), kafka.topics.config)
    if not (version := log.current_version):
        raise ConfigError(f"{kafka.topics.config} has no configuration. Publish one with `trimtab config apply`.")
    content, published_at = SharedConfig.from_log(log, version), format_timestamp(version.published_at)
    if options.json:
        references = {
            model: {"rows": len(reference.predictions), "sha256": reference.file_hash}
            for model, reference in content.references.items()
        }
        header = {"version": version.number, "published_at": published_at, "published_by": version.command}
        print(format_json(header | {"config": content.tables, "references": references}))
        return
    lines = [f"# Version {version.number}, published at {published_at[:19]}Z by `trimtab {version.command}`."]
    lines += [f"# The reference of {model}: {data.describe_content()}." for model, data in content.references.items()]
    for line in (*lines, "", *tomlkit.dumps(content.tables).rstrip().split("\n")):
        print(escape_control_characters(line))

"""`trimtab check`."""

import argparse

lazy from msgspec.structs import replace

from trimtab.cli.options import DEFAULT_CONFIG_PATH, Subparsers, add_command, add_kafka_options, resolve_kafka_config
from trimtab.errors import ConfigError
lazy from trimtab.config import load_config
lazy from trimtab.discovery.check import check_config
lazy from trimtab.outputs.text import escape_control_characters


def register_command(commands: Subparsers) -> None:
    parser = add_command(commands, "check", "test the configuration against the topics, without writing to Kafka")
    parser.add_argument("model", nargs="?", metavar="MODEL", help="default: all models")
    parser.add_argument(
        "--records", type=int, default=10_000, metavar="N", help="the sample size for each topic; default: 10000"
    )
    add_kafka_options(parser)
    parser.set_defaults(run_command=run_command)


def run_command(options: argparse.Namespace) -> None:
    config = replace(load_config(options.config or DEFAULT_CONFIG_PATH), kafka=resolve_kafka_config(options))
    if options.model and options.model not in config.models:
        raise ConfigError(
            f"the configuration has no model {options.model}. Its models are: {', '.join(config.models)}."
        )
    if options.records < 1:
        raise ConfigError(f"--records must be at least 1, got {options.records}.")
    models = {name: model for name, model in config.models.items() if options.model in (None, name)}
    error_count = 0
    for line in check_config(replace(config, models=models), options.records):
        if isinstance(line, str):
            text = line
        else:
            error_count += line.is_error
            text = f"  {'PROBLEM' if line.is_error else 'note':<12}{line.message}"
        print(*map(escape_control_characters, text.split("\n")), sep="\n", flush=True)
    if error_count:
        raise ConfigError(f"{error_count} problem{'s' if error_count > 1 else ''} to fix before `trimtab run`.")
    print("\nReady. Start a worker with `trimtab run`.")

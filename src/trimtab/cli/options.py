"""Options that several commands share."""

import argparse
from pathlib import Path

lazy import msgspec

lazy from trimtab.config import KafkaConfig, convert_config, load_config

type Subparsers = argparse._SubParsersAction[argparse.ArgumentParser]

DEFAULT_CONFIG_PATH = Path("trimtab.toml")
# The keys of `trimtab.estimators.tasks.TASKS`, which `--help` cannot import without numpy. A test compares the two.
TASK_NAMES = ("regression", "classification")


def add_command(commands: Subparsers, name: str, summary: str) -> argparse.ArgumentParser:
    return commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")


def add_kafka_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE", help=f"default: {DEFAULT_CONFIG_PATH}, if it exists")
    parser.add_argument("--bootstrap-servers", metavar="HOST:PORT", help="overrides kafka.bootstrap_servers")
    parser.add_argument("--prefix", help="the prefix of trimtab's topics; overrides kafka.prefix")


def resolve_kafka_config(options: argparse.Namespace) -> KafkaConfig:
    """Return the [kafka] table of the configuration file, if there is one, with the flags applied."""
    path = options.config or (DEFAULT_CONFIG_PATH if DEFAULT_CONFIG_PATH.exists() else None)
    file_values = msgspec.structs.asdict(load_config(path).kafka) if path else {}
    flag_values = {
        "bootstrap_servers": options.bootstrap_servers,
        "prefix": options.prefix,
        "start": getattr(options, "start", None),  # Only `trimtab run` has this flag.
    }
    return convert_config(file_values | {key: value for key, value in flag_values.items() if value}, KafkaConfig)


def add_json_option(parser: argparse.ArgumentParser, help_text: str = "print JSON") -> None:
    parser.add_argument("--json", action="store_true", help=help_text)


def format_json(value: object) -> str:
    """Return the indented JSON that `--json` prints."""
    return msgspec.json.format(msgspec.json.encode(value)).decode()

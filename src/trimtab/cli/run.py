"""`trimtab run`."""

import argparse

lazy from msgspec.structs import replace

from trimtab.cli.options import DEFAULT_CONFIG_PATH, Subparsers, add_command, add_kafka_options, resolve_kafka_config
lazy from trimtab.agents.worker import run_worker
lazy from trimtab.config import Config, MetricsConfig, convert_config, load_config_file
lazy from trimtab.outputs.logs import configure_logging


def register_command(commands: Subparsers) -> None:
    parser = add_command(commands, "run", "start a worker; start more to scale")
    add_kafka_options(parser)
    parser.add_argument("--metrics-port", metavar="PORT", help="overrides metrics.port; 0 selects a free port")
    parser.add_argument(
        "--start",
        metavar="TIME",
        help="where to start a topic that was never read: earliest (default), latest, a timestamp, or an age like 12h",
    )
    parser.add_argument("--verbose", action="store_true", help="also show the logs of Faust and the Kafka client")
    parser.set_defaults(run_command=run_command)


def run_command(options: argparse.Namespace) -> None:
    # With only the broker's address, a worker follows the group's configuration.
    has_only_address = options.bootstrap_servers and not options.config and not DEFAULT_CONFIG_PATH.exists()
    file = None if has_only_address else load_config_file(options.config or DEFAULT_CONFIG_PATH)
    config = replace(file.config if file else Config(), kafka=resolve_kafka_config(options))
    if options.metrics_port:
        metrics = convert_config({"host": config.metrics.host, "port": options.metrics_port}, MetricsConfig)
        config = replace(config, metrics=metrics)
    configure_logging(options.verbose)
    run_worker(config, file)

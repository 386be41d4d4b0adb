"""`trimtab serve`."""

import argparse
import logging
from pathlib import Path

from trimtab.cli.options import Subparsers, add_command, add_kafka_options, resolve_kafka_config
from trimtab.errors import ConfigError
lazy from trimtab.outputs.logs import configure_logging
lazy from trimtab.server.runner import ServerOptions, run_server


def register_command(commands: Subparsers) -> None:
    parser = add_command(commands, "serve", "serve the guard over HTTP, for services in any language")
    parser.add_argument(
        "--host",
        default="127.0.0.1",
        help="default: %(default)s. Any but loopback needs a token in TRIMTAB_SERVE_TOKEN",
    )
    parser.add_argument("--port", type=int, default=8080, help="default: %(default)s; 0 selects a free port")
    parser.add_argument("--no-auth", action="store_true", help="allow any client that can reach the address")
    parser.add_argument("--model", action="append", default=[], help="serve only this model; repeat it for several")
    parser.add_argument(
        "--cache-dir", type=Path, metavar="DIR", help="for the last policies; default: ~/.cache/trimtab"
    )
    parser.add_argument(
        "--max-guards", type=int, default=1_000, metavar="N", help="model versions in memory; default: %(default)s"
    )
    # The default fits within the usual limit of 1,024 open files.
    parser.add_argument("--max-connections", type=int, default=900, metavar="N", help="default: %(default)s")
    add_kafka_options(parser)
    parser.add_argument("--verbose", action="store_true", help="also show the logs of the Kafka client")
    parser.set_defaults(run_command=run_command)


def run_command(options: argparse.Namespace) -> None:
    if not 0 <= options.port <= 65_535:
        raise ConfigError(f"--port must be from 0 to 65535, got {options.port}.")
    if min(options.max_guards, options.max_connections) < 1:
        raise ConfigError("--max-guards and --max-connections must be at least 1.")
    kafka = resolve_kafka_config(options)
    configure_logging(options.verbose)
    for logger_name in ("trimtab.server", "trimtab.guard"):
        logging.getLogger(logger_name).setLevel(logging.INFO)
    server_options = ServerOptions(
        host=options.host,
        port=options.port,
        is_auth_disabled=options.no_auth,
        models=options.model,
        cache_directory=options.cache_dir,
        max_guard_count=options.max_guards,
        max_connection_count=options.max_connections,
    )
    run_server(kafka, server_options)

"""`trimtab demo`."""

import argparse
import logging
from pathlib import Path

from trimtab.cli.options import Subparsers, add_command
from trimtab.cli.signals import exit_on_sigterm
lazy from trimtab.config import MetricsConfig, convert_config, load_config
lazy from trimtab.demo.continuous import serve_forever
lazy from trimtab.demo.runner import run_demo


def register_command(commands: Subparsers) -> None:
    parser = add_command(commands, "demo", "run a simulated service and a worker, with no setup")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--bootstrap-servers", metavar="HOST:PORT", help="use this Kafka instead of an embedded broker")
    mode.add_argument(
        "--serve",
        type=Path,
        metavar="FILE",
        help="run only the service, until it is stopped, for a worker that has this configuration",
    )
    parser.add_argument(
        "--metrics-port", default="0", metavar="PORT", help="the worker's metrics port; default: a free port"
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("out/demo"),
        metavar="DIR",
        help="where to write report.html; default: out/demo",
    )
    parser.set_defaults(run_command=run_command)


@exit_on_sigterm()
def run_command(options: argparse.Namespace) -> None:
    # The guard starts before the worker has created the topics, and would log warnings about them.
    logging.getLogger("trimtab.guard").setLevel(logging.ERROR)
    if options.serve:
        serve_forever(load_config(options.serve))
    else:
        metrics_port = convert_config({"port": options.metrics_port}, MetricsConfig).port
        run_demo(options.bootstrap_servers, metrics_port, options.out)

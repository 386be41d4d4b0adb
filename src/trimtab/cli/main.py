"""The entry point of the `trimtab` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn
lazy from traceback import format_exc

from trimtab.cli import (
    check,
    compare,
    config,
    curve,
    demo,
    explain,
    init,
    model,
    policy,
    reference,
    replay,
    report,
    run,
    samples,
    serve,
    silence,
    status,
)
from trimtab.errors import TrimtabError

_COMMAND_MODULES = (
    demo,
    init,
    check,
    run,
    serve,
    config,
    status,
    silence,
    explain,
    replay,
    report,
    compare,
    curve,
    policy,
    reference,
    model,
    samples,
)
_SIGINT_EXIT_CODE = 130
_SIGPIPE_EXIT_CODE = 141


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="trimtab",
        description="Keeps a service's thresholds for rejecting uncertain predictions calibrated as its data changes.",
    )
    parser.set_defaults(error_exit_code=None)  # A command sets it if 1 has another meaning.
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in _COMMAND_MODULES:
        module.register_command(commands)
    options = parser.parse_args(arguments)
    # The matrices are small, so more threads would only busy-wait, and would make sums depend on the core count.
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ[variable] = "1"
    try:
        options.run_command(options)
    except TrimtabError as error:
        _exit_with_error(f"trimtab: {error}", options.error_exit_code)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes stdout again at exit.
        sys.exit(_SIGPIPE_EXIT_CODE)
    except OSError as error:
        message = f"trimtab: {error.filename or 'system error'}: {error.strerror or error}"
        _exit_with_error(message, options.error_exit_code)
    except KeyboardInterrupt:
        sys.exit(_SIGINT_EXIT_CODE)
    except Exception:
        if options.error_exit_code is None:
            raise
        _exit_with_error(format_exc(), options.error_exit_code)


def _exit_with_error(message: str, exit_code: int | None) -> NoReturn:
    if exit_code is None:
        sys.exit(message)
    print(message, file=sys.stderr)
    sys.exit(exit_code)

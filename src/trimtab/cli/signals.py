"""Run a command's cleanup when it is terminated."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_SIGTERM_EXIT_CODE = 143


@contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """Raise SystemExit on SIGTERM. The default action would end the process with no `with` block unwound."""
    was_terminated = False

    def raise_exit(*_: object) -> None:
        nonlocal was_terminated
        if not was_terminated:  # A second signal must not interrupt the cleanup.
            was_terminated = True
            sys.exit(_SIGTERM_EXIT_CODE)

    previous_handler = signal.signal(signal.SIGTERM, raise_exit)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
        if was_terminated:  # DuckDB replaces an exception that interrupts a query with its own.
            sys.exit(_SIGTERM_EXIT_CODE)

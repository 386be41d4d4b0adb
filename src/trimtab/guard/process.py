"""Fork and exit handlers for the open guards of a process."""

import atexit
import multiprocessing
import os
from importlib import import_module
from multiprocessing.util import Finalize
from typing import Protocol

_EXIT_TIMEOUT_SECONDS = 3.0
# Every module that a guard's threads can import after they start.
BACKGROUND_IMPORTS = (
    # The targets of `lazy import` statements in the guard's wheel.
    "kafka",
    "kafka.errors",
    "kafka.net.sasl.oauth",
    "kafka.partitioner.default",
    "trimtab.guard.producer",
    "urllib.request",
    # Modules that a library imports at its first call.
    "encodings.idna",
    "numpy.ma",
)


class ClosableGuard(Protocol):
    def close(self, timeout: float) -> None: ...
    def _reset_after_fork(self) -> None: ...


OPEN_GUARDS: set[ClosableGuard] = set()


def register_guard(guard: ClosableGuard) -> None:
    """Have `guard` closed at exit, and reset in each forked child."""
    OPEN_GUARDS.add(guard)
    if multiprocessing.parent_process() and multiprocessing.get_start_method() != "spawn":
        # A child that multiprocessing forked runs no other exit handler.
        Finalize(None, _close_open_guards, exitpriority=0)


@atexit.register
def _close_open_guards() -> None:
    for guard in list(OPEN_GUARDS):
        guard.close(_EXIT_TIMEOUT_SECONDS)


def _complete_background_imports() -> None:
    """Run before a fork. A child that is forked during another thread's import would deadlock on that module's lock."""
    if OPEN_GUARDS:
        for module_name in BACKGROUND_IMPORTS:
            import_module(module_name)


def _reset_open_guards() -> None:
    for guard in OPEN_GUARDS:
        guard._reset_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_complete_background_imports, after_in_child=_reset_open_guards)

"""A thread pool for calls that must not wait behind other calls."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from threading import Semaphore
from typing import Any


class UnqueuedThreadPool:
    """A pool with no queue, so that no backlog can grow behind calls that hang."""

    def __init__(self, max_thread_count: int) -> None:
        self.max_thread_count = max_thread_count
        self._create_executor()

    def try_submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any] | None:
        """Run `function` with the caller's context variables. Return None if every thread is busy."""
        if self._process_id != os.getpid():  # Threads do not survive a fork.
            self._create_executor()
        idle_threads = self._idle_threads
        if not idle_threads.acquire(blocking=False):
            return None

        def call_function() -> Any:
            try:
                return function(*arguments)
            finally:
                idle_threads.release()

        return self._executor.submit(copy_context().run, call_function)

    def _create_executor(self) -> None:
        self._executor = ThreadPoolExecutor(self.max_thread_count, "trimtab-fallback")
        self._idle_threads = Semaphore(self.max_thread_count)
        self._process_id = os.getpid()

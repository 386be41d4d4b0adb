"""Run `trimtab run` in a child process that exits when the demo does."""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from runpy import run_module
from threading import Thread

from trimtab.errors import TrimtabError

_METRICS_HOST = "127.0.0.1"  # The default of metrics.host.
_LOG_TAIL_LENGTH = 2_000  # Characters.


class DemoWorker:
    def __init__(self, process: subprocess.Popen[bytes], log_path: Path, metrics_url: str) -> None:
        self.metrics_url = metrics_url
        self._process = process
        self._log_path = log_path

    def require_running(self) -> None:
        """Raise TrimtabError with the end of the worker's log if the worker has exited."""
        if self._process.poll() is not None:
            raise TrimtabError(f"the demo's worker stopped:\n{self._log_path.read_text()[-_LOG_TAIL_LENGTH:]}")


@contextmanager
def start_demo_worker(config_path: Path, metrics_port: int) -> Iterator[DemoWorker]:
    """The worker's log and temporary files go next to `config_path`. If `metrics_port` is 0, use a free port."""
    metrics_port = metrics_port or _find_free_port()
    log_path = config_path.with_name("worker.log")
    with log_path.open("wb") as log_file:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, "run", f"--config={config_path}", f"--metrics-port={metrics_port}"],
            stdin=subprocess.PIPE,
            stdout=log_file,
            stderr=log_file,
            env=os.environ | {"TMPDIR": str(config_path.parent)},
        )
    try:
        yield DemoWorker(process, log_path, f"http://{_METRICS_HOST}:{metrics_port}/metrics")
    finally:
        process.kill()  # The demo does not need a final checkpoint.
        process.communicate()


def _find_free_port() -> int:
    with socket.socket() as probe:
        probe.bind((_METRICS_HOST, 0))
        return int(probe.getsockname()[1])


def _exit_with_parent() -> None:
    """Exit when stdin closes. The pipe closes even if the parent is killed with SIGKILL."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    Thread(target=_exit_with_parent, daemon=True).start()
    run_module("trimtab")

"""Run an earlier release of trimtab in subprocesses."""

import io
import os
import pickle
import shutil
import subprocess
import sys
import tarfile
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pytest

RELEASE_COMMIT = "c107563"
REPOSITORY = Path(__file__).parents[2]

# A string, because it runs against the release and must keep that release's names when `src` is refactored.
# Only the offline mode uses internal names. A connected guard is driven through its public methods.
GUARD_SERVER = """
import pickle, sys
import msgspec
from trimtab import Guard

def read_records(records):
    guard._subscription.read(records)
    guard._refresh()

def drain_blocks():
    from trimtab.guard.blocks import messages
    return [message for block in guard.blocks() for message in messages(block)]

def set_time(timestamp):
    global now
    now = timestamp

now = 0.0
model, address, options = pickle.load(sys.stdin.buffer)
if address:
    guard = Guard(model, address, clock=lambda: now, **options)
else:
    from trimtab.guard.local import LocalGuard
    from trimtab.guard.policy import Naming
    guard = LocalGuard(model, Naming(1), clock=lambda: now, **options)
    guard._save = lambda: None  # An offline guard has no policy cache.
while sys.stdin.buffer.peek(1):
    method, arguments, keywords = pickle.load(sys.stdin.buffer)
    result = (globals().get(method) or getattr(guard, method))(*arguments, **keywords)
    pickle.dump(msgspec.to_builtins(result, builtin_types=[bytes]), sys.stdout.buffer, protocol=5)
    sys.stdout.buffer.flush()
guard.close()
"""


class GuardProcess:
    """A proxy for a release's `Guard`."""

    def __init__(self, process: subprocess.Popen) -> None:
        self._process = process

    def send(self, message):
        pickle.dump(message, self._process.stdin, protocol=5)
        self._process.stdin.flush()

    def call(self, method, *arguments, **keywords):
        """Call a method of the guard or a function of GUARD_SERVER. Returns the result as builtin types."""
        self.send((method, arguments, keywords))
        return pickle.load(self._process.stdout)


@dataclass(frozen=True)
class Release:
    python: str
    environment: dict[str, str] = field(default_factory=dict)

    def start_process(self, *arguments, **options):
        return subprocess.Popen([self.python, *map(str, arguments)], env=os.environ | self.environment, **options)

    def run_python(self, *arguments, directory=None):
        """Returns the standard output."""
        with self.start_process(*arguments, cwd=directory, stdout=subprocess.PIPE, text=True) as process:
            output = process.stdout.read()
        assert process.returncode == 0, f"{arguments} exited with status {process.returncode}"
        return output

    def start_worker(self, directory: Path):
        """Start `trimtab run` in `directory`. The process has a `log` path, like the workers of a `Deployment`."""
        log_path = directory / "release-worker.log"
        with log_path.open("ab") as output:
            worker = self.start_process("-m", "trimtab", "run", cwd=directory, stdout=output, stderr=output)
        worker.log = log_path
        return worker

    @contextmanager
    def start_guard(self, model, address=None, **options):
        """With no `address`, the guard is offline: call `read_records` and `drain_blocks` in place of Kafka."""
        with self.start_process("-c", GUARD_SERVER, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            guard = GuardProcess(process)
            guard.send((model, address, options))
            yield guard
        assert process.returncode == 0, f"the guard process exited with status {process.returncode}"


def extract_release(output_directory: Path) -> Release:
    """The source of RELEASE_COMMIT, on the current interpreter and libraries. Skips the test if it is unavailable."""
    if not shutil.which("git"):
        pytest.skip(f"needs git, to extract release {RELEASE_COMMIT}")
    archive = subprocess.run(
        ["git", "archive", RELEASE_COMMIT, "src"], cwd=REPOSITORY, capture_output=True, check=False
    )
    if archive.returncode:
        pytest.skip(f"needs commit {RELEASE_COMMIT} in the git history: {archive.stderr.decode().strip()}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(output_directory, filter="data")
    source_directory = output_directory / "src"
    # The release predates the current libraries, which warn about some of its calls.
    release = Release(sys.executable, {"PYTHONPATH": str(source_directory), "PYTHONWARNINGS": "ignore"})
    imported_path = Path(release.run_python("-c", "import trimtab.guard; print(trimtab.guard.__file__)").strip())
    assert imported_path.is_relative_to(source_directory), f"imported {imported_path}, not the extracted release"
    return release

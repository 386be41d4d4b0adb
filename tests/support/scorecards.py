"""Run an external scorecard with one seed. Each has a test file of its own, so that they run in parallel."""

import shlex
import subprocess
import sys

from support.deployment import TRIMTAB_COMMAND


def run_scorecard(shared_directory, script_name, *groups):
    """Return the finished process, with its report in `stdout`."""
    script_path = shared_directory / "scorecard" / script_name
    command = [sys.executable, "-B", script_path, "--command", shlex.join(TRIMTAB_COMMAND), *groups]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)

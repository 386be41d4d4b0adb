"""The entry points that must start quickly import no large library."""

import subprocess
import sys

import pytest

from trimtab.cli.options import TASK_NAMES
from trimtab.estimators.tasks import TASKS

HELP_SCRIPT = """
from trimtab.cli.main import main
try:
    main(["--help"])
except SystemExit as error:
    assert not error.code
"""


def get_imported_packages(script):
    """Return the top-level packages in `sys.modules` after a new interpreter has run `script`."""
    command = [sys.executable, "-c", f"{script}\nimport sys\nprint(*sys.modules)"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=60).stdout
    return {name.partition(".")[0] for name in output.splitlines()[-1].split()}


@pytest.mark.parametrize(
    ("script", "forbidden_packages"),
    [
        pytest.param(HELP_SCRIPT, {"numpy", "msgspec"}, id="help"),
        # A lazy import is resolved on first use, so the script uses the name.
        pytest.param(
            "from trimtab import Guard\nassert isinstance(Guard, type)",
            {"kafka", "sklearn", "scipy", "faust", "duckdb"},
            id="guard",
        ),
    ],
)
def test_entry_point_imports_no_forbidden_package(script, forbidden_packages):
    imported_packages = get_imported_packages(script)
    assert "trimtab" in imported_packages
    assert not imported_packages & forbidden_packages


def test_cli_task_names_match_the_task_registry():
    """The command line has its own copy, because the registry imports numpy."""
    assert tuple(TASKS) == TASK_NAMES

"""What the guard imports, and when."""

import ast
import subprocess
import sys
from pathlib import Path

import trimtab
from trimtab.guard.process import BACKGROUND_IMPORTS

WHEEL_PACKAGES = {"columnar", "connection", "estimators", "guard", "protocol", "scoring"}
THIRD_PARTY_PACKAGES = {"numpy", "msgspec", "kafka", "typing_extensions"}


def find_lazy_imports(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.is_lazy:
            yield node.module
        elif isinstance(node, ast.Import) and node.is_lazy:
            yield from (alias.name for alias in node.names)


def test_importing_the_guard_loads_only_its_wheel_and_its_dependencies():
    code = "import sys; before = set(sys.modules); from trimtab import Guard; print(*set(sys.modules) - before)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    packages = {name.partition(".")[0] for name in modules} - set(sys.stdlib_module_names)
    assert {name for name in packages if not name.startswith("_")} <= {"trimtab", *THIRD_PARTY_PACKAGES}
    assert {name.split(".")[1] for name in modules if name.startswith("trimtab.")} == WHEEL_PACKAGES


def test_background_imports_includes_every_lazy_import_of_the_wheel():
    paths = [path for package in WHEEL_PACKAGES for path in Path(trimtab.__file__).with_name(package).rglob("*.py")]
    lazy_modules = {module for path in paths for module in find_lazy_imports(path)}
    assert "trimtab.guard.producer" in lazy_modules
    assert lazy_modules <= set(BACKGROUND_IMPORTS)

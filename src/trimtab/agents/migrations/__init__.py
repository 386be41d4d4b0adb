"""Convert a model's checkpoint, as plain data, from the format that a release stored to the current one."""

from collections.abc import Callable
from typing import Any

from trimtab.agents.migrations.format_1 import convert_format_1

# The entry at index i converts format i + 1 to format i + 2.
_MIGRATIONS: tuple[Callable[[dict[str, Any]], dict[str, Any]], ...] = (convert_format_1,)
CHECKPOINT_FORMAT = len(_MIGRATIONS) + 1


def migrate_checkpoint(plain: dict[str, Any], stored_format: int) -> dict[str, Any]:
    """Apply every migration from `stored_format` to CHECKPOINT_FORMAT."""
    for migration in _MIGRATIONS[stored_format - 1 :]:
        plain = migration(plain)
    return plain

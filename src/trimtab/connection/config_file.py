"""The settings in trimtab.toml that a guard reads."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from trimtab.connection.security import Security


def parse_security(settings: Mapping[str, Any] | Security | None) -> Security | None:
    """Validate the keys of `[kafka.security]`. Raises ValueError if they are invalid."""
    try:
        return None if settings is None else msgspec.convert(settings, Security)
    except msgspec.ValidationError as error:
        raise ValueError(f"security: {error}") from error


def read_connection_options(path: Path) -> dict[str, Any]:
    """Return the address, the prefix and the security settings of the `[kafka]` table, as keywords of `Guard`."""
    kafka_table = tomllib.loads(path.read_text(encoding="utf-8-sig")).get("kafka", {})
    security = parse_security(kafka_table.get("security"))
    options = {key: kafka_table[key] for key in ("bootstrap_servers", "prefix") if key in kafka_table}
    return options | {"security": security and security.resolve_paths(path.parent)}

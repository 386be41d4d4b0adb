"""Read the status topic."""

from collections.abc import Iterable
from typing import Any

import msgspec

from trimtab.errors import BrokerError
from trimtab.status import ModelStatus


class _StatusHeader(msgspec.Struct):
    policy_version: int


class StatusTable:
    """The latest status of each model. A former owner's late record has a lower `policy_version`, and is ignored."""

    def __init__(self) -> None:
        self._latest_records: dict[str, tuple[int, bytes]] = {}  # The policy version and the value, by model.

    def apply_records(self, records: Iterable[Any]) -> dict[str, ModelStatus]:
        """Apply records of the status topic, and return the status of every model so far, sorted by name."""
        try:
            for record in records:
                self._apply_record(record.key.decode(), record.value)
            return {
                model: msgspec.json.decode(value, type=ModelStatus)
                for model, (_, value) in sorted(self._latest_records.items())
            }
        except msgspec.DecodeError as error:
            raise BrokerError(f"the status topic holds a record that this release cannot read: {error}") from error

    def _apply_record(self, model: str, value: bytes | None) -> None:
        if value is None:
            self._latest_records.pop(model, None)
            return
        policy_version = msgspec.json.decode(value, type=_StatusHeader).policy_version
        latest_policy_version, _ = self._latest_records.get(model, (0, b""))
        if policy_version >= latest_policy_version:
            self._latest_records[model] = policy_version, value

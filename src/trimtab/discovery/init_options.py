"""The user's input to configuration inference."""

from typing import Any

import msgspec

type TomlTable = dict[str, Any]

SOURCE_KEYS = ("predictions", "requests", "labels")  # The keys of a model's table that name topics.


class InitOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The flags of `trimtab init`. `predictions`, `requests` and `labels` are topic names."""

    predictions: list[str] = []
    requests: list[str] = []
    labels: list[str] | None = None  # None: search for a label topic. Empty: there is none.
    model: str | None = None
    model_overrides: TomlTable = {}  # Keys of the model's table. Inference starts from them.

"""The configuration of a topic: its format, and the path of each field. docs/mapping.md describes each key."""

from typing import Annotated

import msgspec
from msgspec import Meta

from trimtab.streams.decoding.label_values import normalize_label_name
from trimtab.streams.formats import FORMATS, suggest_format

type TopicName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9._-]{1,249}\Z")]
type FilterValue = str | int | float | bool
type PathSetting = str | bool | None  # A path, False to disable the field, or None for the format's default.
type MultiPathSetting = str | bool | list[str] | dict[str, str] | None  # Also a list of paths, or paths by name.

MAPPING_FIELDS = (
    "id",
    "row",
    "timestamp",
    "model_version",
    "features",
    "prediction",
    "probabilities",
    "uncertainty",
    "embedding",
    "attributions",
    "decision",
    "accepted",
    "fallback",
    "context",
    "label",
)


class SourceConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """One `predictions`, `requests` or `labels` table of trimtab.toml."""

    topic: TopicName | list[TopicName] = []
    format: str | None = None
    model: str | None = None
    where: dict[str, FilterValue | list[FilterValue]] = {}
    id: str | None = None
    row: str | None = None
    timestamp: PathSetting = None
    model_version: PathSetting = None
    features: MultiPathSetting = None
    prediction: PathSetting = None
    probabilities: MultiPathSetting = None
    uncertainty: PathSetting = None
    embedding: PathSetting = None
    attributions: MultiPathSetting = None
    decision: PathSetting = None
    accepted: PathSetting = None
    fallback: PathSetting = None
    context: str | None = None
    label: str | None = None
    values: Annotated[dict[str, FilterValue], Meta(max_length=1_000)] = {}  # Labels, as the topic spells them.

    def __post_init__(self) -> None:
        if self.format is not None and self.format not in FORMATS:
            raise ValueError(f"there is no format {self.format!r}. {suggest_format(self.format)}")
        for name in MAPPING_FIELDS:
            if getattr(self, name) is True:
                raise ValueError(f"{name} must be a path or false, got true")
        if len(set(map(normalize_label_name, self.values)) - {""}) < len(self.values):
            raise ValueError("values has an empty key, or two keys that differ only in letter case or number format")

    @property
    def topics(self) -> list[str]:
        return [self.topic] if isinstance(self.topic, str) else self.topic

    @property
    def explicit_fields(self) -> dict[str, MultiPathSetting]:
        """The MAPPING_FIELDS that the user has set, with their settings."""
        return {name: setting for name in MAPPING_FIELDS if (setting := getattr(self, name)) is not None}


class ModelSources(msgspec.Struct, frozen=True):
    """All sources of one model. If `requests` is None, the format determines whether requests are separate records."""

    predictions: list[SourceConfig] = []
    requests: list[SourceConfig] | None = None
    labels: list[SourceConfig] = []

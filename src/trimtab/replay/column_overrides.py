"""Apply the column flags of `trimtab replay` to a model's bindings."""

import re

import msgspec
from msgspec.structs import replace

from trimtab.errors import ConfigError
from trimtab.streams.decoding.bindings import TopicBinding, resolve_bindings
from trimtab.streams.decoding.mapping import ModelSources, SourceConfig
from trimtab.streams.decoding.paths import FieldPath, format_path, parse_path

(DEFAULT_PREDICTION_BINDING,) = resolve_bindings(ModelSources([SourceConfig()]))
(DEFAULT_LABEL_BINDING,) = resolve_bindings(ModelSources(labels=[SourceConfig()]))


class ColumnOverrides(msgspec.Struct, frozen=True):
    """The path of each field that a flag names. A key such as `label_id` applies only to labels."""

    paths: dict[str, FieldPath | dict[str, FieldPath]] = {}

    @classmethod
    def from_flags(cls, columns: dict[str, str], probability_columns: list[str]) -> ColumnOverrides:
        """`columns` maps a field to a column name, and `feature_columns` to comma-separated names."""
        paths: dict[str, FieldPath | dict[str, FieldPath]] = {
            field: _build_column_path(name) for field, name in columns.items() if field != "feature_columns"
        }
        if names := [*filter(None, map(str.strip, columns.get("feature_columns", "").split(",")))]:
            paths["features"] = {name: _build_column_path(name) for name in names}
        if probability_columns:
            paths["probabilities"] = _parse_probability_columns(probability_columns)
        return cls(paths)

    def override_bindings(self, bindings: list[TopicBinding]) -> list[TopicBinding]:
        if self.paths:
            source_keys = {binding.source_key for binding in bindings}
            defaults = (DEFAULT_PREDICTION_BINDING, DEFAULT_LABEL_BINDING)
            bindings = [*bindings, *[default for default in defaults if default.source_key not in source_keys]]
        return [*map(self._override_binding, bindings)]

    def _override_binding(self, binding: TopicBinding) -> TopicBinding:
        is_labels = binding.role == "labels"
        paths = {
            field: path
            for field in (DEFAULT_LABEL_BINDING if is_labels else DEFAULT_PREDICTION_BINDING).fields
            if (path := (is_labels and self.paths.get(f"label_{field}")) or self.paths.get(field))
            and (binding.role != "requests" or field in binding.fields)
        }
        return replace(binding, fields=binding.fields | paths, explicit_fields=binding.explicit_fields.union(paths))


def _parse_probability_columns(values: list[str]) -> FieldPath | dict[str, FieldPath]:
    """Each of `values` is NAME or CLASS=NAME. A class such as <=50K may contain an equals sign."""
    classes_and_names = [value.rpartition("=")[::2] for value in values]
    paths = {class_name.strip(): _build_column_path(name) for class_name, name in classes_and_names}
    if len(paths) < len(values) or ("" in paths and len(paths) > 1):
        raise ConfigError(f"give each --probability-column its own class, as CLASS=NAME, got {', '.join(values)}.")
    return paths.get("") or paths


def _build_column_path(column_name: str) -> FieldPath:
    """A name such as `y[0]` is that column if it exists, and otherwise an item of the list `y`."""

    def format_keys(name: str) -> str:
        return format_path("body", tuple(name.split(".")))

    column_name = column_name.strip()
    text = format_keys(column_name)
    if match := re.fullmatch(r"(.+)(\[-?\d+\])", column_name):
        text += f" | {format_keys(match[1])}{match[2]}"
    return replace(parse_path(text), text=column_name)

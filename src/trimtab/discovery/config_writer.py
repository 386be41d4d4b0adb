"""Format an inferred configuration as TOML, with comments."""

from collections.abc import Iterator
from typing import Any

import tomlkit

from trimtab.discovery.init_options import TomlTable

type KeyPath = tuple[str, ...]

CONFIG_HEADER = "# `trimtab check` tests this file against the topics, and `trimtab run` starts a worker."
_SUGGESTED_SETTINGS = frozendict(
    target_rejection="0.1  # the share of requests to send to the fallback in normal operation",
    reference='"reference.csv"  # rows from a period when the model was accurate; default: the first live rows',
)


def format_config(tables: TomlTable) -> str:
    """Return the text of trimtab.toml, without CONFIG_HEADER."""
    sections = [[f"[{name}]", *format_key_lines(table)] for name, table in tables.items() if name != "models"]
    sections += [list(_format_model_section(name, table)) for name, table in tables["models"].items()]
    return "\n\n".join("\n".join(lines) for lines in sections) + "\n"


def format_key_lines(table: TomlTable) -> list[str]:
    """Return one `key = value` line for each value, with dotted keys."""
    return [_format_assignment(key_path, value) for key_path, value in _flatten_table(table)]


def _format_model_section(name: str, table: TomlTable) -> Iterator[str]:
    yield f"[models.{tomlkit.key(name).as_string()}]"
    for key_path, value in _flatten_table(table):
        line, comment = _format_assignment(key_path, value), _get_comment(key_path, value)
        yield f"{line}  # {comment}" if comment else line
    yield from (f"# {key} = {example}" for key, example in _SUGGESTED_SETTINGS.items() if key not in table)


def _flatten_table(table: TomlTable) -> Iterator[tuple[KeyPath, Any]]:
    """Flatten one level. A deeper table, such as `predictions.where`, stays one value."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from (((key, child_key), child) for child_key, child in value.items())
        else:
            yield (key,), value


def _format_assignment(key_path: KeyPath, value: Any) -> str:
    dotted_key = ".".join(tomlkit.key(key).as_string() for key in key_path)
    if isinstance(value, dict):
        return f"{dotted_key} = {{ {', '.join(format_key_lines(value))} }}"
    return f"{dotted_key} = {tomlkit.item(value).as_string()}"


def _get_comment(key_path: KeyPath, value: Any) -> str | None:
    match key_path, value:
        case ("task",), _:
            return "inferred from the records"
        case ("classes",), _:
            return "in the order of the probabilities; a single score belongs to the second"
        case ("exclude_features",), _:
            return "the decoder discards these fields"
        case ("requests",), False:
            return "requests are not logged, so there are no features to monitor"
        case ("predictions", "model"), _:
            return "only records with this model's name are read"
        case ("predictions", "label"), _:
            return "the label is in the same record as the prediction"
        case ("predictions", "prediction"), False:
            return "the predicted class is derived from the probabilities"
        case ("predictions", "features"), "*":
            return "every unmapped field; list those that are not model inputs in exclude_features"
        case ("labels", "row"), _:
            return "the index of the labeled row in its request"
    return None

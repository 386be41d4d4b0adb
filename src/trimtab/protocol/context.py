"""The JSON of a request's `context` and of its notes."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from trimtab.columnar.column import Column
from trimtab.columnar.values import to_feature_name
from trimtab.protocol.blocks import MAX_CONTEXT_BYTES
from trimtab.protocol.naming import MAX_NAME_PART_COUNT, is_excluded
from trimtab.protocol.policy import FeatureNaming


def _convert_to_builtin(value: Any) -> Any:
    """An object with named fields becomes a dict, so that `remove_excluded_keys` sees the names."""
    if isinstance(value, Mapping):
        return dict(value)
    if field_names := getattr(getattr(value, "dtype", None), "names", None):
        return {name: value[name] for name in field_names}
    for method_name in ("model_dump", "to_dict", "tolist"):
        if hasattr(value, method_name):
            return getattr(value, method_name)()
    return str(value)


_ENCODER = msgspec.json.Encoder(enc_hook=_convert_to_builtin)


def encode_context(context: Any) -> str:
    """Return `context` as JSON, or a JSON string that says why it is not recorded.

    A guard calls this during the request, since the service may mutate the object afterwards.
    """
    try:
        encoded = _ENCODER.encode(context)
        if len(encoded) <= MAX_CONTEXT_BYTES:
            return encoded.decode()
        cause = f"over {MAX_CONTEXT_BYTES} bytes"
    except Exception as error:
        cause = type(error).__name__
    return _encode_omission(cause)


def remove_excluded_keys(contexts: Column, naming: FeatureNaming) -> Column:
    """Return the JSON texts in `contexts` without the keys, at any depth, that name an excluded feature."""
    if not (excluded := frozenset(naming.excluded)):
        return contexts

    def filter_value(value: Any, parent_keys: tuple[str, ...]) -> Any:
        if type(value) is list:
            return [filter_value(element, parent_keys) for element in value]
        if type(value) is not dict:
            return value
        paths = {key: (*parent_keys, to_feature_name(key))[-MAX_NAME_PART_COUNT:] for key in value}
        return {
            key: filter_value(value[key], path)
            for key, path in paths.items()
            if not is_excluded(".".join(path), excluded)
        }

    def filter_text(text: str) -> str:
        try:
            return _ENCODER.encode(filter_value(msgspec.json.decode(text), ())).decode()
        except (ValueError, RecursionError) as error:
            return _encode_omission(type(error).__name__)

    return replace(contexts, categories=tuple(map(filter_text, contexts.categories)))


def _encode_omission(cause: str) -> str:
    return _ENCODER.encode(f"not recorded: {cause}").decode()

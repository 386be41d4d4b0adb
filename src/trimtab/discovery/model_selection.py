"""Split a topic's records by model, and name each model."""

import re
from collections.abc import Iterator

from trimtab.discovery.field_inference import find_model_field
from trimtab.discovery.inferred_mapping import InferredMapping
from trimtab.errors import InputError
from trimtab.protocol.topics import NAME_PATTERN

_GENERIC_TOPIC_TOKENS = r"[._-]*\b(predictions?|preds|scores?|scored|responses?|outputs?|inferences?|logs?|events?)\b"
_SELDON_TOPIC_PREFIX = r".*\.(model|pipeline)\.(?=.+\.outputs)"


def split_by_model(mapping: InferredMapping, requested_name: str | None) -> Iterator[tuple[str, InferredMapping]]:
    """Yield the name of each model in the topic, and a mapping over that model's records.

    `requested_name` selects one of several models, or renames the only one.
    """
    if not (model_field := find_model_field(mapping)):
        name = requested_name or _derive_model_name(mapping.topic)
        yield name, mapping.select_records(list(range(len(mapping.documents))), mapping.mapping_keys)
        return
    groups = mapping.documents.group_by_path(model_field.path)
    indices_by_model = {logged_name: indices for logged_name, indices in groups.items() if logged_name}
    shared_indices = groups.get(None, [])  # Requests and labels often have no model name.
    logged_names = sorted(indices_by_model)
    if requested_name in indices_by_model:
        logged_names = [requested_name]
    elif requested_name and len(logged_names) > 1:
        raise InputError(f"{mapping.topic} has no model {requested_name}. Its models are: {', '.join(logged_names)}.")
    for logged_name in logged_names:
        name = requested_name or sanitize_model_name(logged_name)
        mapping_keys = {key: value for key, value in mapping.mapping_keys.items() if key != "model"}
        if name == logged_name:
            mapping_keys["model"] = model_field.path_text
        else:  # The key `model` compares with the configured name, so another logged name needs a filter.
            model_filter = {f"{model_field.path_text} | ''": [logged_name, ""]}
            mapping_keys["where"] = mapping_keys.get("where", {}) | model_filter
        yield name, mapping.select_records(sorted([*indices_by_model[logged_name], *shared_indices]), mapping_keys)


def sanitize_model_name(text: str) -> str:
    """Return `text` if it matches NAME_PATTERN, and otherwise a similar name that does."""
    if re.match(NAME_PATTERN, text):
        return text
    return re.sub(r"[^A-Za-z0-9._-]+", "-", text).strip("._-")[:100] or "model"


def _derive_model_name(topic: str) -> str:
    """Return "eta" for `eta.predictions`, and for Seldon's `seldon.prod.model.eta.outputs`."""
    name = re.sub(_SELDON_TOPIC_PREFIX, "", topic).replace("_", "-")
    name = re.sub(_GENERIC_TOPIC_TOKENS, "", name, flags=re.IGNORECASE)
    return sanitize_model_name(name.strip("._-") or "model")

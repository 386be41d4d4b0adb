"""Infer the fields that a mapping may lack: the model's name, the timestamp, the features and other metadata."""

from trimtab.discovery.field_candidates import FieldCandidate
from trimtab.discovery.inferred_mapping import InferredMapping
from trimtab.discovery.name_matching import (
    EXACT_MATCH,
    NO_MATCH,
    STRONG_MATCH,
    WEAK_MATCH,
    find_best_matches,
    score_name_match,
)
from trimtab.discovery.questions import Question
from trimtab.streams.decoding.paths import WILDCARD, format_path

_MAX_MODEL_COUNT = 100
_MAX_VERSION_COUNT = 20
_MODEL_FIELD_FLAGS = "--set predictions.model=model for yes, or --set predictions.model= for no"
_YES, _NO = "yes", "no"


def infer_optional_field(
    mapping: InferredMapping, field: str, options: list[FieldCandidate], min_score: int = STRONG_MATCH
) -> FieldCandidate | None:
    """Map `field` to its default path if that is among `options`, or else to the option with the best name."""
    current = mapping.get_mapped_candidate(field)
    if field in mapping.mapping_keys:
        return current
    default = current if current and current.is_in_body else None
    if default and any(default.record_values == option.record_values for option in options):
        return mapping.assign_field(field, default)
    if matches := find_best_matches(field, options, min_score):
        return mapping.assign_field(field, matches[0])
    if default and field != "label":  # The records use the default name for something else, so disable the field.
        mapping.mapping_keys[field] = False
    return None


def find_model_field(mapping: InferredMapping) -> FieldCandidate | None:
    """Return the candidate that holds the model's name, without mapping it."""
    if (path_text := mapping.mapping_keys.get("model", mapping.format.model_path)) is not None:
        configured = FieldCandidate(mapping.documents, path_text) if path_text else None
        return configured if configured and configured.row_values else None
    options = [
        candidate
        for candidate in mapping.get_scalar_candidates()
        if not candidate.path.has_wildcard and len(candidate.distinct_strings) <= _MAX_MODEL_COUNT
    ]
    if not (matches := find_best_matches("model", options, EXACT_MATCH)):
        return None
    # In a record with top-level features, `model` may be a feature, such as the model of a car.
    may_be_feature = (
        matches[0].path_text == "model"
        and len(matches[0].distinct_strings) > 1
        and mapping.source_key == "predictions"
        and not find_best_matches("features", mapping.candidates)
    )
    if may_be_feature:
        text = f"Is the field `model` in {mapping.topic} the name of the model that made the prediction?"
        if mapping.prompt_user(Question(text, _MODEL_FIELD_FLAGS, [_YES, _NO])) != _YES:
            return None
    return matches[0]


def infer_timestamp(mapping: InferredMapping) -> None:
    if mapping.has_fixed_envelope:
        return
    options = [
        candidate
        for candidate in mapping.get_unused_candidates()
        if candidate.is_timestamp
        and (candidate.is_increasing or score_name_match("timestamp", candidate) == EXACT_MATCH)
    ]
    body_options = [candidate for candidate in options if candidate.is_in_body]
    current = mapping.get_mapped_candidate("timestamp")
    if not body_options and current and current.is_timestamp:
        return  # The format's default path finds the timestamp in the envelope.
    infer_optional_field(mapping, "timestamp", body_options or ([] if current else options), NO_MATCH)


def infer_metadata_fields(mapping: InferredMapping) -> None:
    """Map `model_version`, `uncertainty`, `decision`, `attributions`, `embedding`, `accepted` and `fallback`."""
    containers = _get_unused_body_containers(mapping)
    version_options = find_best_matches("model_version", mapping.get_scalar_candidates(), EXACT_MATCH) or [
        candidate for candidate in mapping.get_body_scalars() if len(candidate.distinct_strings) <= _MAX_VERSION_COUNT
    ]
    infer_optional_field(mapping, "model_version", version_options, WEAK_MATCH)
    numeric_options = [
        candidate for candidate in mapping.get_scalar_candidates() if candidate.latest_type in (int, float)
    ]
    infer_optional_field(mapping, "uncertainty", numeric_options)
    infer_optional_field(mapping, "decision", mapping.get_scalar_candidates(), EXACT_MATCH)
    infer_optional_field(mapping, "attributions", containers, EXACT_MATCH)
    infer_optional_field(mapping, "embedding", containers, EXACT_MATCH)
    for field, expected_type in (("accepted", bool), ("fallback", dict)):
        default = None if field in mapping.mapping_keys else mapping.get_mapped_candidate(field)
        if default and default.latest_type is not expected_type:
            mapping.mapping_keys[field] = False


def infer_features(mapping: InferredMapping, prediction: FieldCandidate | None) -> FieldCandidate | None:
    """Map `features` to a container, or else to all unmapped fields of the row that holds `prediction`."""

    def matches_row_layout(candidate: FieldCandidate) -> bool:
        return not prediction or candidate.path.has_wildcard == prediction.path.has_wildcard

    current = mapping.get_mapped_candidate("features")
    if "features" in mapping.mapping_keys or (current and current.is_container and matches_row_layout(current)):
        return current
    containers = [container for container in _get_unused_body_containers(mapping) if container.steps]
    containers = list(filter(matches_row_layout, containers)) or containers
    unused_objects = [
        container
        for container in containers
        if container.latest_type is dict
        and not any(reserved.is_nested_in(container) for reserved in mapping.reserved_candidates)
    ]
    matches = find_best_matches("features", containers, STRONG_MATCH) or find_best_matches("features", unused_objects)
    if matches or len(unused_objects) == 1:
        return mapping.assign_field("features", (matches or unused_objects)[0])
    prediction_steps = prediction.steps if prediction else ()
    row_steps = prediction_steps[: prediction_steps.index(WILDCARD) + 1] if WILDCARD in prediction_steps[:-1] else ()
    row = FieldCandidate(mapping.documents, format_path("body", row_steps))
    has_unmapped_fields = any(candidate.is_nested_in(row) for candidate in mapping.get_scalar_candidates())
    return mapping.assign_field("features", row) if has_unmapped_fields else None


def _get_unused_body_containers(mapping: InferredMapping) -> list[FieldCandidate]:
    return [
        candidate for candidate in mapping.get_unused_candidates() if candidate.is_container and candidate.is_in_body
    ]

"""Resolves a model's sources, their format presets and the defaults into what to read from each topic."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal

import msgspec
from msgspec.structs import replace

from trimtab.streams.decoding.mapping import MAPPING_FIELDS, FilterValue, ModelSources, MultiPathSetting, SourceConfig
from trimtab.streams.decoding.paths import FieldPath, parse_path
from trimtab.streams.formats import FORMATS

type TableRole = Literal["predictions", "requests", "responses", "labels"]  # The name of a table in a block.

NO_TOPIC = "(none)"  # The topic of a source that names none. Only a replay of files can read such a source.
_PREDICTION_FIELDS = tuple(name for name in MAPPING_FIELDS if name != "label")
_FIELDS_BY_ROLE: frozendict[TableRole, tuple[str, ...]] = frozendict(
    {
        "predictions": _PREDICTION_FIELDS,
        "responses": _PREDICTION_FIELDS,
        "requests": ("id", "row", "timestamp", "model_version", "features", "embedding"),
        "labels": ("id", "row", "timestamp", "label"),
    }
)
# `context` has no default, because it is copied unfiltered to trimtab's topics.
_DEFAULT_PATHS = frozendict({name: name for name in MAPPING_FIELDS if name not in ("row", "context")})
# In a flat event these keys are never features, even if no field is mapped to them.
_RESERVED_PATHS = tuple(parse_path(name) for name in ("id", "timestamp", "label"))


class TopicBinding(msgspec.Struct, frozen=True):
    """How to read one table of a model's block from one topic."""

    role: TableRole
    topic: str
    format_name: str
    fields: dict[str, FieldPath | dict[str, FieldPath]]  # By field name: one path, or one for each column name.
    model_path: FieldPath | None
    filters: list[tuple[FieldPath, frozenset[str]]]  # Each path with its allowed values, as canonical strings.
    explicit_fields: frozenset[str]  # The fields that the user has mapped.
    is_topic_shared: bool = False  # Whether the model also reads the topic in another role.
    non_feature_names: frozenset[str] = frozenset()  # The keys in the features object that other fields read.
    label_values: dict[str, FilterValue] = {}

    @property
    def source_key(self) -> str:
        """The configuration key of this binding's source."""
        return _get_source_key(self.role)

    def iter_paths(self, excluded_field: str = "") -> Iterator[FieldPath]:
        """Yield the paths of the fields, the model name and the filters."""
        for name, field in self.fields.items():
            if name != excluded_field:
                yield from field.values() if isinstance(field, dict) else [field]
        if self.model_path:
            yield self.model_path
        yield from (path for path, _ in self.filters)


def to_canonical_string(value: object) -> str | None:
    """Return the string by which a record's value is compared with a configured one, or None for a non-scalar."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value) if isinstance(value, str | int | float) else None


def resolve_bindings(sources: ModelSources) -> list[TopicBinding]:
    """Return one binding for each topic and role. Raises ValueError, naming the key, if `sources` is invalid."""
    if sources.requests and not sources.predictions:
        raise ValueError("requests needs predictions, the source of the responses")
    prediction_topics = [topic for source in sources.predictions for topic in source.topics] or [NO_TOPIC]
    label_topics = {topic for source in sources.labels for topic in source.topics or prediction_topics}
    bindings: list[TopicBinding] = []
    for source in sources.predictions:
        bindings += _bind_prediction_source(source, sources.requests, label_topics)
    format_by_topic = {binding.topic: binding.format_name for binding in bindings}
    for source in sources.labels:
        for topic in source.topics or prediction_topics:
            format_name = source.format or format_by_topic.get(topic, "json")
            bindings += _bind_source("labels", replace(source, topic=topic, format=format_name))
    unique_bindings = [binding for index, binding in enumerate(bindings) if binding not in bindings[:index]]
    return resolve_shared_topics(unique_bindings)


def _get_source_key(role: TableRole) -> str:
    return "predictions" if role == "responses" else role


def _bind_prediction_source(
    source: SourceConfig, configured_requests: list[SourceConfig] | None, label_topics: set[str]
) -> list[TopicBinding]:
    """Return the bindings for a `predictions` source, for its requests, and for any labels that its records carry.

    `label_topics` are the topics of the model's `labels` sources.
    """
    source = replace(source, topic=source.topic or NO_TOPIC, format=source.format or "json")
    if source.values and not (source.label or FORMATS[source.format or ""].has_feedback):
        raise ValueError("predictions.values translates labels, but this source has none. Set labels.values")
    request_sources = _resolve_request_sources(source, configured_requests)
    preset = FORMATS[source.format or ""]
    # In a model server's format, features come from the request. A response's tensors could be mistaken for them.
    features = False if preset.derive_request_topic and (request_sources or not source.features) else source.features
    role: TableRole = "responses" if request_sources else "predictions"
    bindings = _bind_source(role, replace(source, label=None, features=features))
    for request_source in request_sources:
        bindings += _bind_source("requests", request_source)
    if preset.pair_id_path and request_sources and all(other.format == source.format for other in request_sources):
        pair_id = {"pair_id": parse_path(preset.pair_id_path)}
        bindings = [replace(binding, fields=binding.fields | pair_id) for binding in bindings]
    if source.label or (preset.has_feedback and not label_topics & set(source.topics)):
        timestamp = preset.label_timestamp_path or source.timestamp
        bindings += _bind_source("labels", replace(_restrict_to_role(source, "labels"), timestamp=timestamp))
    return bindings


def _restrict_to_role(source: SourceConfig, role: TableRole) -> SourceConfig:
    """Return a copy of `source` without the fields that `role` does not have."""
    return replace(source, **{name: None for name in MAPPING_FIELDS if name not in _FIELDS_BY_ROLE[role]})


def _resolve_request_sources(
    source: SourceConfig, configured_requests: list[SourceConfig] | None
) -> list[SourceConfig]:
    """Return the sources of the requests for the `predictions` source `source`, with the inherited keys filled in."""
    derive_topic = FORMATS[source.format or ""].derive_request_topic
    if configured_requests is None:
        configured_requests = [SourceConfig()] if derive_topic else []
    request_sources = []
    for request_source in configured_requests:
        topics = request_source.topics or [derive_topic(topic) if derive_topic else topic for topic in source.topics]
        if not all(topics):
            raise ValueError(
                f"format {source.format} logs requests on a separate topic. Set requests.topic to that topic, "
                "or set requests = false"
            )
        if derive_topic:
            defaults = _restrict_to_role(source, "requests")
        else:
            defaults = SourceConfig(format=source.format, model=source.model)
            if not request_source.topics:  # Requests and responses on one topic have the same structure.
                defaults = replace(defaults, id=source.id, timestamp=source.timestamp, features=source.features)
        overrides = {
            name: setting
            for name in SourceConfig.__struct_fields__
            if (setting := getattr(request_source, name)) not in (None, {})
        }
        request_sources.append(replace(defaults, **overrides | {"topic": topics}))
    return request_sources


def _bind_source(role: TableRole, source: SourceConfig) -> list[TopicBinding]:
    """Return one binding for each topic of `source`."""
    source_key, preset, field_names = _get_source_key(role), FORMATS[source.format or ""], _FIELDS_BY_ROLE[role]
    if invalid_names := [name for name in source.explicit_fields if name not in field_names]:
        raise ValueError(f"{source_key}.{invalid_names[0]}: {source_key} have only {', '.join(field_names)}")
    path_settings: dict[str, MultiPathSetting] = {**_DEFAULT_PATHS, **preset.fields, **source.explicit_fields}
    where = {**preset.where.get(source_key, {}), **source.where}
    fields = {}
    current_key = ""  # For the error message.
    try:
        for current_key in field_names:
            if setting := path_settings.get(current_key):
                fields[current_key] = _parse_field_setting(setting)
        current_key = "model"
        model_path = _parse_filter_path(source.model) if source.model else None
        current_key = "where"
        filters = [(_parse_filter_path(text), _parse_filter_values(values)) for text, values in where.items()]
    except ValueError as error:
        raise ValueError(f"{source_key}.{current_key}: {error}") from error
    has_output = "prediction" in fields or "probabilities" in fields
    if "id" not in fields or (source_key == "predictions" and not has_output):
        raise ValueError(f"{source_key} need an id, and predictions need a prediction or probabilities")
    return [
        TopicBinding(
            role=role,
            topic=topic,
            format_name=source.format or "",
            fields=fields,
            model_path=model_path,
            filters=filters,
            explicit_fields=frozenset(source.explicit_fields),
            label_values=source.values,
        )
        for topic in source.topics
    ]


def _parse_filter_path(text: str) -> FieldPath:
    if (path := parse_path(text)).has_wildcard:
        raise ValueError(f"this key selects whole records, so its path {text!r} cannot have [*]")
    return path


def _parse_filter_values(setting: FilterValue | list[FilterValue]) -> frozenset[str]:
    values = setting if isinstance(setting, list) else [setting]
    return frozenset(to_canonical_string(value) or "" for value in values)


def _parse_field_setting(setting: MultiPathSetting) -> FieldPath | dict[str, FieldPath]:
    if isinstance(setting, dict):
        return {name: parse_path(text) for name, text in setting.items()}
    if not isinstance(setting, list):
        return parse_path(str(setting))
    paths = [parse_path(text) for text in setting]
    name, path_count = Counter(path.feature_name for path in paths).most_common(1)[0]
    if path_count > 1:
        raise ValueError(f'two of its paths end in {name}. Name each, as in {{ start = "a.time", end = "b.time" }}')
    return {path.feature_name: path for path in paths}


def resolve_shared_topics(bindings: list[TopicBinding]) -> list[TopicBinding]:
    """Return `bindings` with `is_topic_shared` and `non_feature_names` set from the other bindings of each topic.

    Raises ValueError if two bindings of a topic conflict.
    """
    resolved_bindings = []
    for binding in bindings:
        siblings = [other for other in bindings if other.topic == binding.topic and other is not binding]
        if any(sibling.source_key == binding.source_key for sibling in siblings):
            raise ValueError(f"{binding.topic} is named twice as a source of {binding.source_key}")
        for sibling in siblings:
            if sibling.format_name != binding.format_name:
                raise ValueError(f"{binding.topic} has two formats: {binding.format_name} and {sibling.format_name}")
        non_feature_paths = list(_RESERVED_PATHS)
        for topic_binding in (binding, *siblings):
            non_feature_paths += topic_binding.iter_paths(excluded_field="features")
        non_feature_names = _find_names_under(binding.fields.get("features"), non_feature_paths)
        resolved_bindings.append(replace(binding, is_topic_shared=bool(siblings), non_feature_names=non_feature_names))
    return resolved_bindings


def _find_names_under(features: FieldPath | dict[str, FieldPath] | None, paths: list[FieldPath]) -> frozenset[str]:
    """Return the feature name of each of `paths` that is inside the object at `features`.

    If all keys of a flat event are features, excluding these names keeps the label out of the features.
    """
    names = set()
    for parent in features.alternatives if isinstance(features, FieldPath) else ():
        depth = len(parent.steps)
        for child in (alternative for path in paths for alternative in path.alternatives):
            if (child.root, child.steps[:depth]) == (parent.root, parent.steps):
                names.add(".".join(step for step in child.steps[depth:] if isinstance(step, str)))
    return frozenset(names)

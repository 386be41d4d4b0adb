"""Build each model's table of trimtab.toml, by applying the inference rules in order."""

from typing import Any

from trimtab.discovery.field_candidates import FieldCandidate
from trimtab.discovery.field_inference import find_model_field, infer_features, infer_metadata_fields, infer_timestamp
from trimtab.discovery.id_inference import find_join_key, index_values_by_id, infer_id
from trimtab.discovery.inferred_mapping import InferredMapping
from trimtab.discovery.init_options import SOURCE_KEYS, InitOptions, TomlTable
from trimtab.discovery.model_selection import sanitize_model_name, split_by_model
from trimtab.discovery.name_matching import STRONG_MATCH, find_best_matches
from trimtab.discovery.outcome_inference import find_inline_labels, infer_label, infer_prediction
from trimtab.discovery.questions import PromptFunction
from trimtab.discovery.sampler import TopicSampler
from trimtab.discovery.task_inference import infer_task_settings
from trimtab.discovery.topic_catalog import TopicCatalog
from trimtab.discovery.topic_selection import select_label_topics, select_prediction_topics, select_request_topics
from trimtab.streams.inference.sample import SampleInference


class ConfigBuilder:
    """Searches `topics` for whatever `options` does not name, and calls `prompt_user` where records are ambiguous."""

    def __init__(
        self, sampler: TopicSampler, topics: list[str], options: InitOptions, prompt_user: PromptFunction
    ) -> None:
        self._sampler = sampler
        self._options = options
        self._prompt_user = prompt_user
        self.inferences: dict[str, SampleInference] = {}  # By model. `infer_models` fills it.
        self._catalog = TopicCatalog(sampler, topics, options.model_overrides, prompt_user)

    def infer_models(self) -> dict[str, TomlTable]:
        """Return the table of each model, by name."""
        if self._options.predictions:  # These topics share one mapping, which is inferred from the first.
            topic_groups = [self._options.predictions]
        else:
            selected_topics = select_prediction_topics(self._catalog, self._options, self._prompt_user)
            topic_groups = [[topic] for topic in selected_topics]
        models: dict[str, TomlTable] = {}
        for topics in topic_groups:
            topic_mapping = self._catalog.load_mapping(topics[0], "predictions")
            for name, predictions in split_by_model(topic_mapping, self._options.model):
                unique_name = sanitize_model_name(f"{name}-{topics[0]}") if name in models else name
                models[unique_name], inference = self._infer_model_table(name, topics, predictions)
                self.inferences |= {unique_name: inference} if inference else {}
        return models

    def _infer_model_table(
        self, model_name: str, topics: list[str], predictions: InferredMapping
    ) -> tuple[TomlTable, SampleInference | None]:
        """The order of the steps matters: a path that one step maps is not a candidate in later steps."""
        overrides = self._options.model_overrides
        inferred_keys: TomlTable = {}
        label_topics = self._options.labels
        if label_topics is None:
            label_topics = select_label_topics(self._catalog, predictions, [*topics, *self._options.requests])
        labels = self._load_label_mapping(label_topics[0], topics) if label_topics else None
        join_key = find_join_key(predictions, labels) if labels else None
        id_candidate = infer_id(predictions, join_key[0] if join_key else None)
        labels_by_id: dict[str, Any] = {}
        if labels:
            labels_by_id = _infer_label_fields(labels, model_name, join_key[1] if join_key else None)
            inferred_keys["labels"] = _build_source_table(label_topics, labels)
        infer_timestamp(predictions)
        prediction = infer_prediction(predictions, id_candidate, labels_by_id)
        uses_inline_label = not labels and self._options.labels is None
        if unmapped_labels := _reserve_inline_labels(predictions, uses_inline_label):
            inferred_keys["exclude_features"] = [*overrides.get("exclude_features", ()), *unmapped_labels]
        infer_metadata_fields(predictions)
        if (requests := self._infer_requests(topics, predictions, prediction)) is not None:
            inferred_keys["requests"] = requests
        settings = {key: value for key, value in overrides.items() if key not in SOURCE_KEYS}
        table = settings | {"predictions": _build_source_table(topics, predictions)} | inferred_keys
        outputs = {(predictions.get_mapped_candidate("probabilities") or prediction).path_text, prediction.path_text}
        is_only_output = len(outputs) == 1 and "probabilities" not in overrides.get("predictions", {})
        score_path = prediction.path_text if is_only_output else None
        return infer_task_settings(self._sampler, model_name, table, score_path, self._prompt_user)

    def _load_label_mapping(self, topic: str, prediction_topics: list[str]) -> InferredMapping:
        """If the topic also holds predictions, the mapping covers only the records that have none."""
        labels = self._catalog.load_mapping(topic, "labels")
        if topic not in prediction_topics or labels.is_request_response_format:
            return labels
        prediction_fields = find_best_matches("prediction", labels.get_scalar_candidates())
        label_indices = [
            index
            for index in range(len(labels.documents))
            if all(candidate.record_values[index] is None for candidate in prediction_fields)
        ]
        return labels.select_records(label_indices, labels.mapping_keys) if label_indices else labels

    def _infer_requests(
        self, topics: list[str], predictions: InferredMapping, prediction: FieldCandidate
    ) -> TomlTable | bool | None:
        """Map the features. Return the value of the key `requests`, or None if the format's default applies."""
        request_topics = self._options.requests
        overrides = self._options.model_overrides.get("requests")
        if overrides is False:
            infer_features(predictions, prediction)
            return False
        if derive_request_topic := predictions.format.derive_request_topic:
            if request_topics or overrides:
                return (_build_topic_key(request_topics) if request_topics else {}) | (overrides or {})
            request_topic = derive_request_topic(topics[0])
            if request_topic == topics[0]:
                return None if predictions.get_mapped_candidate("features") else False
            return None if request_topic in self._catalog.topics else False
        if not request_topics and (features := infer_features(predictions, prediction)):
            if features.has_common_record(prediction):
                return None
            # Requests are separate records in the topic of predictions.
            return {"features": predictions.mapping_keys.pop("features", features.path_text)}
        if not (request_topics or self._options.labels or self._options.predictions):
            request_topics = select_request_topics(self._catalog, predictions, topics)
        if not request_topics:
            return None
        requests = self._catalog.load_mapping(request_topics[0], "requests")
        join_key = find_join_key(predictions, requests)
        infer_id(requests, join_key[1] if join_key else None)
        infer_timestamp(requests)
        infer_features(requests, prediction if prediction.path.has_wildcard else None)
        return _build_source_table(request_topics, requests) | {"format": requests.format_name}


def _infer_label_fields(
    labels: InferredMapping, model_name: str, join_candidate: FieldCandidate | None
) -> dict[str, Any]:
    """Complete the mapping of a topic of labels, and return the sampled labels by id."""
    id_candidate = infer_id(labels, join_candidate)
    if (model_field := find_model_field(labels)) and model_name in model_field.distinct_strings:
        labels.mapping_keys["model"] = model_field.path_text
        labels.reserve_candidate(model_field)
    infer_timestamp(labels)
    row_fields = find_best_matches("row", labels.get_scalar_candidates(), STRONG_MATCH)
    if row_fields and "row" not in labels.mapping_keys:
        labels.mapping_keys["row"] = row_fields[0].path_text
        labels.reserve_candidate(row_fields[0])
    return index_values_by_id(id_candidate, infer_label(labels))


def _reserve_inline_labels(predictions: InferredMapping, uses_inline_label: bool) -> list[str]:
    """Reserve the label candidates in a topic of predictions, and map one to `label` if `uses_inline_label`.

    Returns the names of the unmapped top-level ones, which `features = "*"` would otherwise read as features.
    """
    if "label" in predictions.mapping_keys or not (candidates := find_inline_labels(predictions)):
        return []
    for candidate in candidates:
        predictions.reserve_candidate(candidate)
    if uses_inline_label:
        label = predictions.choose_candidate("label", candidates, is_certain=len(candidates) == 1)
        predictions.mapping_keys["label"] = label.path_text
    return [
        candidate.path.feature_name
        for candidate in candidates
        if len(candidate.steps) == 1 and candidate.path_text not in ("label", predictions.mapping_keys.get("label"))
    ]


def _build_source_table(topics: list[str], mapping: InferredMapping) -> TomlTable:
    format_key = {} if mapping.format_name == "json" else {"format": mapping.format_name}
    return _build_topic_key(topics) | format_key | mapping.mapping_keys


def _build_topic_key(topics: list[str]) -> TomlTable:
    return {"topic": topics[0] if len(topics) == 1 else topics}

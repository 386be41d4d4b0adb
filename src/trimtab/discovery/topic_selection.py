"""Decide which topics hold predictions, labels and requests, where the user has not named them."""

from trimtab.discovery.id_inference import find_join_key
from trimtab.discovery.inferred_mapping import InferredMapping
from trimtab.discovery.init_options import InitOptions
from trimtab.discovery.name_matching import STRONG_MATCH, find_best_matches
from trimtab.discovery.outcome_inference import find_inline_labels, find_label_matches, has_probability_vector
from trimtab.discovery.questions import PromptFunction, Question
from trimtab.discovery.topic_catalog import RegistryRequiredError, TopicCatalog
from trimtab.errors import InputError
from trimtab.streams.inference.time_features import tokenize_name

_ALL_TOPICS, _NO_TOPIC = "all of them", "none"  # Options in questions.
_REQUEST_TOPIC_SUFFIXES = frozenset({"request", "requests", "input", "inputs", "features"})


def select_prediction_topics(catalog: TopicCatalog, options: InitOptions, prompt_user: PromptFunction) -> list[str]:
    """Return the topics of predictions. The user is asked unless exactly one topic qualifies."""
    previews = {
        topic: preview for topic, preview in catalog.preview_topics(options.labels or []) if _has_predictions(preview)
    }
    # A protobuf request also parses as a response, so prefer the topics from which a request topic can be derived.
    topics = [
        topic
        for topic, preview in previews.items()
        if not preview.format.derive_request_topic or preview.format.derive_request_topic(topic)
    ] or list(previews)
    if not topics and catalog.framed_topics:
        raise RegistryRequiredError(catalog.framed_topics[0])
    if not topics and not catalog.topics:
        raise InputError("Kafka has no topics, or this user is not authorized to list any.")
    if len(topics) == 1:
        return topics
    choices = [_ALL_TOPICS, *topics] if topics and not options.model else topics or catalog.topics
    answer = prompt_user(Question("Which topic holds the predictions?", "--predictions {}", choices))
    return topics if answer == _ALL_TOPICS else [answer]


def select_label_topics(catalog: TopicCatalog, predictions: InferredMapping, excluded_topics: list[str]) -> list[str]:
    """Return the topic of labels as a list of one. It is empty if there are no labels, or `predictions` has them."""
    has_feedback = predictions.format.has_feedback and predictions.get_mapped_candidate("label")
    if has_feedback or "label" in predictions.mapping_keys or find_inline_labels(predictions):
        return []
    mappings = {
        topic: preview
        for topic, preview in catalog.preview_topics(excluded_topics)
        if not (_has_predictions(preview) or preview.is_request_response_format)
    }
    topics_with_label_field = [topic for topic, mapping in mappings.items() if find_label_matches(mapping)]
    # A full sample is more likely than a preview to share ids with the predictions.
    mappings |= {topic: catalog.load_mapping(topic, "labels") for topic in topics_with_label_field}
    joinable_topics = [topic for topic, mapping in mappings.items() if find_join_key(predictions, mapping)]
    topics = [topic for topic in topics_with_label_field if topic in joinable_topics or not joinable_topics]
    topics = topics or [topic for topic in joinable_topics if not _has_requests(mappings[topic])]
    if not topics or (joinable_topics and len(topics) == 1):
        return topics
    choices = [*topics, _NO_TOPIC] if joinable_topics else [_NO_TOPIC, *topics]
    question = Question(f"Which topic holds the labels of {predictions.topic}?", "--labels {}", choices)
    answer = predictions.prompt_user(question)
    return [] if answer == _NO_TOPIC else [answer]


def select_request_topics(catalog: TopicCatalog, predictions: InferredMapping, excluded_topics: list[str]) -> list[str]:
    """Return the first topic of requests that shares ids with `predictions`, as a list of at most one."""
    return [
        topic
        for topic, preview in catalog.preview_topics(excluded_topics)
        if _has_requests(preview) and not _has_predictions(preview) and find_join_key(predictions, preview)
    ][:1]


def _has_predictions(mapping: InferredMapping) -> bool:
    if mapping.is_request_response_format:
        return any(map(mapping.get_mapped_candidate, ("prediction", "probabilities", "outputs")))
    scalars = mapping.get_scalar_candidates()
    return bool(
        find_best_matches("prediction", scalars, STRONG_MATCH)
        or has_probability_vector(mapping)
        or (find_best_matches("prediction", scalars) and find_best_matches("features", mapping.get_containers()))
    )


def _has_requests(mapping: InferredMapping) -> bool:
    if find_best_matches("features", mapping.get_unused_candidates(), STRONG_MATCH):
        return True
    # A `payload` object or a flat row could also be a label, so the topic's name decides.
    has_request_suffix = not _REQUEST_TOPIC_SUFFIXES.isdisjoint(tokenize_name(mapping.topic)[-1:])
    return has_request_suffix and not find_label_matches(mapping)

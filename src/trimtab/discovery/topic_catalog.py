"""Sample and parse a cluster's topics, to start the inference of their mappings."""

from collections.abc import Iterator

from trimtab.discovery.inferred_mapping import InferredMapping
from trimtab.discovery.init_options import TomlTable
from trimtab.discovery.questions import PromptFunction
from trimtab.discovery.sampler import INFERENCE_RECORD_COUNT, UNKNOWN_FRAMED_FORMAT, TopicSample, TopicSampler
from trimtab.errors import InputError
from trimtab.streams.decoding.documents import DocumentBatch
from trimtab.streams.decoding.paths import parse_path
from trimtab.streams.formats import FORMATS

_PREVIEW_RECORD_COUNT = 200
_MAX_TOPIC_COUNT = 300


class RegistryRequiredError(InputError):
    """`topic` cannot be parsed, because no schema registry is configured."""

    def __init__(self, topic: str) -> None:
        super().__init__(f"{topic} needs a schema registry. Set its address with --registry URL.")
        self.topic = topic


class TopicCatalog:
    """Creates an InferredMapping for any of `topics`, starting from the user's `model_overrides`."""

    def __init__(
        self, sampler: TopicSampler, topics: list[str], model_overrides: TomlTable, prompt_user: PromptFunction
    ) -> None:
        self.topics = topics
        self.framed_topics: list[str] = []  # Topics that have no preview because they need a schema registry.
        self._sampler = sampler
        self._model_overrides = model_overrides
        self._prompt_user = prompt_user
        self._previews: dict[str, InferredMapping | None] = {}

    def load_mapping(self, topic: str, source_key: str) -> InferredMapping:
        """Return a new mapping over a full sample. Raises InputError if the topic is empty or cannot be parsed."""
        sample = self._sampler.sample_topic(topic, INFERENCE_RECORD_COUNT, include_older=source_key != "labels")
        return self._create_mapping(topic, source_key, sample)

    def preview_topics(self, excluded_topics: list[str]) -> Iterator[tuple[str, InferredMapping]]:
        """Yield each other topic that can be parsed, with a cached mapping over a small sample."""
        if len(self.topics) > _MAX_TOPIC_COUNT:
            raise InputError(
                f"Kafka has {len(self.topics)} topics, and init searches at most {_MAX_TOPIC_COUNT}. "
                "Name yours with --predictions, and with --labels or --no-labels."
            )
        for topic in self.topics:
            if topic not in excluded_topics and (preview := self._load_preview(topic)):
                yield topic, preview

    def _load_preview(self, topic: str) -> InferredMapping | None:
        if topic not in self._previews:
            try:
                sample = self._sampler.sample_topic(topic, _PREVIEW_RECORD_COUNT)
                self._previews[topic] = self._create_mapping(topic, "", sample)
            except InputError as error:
                self._previews[topic] = None
                if isinstance(error, RegistryRequiredError):
                    self.framed_topics.append(topic)
        return self._previews[topic]

    def _create_mapping(self, topic: str, source_key: str, sample: TopicSample) -> InferredMapping:
        if not sample.records:
            raise InputError(f"{topic} is empty. trimtab needs records to infer its mapping.")
        overrides = self._model_overrides.get(source_key) or {}
        format_name = overrides.get("format") or self._sampler.detect_format(topic, sample) or "json"
        if format_name == UNKNOWN_FRAMED_FORMAT or (
            FORMATS[format_name].requires_registry and not self._sampler.registry
        ):
            raise RegistryRequiredError(topic)
        documents, skipped_records = self._sampler.parse_sample(topic, sample, format_name)
        if not documents:
            cause = next((cause for _, cause in skipped_records if cause), "it is a tombstone")
            raise InputError(
                f"no record of {topic} can be parsed. The cause for one record: {cause}. "
                f"The supported formats are: {', '.join(FORMATS)}."
            )
        return InferredMapping(
            documents=_apply_format_filters(documents, format_name),
            format_name=format_name,
            source_key=source_key,
            mapping_keys=overrides,
            prompt_user=self._prompt_user,
        )


def _apply_format_filters(documents: DocumentBatch, format_name: str) -> DocumentBatch:
    """Keep the records that match the format's `where` filter for any role. If none matches, keep all."""
    matching_indices: set[int] = set()
    for role_filter in FORMATS[format_name].where.values():
        conditions = [(parse_path(path_text), [value]) for path_text, value in role_filter.items()]
        matching_indices.update(documents.find_matching_indices(conditions))
    return documents.select_records(sorted(matching_indices)) if matching_indices else documents

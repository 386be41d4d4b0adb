"""The state of one topic's mapping during inference.

The rules that fill it are in `id_inference`, `outcome_inference` and `field_inference`.
"""

from contextlib import suppress

from trimtab.discovery.field_candidates import FieldCandidate, find_field_candidates
from trimtab.discovery.init_options import TomlTable
from trimtab.discovery.name_matching import EXACT_MATCH, find_best_matches, score_name_match
from trimtab.discovery.questions import PromptFunction, Question
from trimtab.errors import InputError
from trimtab.streams.decoding.documents import DocumentBatch
from trimtab.streams.decoding.paths import WILDCARD
from trimtab.streams.formats import FORMATS

_MAX_OPTION_COUNT = 12


class InferredMapping:
    """The candidate paths of `documents`, and the fields assigned to them so far.

    `source_key` is "predictions", "requests" or "labels", or "" while the topic's role is unknown. `mapping_keys`
    starts with the user's keys, and gains a key only where a path differs from the format's default.
    """

    def __init__(
        self,
        documents: DocumentBatch,
        format_name: str,
        source_key: str,
        mapping_keys: TomlTable,
        prompt_user: PromptFunction,
    ) -> None:
        self.documents = documents
        self.format_name = format_name
        self.format = FORMATS[format_name]
        self.source_key = source_key
        self.mapping_keys = dict(mapping_keys)
        self.prompt_user = prompt_user
        self.candidates = find_field_candidates(documents)
        self.reserved_candidates: list[FieldCandidate] = []
        self.assigned_fields = set(mapping_keys)  # Also gains the fields at their default paths, which have no key.

    @property
    def topic(self) -> str:
        return self.documents.topic

    @property
    def is_request_response_format(self) -> bool:
        """Whether the format is a model server's, which logs requests and responses as separate records."""
        return self.format.derive_request_topic is not None

    @property
    def has_fixed_envelope(self) -> bool:
        """Whether the format determines the id and the timestamp. For labels, even a model server's does not."""
        return self.is_request_response_format and self.source_key != "labels"

    def select_records(self, record_indices: list[int], mapping_keys: TomlTable) -> InferredMapping:
        """Return a new mapping over a subset of the records. The paths that select them are reserved."""
        subset = InferredMapping(
            documents=self.documents.select_records(record_indices),
            format_name=self.format_name,
            source_key=self.source_key,
            mapping_keys=mapping_keys,
            prompt_user=self.prompt_user,
        )
        for path_text in filter(None, [mapping_keys.get("model"), *mapping_keys.get("where", ())]):
            subset.reserve_candidate(FieldCandidate(subset.documents, path_text))
        return subset

    def get_mapped_candidate(self, field: str) -> FieldCandidate | None:
        """Return the candidate at the field's current or default path, or None if no record has a value there."""
        path_text = self.mapping_keys.get(field, self.format.fields.get(field, field))
        candidate = FieldCandidate(self.documents, path_text) if isinstance(path_text, str) else None
        return candidate if candidate and candidate.row_values else None

    def get_containers(self) -> list[FieldCandidate]:
        return [candidate for candidate in self.candidates if candidate.is_container]

    def get_unused_candidates(self) -> list[FieldCandidate]:
        """Return the candidates that are not reserved, and not inside a container of features."""
        feature_containers = find_best_matches("features", self.get_containers(), EXACT_MATCH)
        used = [*self.reserved_candidates, *[container for container in feature_containers if container.steps]]
        return [
            candidate
            for candidate in self.candidates
            if candidate in feature_containers or not any(map(candidate.is_nested_in, used))
        ]

    def get_scalar_candidates(self) -> list[FieldCandidate]:
        """Return the unused candidates that have one scalar for each row, except timestamps."""
        return [
            candidate
            for candidate in self.get_unused_candidates()
            if candidate.is_scalar and not candidate.is_timestamp and not _is_vector_element(candidate)
        ]

    def get_body_scalars(self) -> list[FieldCandidate]:
        return [candidate for candidate in self.get_scalar_candidates() if candidate.is_in_body]

    def reserve_candidate(self, candidate: FieldCandidate) -> None:
        """Exclude `candidate`, and every path inside it, from further inference."""
        self.reserved_candidates.append(candidate)

    def assign_field(self, field: str, candidate: FieldCandidate) -> FieldCandidate:
        """Map `field` to `candidate`, and return `candidate`."""
        current = self.get_mapped_candidate(field)
        if not current or current.record_values != candidate.record_values:
            self.mapping_keys[field] = candidate.path_text
        self.assigned_fields.add(field)
        self.reserve_candidate(candidate)
        return candidate

    def choose_candidate(self, field: str, options: list[FieldCandidate], is_certain: bool) -> FieldCandidate:
        """Map a required field to the first of `options` if `is_certain`, and otherwise to the user's answer."""
        flag_template = f"--set {self.source_key}.{field}={{}}"
        if not options:
            raise InputError(
                f"no field of {self.topic} could be the {field}. Set its path with {flag_template.format('PATH')}."
            )
        if is_certain:
            return self.assign_field(field, options[0])
        paths = [candidate.path_text for candidate in options[:_MAX_OPTION_COUNT]]
        answer = self.prompt_user(Question(f"Which field of {self.topic} is the {field}?", flag_template, paths))
        with suppress(ValueError):  # The answer is not a valid path.
            if (candidate := FieldCandidate(self.documents, answer)).row_values:
                return self.assign_field(field, candidate)
        raise InputError(f"no record of {self.topic} has a value at {answer!r}.")


def _is_vector_element(candidate: FieldCandidate) -> bool:
    """A list of scalars is one row's vector, unless its name says that it lists predictions, labels or ids."""
    return candidate.steps[-1:] == (WILDCARD,) and not (
        score_name_match("prediction", candidate)
        or score_name_match("label", candidate)
        or candidate.name_tokens[-1:] == ["ids"]
    )

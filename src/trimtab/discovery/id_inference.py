"""Infer which field is the request id, from its name and from the values that two topics share."""

from typing import Any

from trimtab.discovery.field_candidates import FieldCandidate
from trimtab.discovery.inferred_mapping import InferredMapping
from trimtab.discovery.name_matching import STRONG_MATCH, find_best_matches, score_name_match
from trimtab.streams.decoding.bindings import to_canonical_string

_MIN_DISTINCT_RATIO = 0.25
_MAX_JOIN_CANDIDATE_COUNT = 20  # For each topic.


def rank_id_candidates(mapping: InferredMapping) -> list[FieldCandidate]:
    """Return the candidates that could be the id, most likely first."""
    current = mapping.get_mapped_candidate("id")
    if current and ("id" in mapping.assigned_fields or mapping.has_fixed_envelope):
        return [current]
    return sorted(filter(_is_possible_id, mapping.get_unused_candidates()), key=_get_id_sort_key)


def _is_possible_id(candidate: FieldCandidate) -> bool:
    return (
        candidate.is_scalar
        and candidate.distinct_ratio > _MIN_DISTINCT_RATIO
        and bool(score_name_match("id", candidate) or not candidate.is_timestamp)
        and not any(type(value) is float and value % 1 for value in candidate.recent_values)
    )


def _get_id_sort_key(candidate: FieldCandidate) -> tuple[int, float, bool]:
    return -score_name_match("id", candidate), -round(candidate.distinct_ratio, 1), not candidate.is_in_body


def infer_id(mapping: InferredMapping, join_candidate: FieldCandidate | None) -> FieldCandidate:
    """Map the id to `join_candidate` if there is one, and otherwise to the candidate with the best name."""
    if join_candidate:
        return mapping.assign_field("id", join_candidate)
    options = rank_id_candidates(mapping)
    is_certain = len(options) == 1 or len(find_best_matches("id", options, STRONG_MATCH)) == 1
    return mapping.choose_candidate("id", options, is_certain)


def find_join_key(left: InferredMapping, right: InferredMapping) -> tuple[FieldCandidate, FieldCandidate] | None:
    """Return a candidate of `left` and one of `right` that share values, or None.

    Unrelated counters also overlap, so names decide among the pairs with at least half of the largest overlap.
    """
    left_candidates = rank_id_candidates(left)[:_MAX_JOIN_CANDIDATE_COUNT]
    right_candidates = rank_id_candidates(right)[:_MAX_JOIN_CANDIDATE_COUNT]
    if left.format.pair_id_path and left.has_fixed_envelope and "id" not in left.assigned_fields:
        left_candidates = [_select_server_id(left, left_candidates[:1], right_candidates)]
    overlaps = {
        (left_id, right_id): len(left_id.distinct_strings & right_id.distinct_strings)
        for left_id in left_candidates
        for right_id in right_candidates
    }
    max_overlap = max(overlaps.values(), default=0)
    return max(
        (pair for pair, overlap in overlaps.items() if overlap and 2 * overlap >= max_overlap),
        key=lambda pair: (score_name_match("id", pair[0]) + score_name_match("id", pair[1]), overlaps[pair]),
        default=None,
    )


def _select_server_id(
    mapping: InferredMapping, defaults: list[FieldCandidate], other_candidates: list[FieldCandidate]
) -> FieldCandidate:
    """Return the default id, unless the body's or the server's id shares more values with `other_candidates`."""
    pair_id_path = mapping.format.pair_id_path or ""
    alternatives = [FieldCandidate(mapping.documents, path) for path in (f"id | {pair_id_path}", pair_id_path)]
    other_values = set().union(*[candidate.distinct_strings for candidate in other_candidates])
    return max([*defaults, *alternatives], key=lambda candidate: len(candidate.distinct_strings & other_values))


def index_values_by_id(id_candidate: FieldCandidate, value_candidate: FieldCandidate) -> dict[str, Any]:
    """Return the value for each id. If a record has one id and several rows, use the first row."""
    values_by_id: dict[str, Any] = {}
    for record_id, record_value in zip(id_candidate.record_values, value_candidate.record_values, strict=True):
        if record_id is None or record_value is None:
            continue
        row_ids = record_id if id_candidate.path.has_wildcard else [record_id]
        row_values = record_value if value_candidate.path.has_wildcard else [record_value]
        for row_id, row_value in zip(row_ids, row_values, strict=False):
            values_by_id[to_canonical_string(row_id) or ""] = row_value
    return values_by_id

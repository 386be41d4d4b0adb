"""Rewrite stored rows after the score rule or a feature's type has changed."""

from collections.abc import Iterable, Iterator, Sequence

import msgspec
import numpy as np
from msgspec.structs import astuple, replace

from trimtab.columnar.column import Column
from trimtab.columnar.outcomes import get_numeric_outcomes
from trimtab.columnar.table import Array
from trimtab.protocol.policy import ScoreRule
from trimtab.scoring.scores import classify_scores, get_valid_scores
from trimtab.streams.rows import Rows
from trimtab.streams.schema import Schema

_SCORE_DECIMAL_COUNT = 7  # Removes the error that float32 adds to a score that was logged with fewer decimals.
_MIN_ROUNDED_SCORE = 0.01


def find_row_tables(root: object) -> list[Rows]:
    """Return each distinct `Rows` that `root` holds in structs, lists, tuples and dicts."""

    def iterate_tables(value: object) -> Iterator[Rows]:
        if isinstance(value, Rows):
            yield value
        elif isinstance(value, msgspec.Struct):
            yield from iterate_tables(astuple(value))
        elif isinstance(value, dict | list | tuple):
            for member in value.values() if isinstance(value, dict) else value:
                yield from iterate_tables(member)

    return list({id(rows): rows for rows in iterate_tables(root)}.values())


def decode_scores(schema: Schema, rows: Rows) -> Array:
    """Return the numeric predictions of `rows` as the service logged them, or NaN."""
    if not schema.score_rule:
        return get_numeric_outcomes(rows.prediction)
    uncertainties = rows.model_uncertainty.astype(float)
    scores = np.where(schema.get_class_indices(rows.prediction) == 1, 1 - uncertainties, uncertainties)
    return np.where(scores >= _MIN_ROUNDED_SCORE, scores.round(_SCORE_DECIMAL_COUNT), scores)


def change_score_rule(schema: Schema, rule: ScoreRule | None, tables: Sequence[Rows]) -> None:
    """Give `schema` the `rule` and its classes, and rewrite the predictions of `tables` in place."""
    scores_by_table = [decode_scores(schema, rows) for rows in tables]
    schema.score_rule, schema.classes = rule, list(rule.classes) if rule else []
    for rows, scores in zip(tables, scores_by_table, strict=True):
        rows.prediction, rows.model_uncertainty = scores, np.full(len(rows), np.nan, np.float32)
        rows.other_class_shares = np.empty((len(rows), 0), np.float32)
        if rule:
            scores = get_valid_scores(scores)
            is_second_class = scores >= rule.threshold
            rows.prediction = schema.encode_outcomes(classify_scores(rule, scores))
            rows.model_uncertainty = np.where(is_second_class, 1 - scores, scores).astype(np.float32)
            rows.other_class_shares = np.column_stack([is_second_class, ~is_second_class]).astype(np.float32)


def restrict_to_score_classes(schema: Schema, rows: Rows) -> None:
    """Make each label and fallback answer of `rows` one of the score rule's classes, or missing.

    Letter case is ignored. A fallback may answer with a score.
    """
    if not (rule := schema.score_rule):
        return
    index_by_name = {name.casefold(): index for index, name in enumerate(rule.classes)}
    class_outcomes = np.append(schema.encode_outcomes(Column.from_outcomes(rule.classes)), np.nan)

    def match_classes(outcomes: Array) -> Array:
        names = schema.decode_outcomes(outcomes).to_classes()
        return class_outcomes[names.map_categories(lambda name: index_by_name.get(name.casefold(), -1), -1).astype(int)]

    answers = rows.fallback_answer
    is_score = (answers > 0) & (answers < 1)
    rows.label = match_classes(rows.label)
    rows.fallback_answer = np.where(
        is_score,
        class_outcomes[(answers >= rule.threshold).astype(int)],
        match_classes(np.where(is_score, np.nan, answers)),
    )


def change_code_widths(schema: Schema, code_widths: dict[str, int], tables: Iterable[Rows]) -> None:
    """Give `schema` these `code_widths`, and rewrite the features of `tables` in place. Column indices change."""
    previous = replace(schema, time_features={})
    schema.code_widths, schema.stored_columns = code_widths, []
    for rows in tables:
        rows.features = schema.encode_features(previous.decode_features(rows), len(rows))

"""Decide which of a file's columns are class probabilities, and of which classes."""

from collections import Counter
from collections.abc import Sequence
from math import inf

import msgspec
import numpy as np

from trimtab.columnar.column import Column
from trimtab.columnar.table import Array
from trimtab.columnar.values import to_class_name
from trimtab.errors import InputError
from trimtab.estimators.tasks import TASKS
from trimtab.files.column_layout import CLASS_PREFIX, PROBABILITY_PREFIX, has_probability_prefix
from trimtab.files.log_chunk import LogChunk, ProbabilityColumns
from trimtab.files.log_file import LogFile
from trimtab.protocol.probabilities import PROBABILITY_SUM_TOLERANCE
from trimtab.settings import Settings

_MIN_MAIN_CLASS_SHARE = 0.95


class FileContext(msgspec.Struct, frozen=True):
    """What a model's other files show. The reference and the predictions must be read in the same way."""

    reference_features: frozenset[str] = frozenset()
    reference_probabilities: tuple[str, ...] = ()  # The classes that have a probability in the reference.
    classes: tuple[str, ...] = ()  # In the reference, or in a separate file of labels.
    has_reference_labels: bool = False


def list_classes(column: Column | None) -> list[str]:
    """Return the distinct values of `column` as class names."""
    return [] if column is None else column.list_classes()


def resolve_probability_columns(file: LogFile, settings: Settings, context: FileContext) -> ProbabilityColumns:
    """Raises InputError if the file has neither predictions nor probabilities, or a score's class is unknown."""
    positional_classes = [*map(str, settings.classes)]
    class_by_column = {
        name: class_name
        for name in file.column_names
        if name.startswith(CLASS_PREFIX) and (class_name := to_class_name(name.removeprefix(CLASS_PREFIX)))
    }
    candidates = [
        name for name in file.column_names if has_probability_prefix(name) and name not in context.reference_features
    ]
    if not file.row_count:
        return ProbabilityColumns()
    if not (class_by_column or candidates or "probabilities" in file.column_names):
        file.require_columns("prediction")
        return ProbabilityColumns(positional_classes=positional_classes, threshold_classes=settings.threshold_classes)
    sample = file.read_class_sample()
    predictions, labels = (sample.get_outcomes(name, positional_classes) for name in ("prediction", "label"))
    configured_classes = filter(None, map(to_class_name, [*settings.classes, settings.positive_class]))
    observed_classes = [*list_classes(predictions), *list_classes(labels), *context.classes]
    # A label may differ from the predicted class in letter case. The first spelling is kept.
    classes = [*{name.casefold(): name for name in reversed([*observed_classes, *configured_classes])}.values()]
    has_third_class, complement_class = len(classes) > 2, None
    if predictions is None and has_third_class and len(class_by_column) + len(candidates) < 2:
        classes = _find_two_main_classes(labels) or classes
    score_class = None
    if scores := sample.get_scores():
        score_class = _infer_score_class(file, scores.numbers, predictions, labels, classes, settings, context)
    elif not class_by_column and (settings.task is None or TASKS[settings.task].has_classes):
        class_by_column = _match_prefixed_columns(sample, candidates, classes, predictions, settings)
    if not (class_by_column or "probabilities" in file.column_names):
        file.require_columns("prediction")
    if predictions is None and len(scored_classes := [score_class] if scores else [*class_by_column.values()]) == 1:
        classes = _find_class_pair(file, str(scored_classes[0]), settings.class_names or classes)
        complement_class = classes[0] if has_third_class else None
    return ProbabilityColumns(
        class_by_column=class_by_column,
        positional_classes=positional_classes,
        has_score=scores is not None,
        score_class=score_class,
        known_classes=classes,
        complement_class=complement_class,
        threshold_classes=settings.threshold_classes,
    )


def describe_score(file: LogFile, columns: ProbabilityColumns) -> str:
    """Return a note on the class that `resolve_probability_columns` chose for a single score."""
    subject = "each row's predicted class" if columns.score_class is None else f"the class {columns.score_class!r}"
    return f"The column {file.schema.headers['probabilities']!r} is read as the probability of {subject}."


def _find_two_main_classes(labels: Column | None) -> list[str]:
    """Return the two most frequent labels if the others, such as ties, are rare. Otherwise return nothing."""
    if labels is None or (names := labels.to_classes()).codes is None:
        return []
    counts = Counter(names.categories[code] for code in names.codes.tolist() if code >= 0)
    main_counts = dict(counts.most_common(2))
    return [*main_counts] if sum(main_counts.values()) >= _MIN_MAIN_CLASS_SHARE * counts.total() else []


def _find_class_pair(file: LogFile, score_class: str, classes: list[str]) -> list[str]:
    """Return the class that a low score predicts, and `score_class`. Raises InputError if the first is unknown."""
    other_classes = [name for name in classes if name.casefold() != score_class.casefold()]
    if not other_classes and score_class in ("0", "1"):
        other_classes = [str(1 - int(score_class))]
    if len(other_classes) != 1:
        raise InputError(
            f"{file.path} has the probability of the class {score_class!r} and no predictions, which requires one "
            f"other class, but it has {len(other_classes)}. Set classes to the two classes, or use --prediction-column."
        )
    return [*other_classes, score_class]


def _match_prefixed_columns(
    sample: LogChunk, candidates: list[str], classes: list[str], predictions: Column | None, settings: Settings
) -> dict[str, str]:
    """Return the class of each column `p_<class>` that is a probability. One such as `p_value` is a feature."""
    class_by_folded_name = {name.casefold(): name for name in classes}
    suffixes = {name: suffix for name in candidates if (suffix := to_class_name(name[len(PROBABILITY_PREFIX) :]))}
    values = {name: column.numbers for name in suffixes if (column := sample.get_column(name))}
    class_by_column = {name: class_by_folded_name.get(suffix.casefold(), suffix) for name, suffix in suffixes.items()}
    matched_names = [name for name in values if class_by_column[name] in classes]
    unmatched_names = [name for name in values if name not in matched_names]
    if predictions is not None:
        numeric_classes = set(list_classes(Column(predictions.numbers))) - set(class_by_column.values())
        has_fractions = any(not float(name).is_integer() for name in numeric_classes)
        if has_fractions or (len(numeric_classes) > 2 and settings.task is None):  # Quantities or scores.
            return {}
    # A rare class may not occur in the file. Its column then completes the others' sum, or is never the likeliest.
    if matched_names or predictions is None:
        groups = [matched_names, [*values], *[[*values.keys() - {name}] for name in unmatched_names]]
        errors = [_compute_sum_error([values[name] for name in group]) for group in groups]
        if min(errors) <= PROBABILITY_SUM_TOLERANCE:
            matched_names = groups[int(np.argmin(errors))]
    elif len(classes) == 1 == len(values) and not any(
        ((array < 0) | (array >= 0.5)).any() for array in values.values()
    ):
        matched_names = unmatched_names
    return {name: class_name for name, class_name in class_by_column.items() if name in matched_names}


def _compute_sum_error(columns: Sequence[Array]) -> float:
    """Return the largest relative distance of a complete row's sum from 1, or from 100."""
    sums = np.sum(columns, axis=0) if len(columns) > 1 else np.empty(0)
    if not len(sums := sums[~np.isnan(sums)]):
        return inf
    return min(float(np.abs(sums / total - 1).max().round(6)) for total in (1, 100))


def _infer_score_class(
    file: LogFile,
    scores: Array,
    predictions: Column | None,
    labels: Column | None,
    classes: list[str],
    settings: Settings,
    context: FileContext,
) -> str | None:
    """Return the class of a single score, or None if the score is the probability of each row's predicted class."""
    if len(predicted_scores := _group_scores(scores, predictions)) > 1:
        (_, low_scores), *_, (high_class, high_scores) = sorted(predicted_scores.items(), key=lambda it: it[1].mean())
        is_confidence = low_scores.min() >= 0.5 and low_scores.max() > high_scores.min()
        return None if len(classes) > 2 or is_confidence else high_class
    if len(context.reference_probabilities) == 1:
        return context.reference_probabilities[0]
    if predicted_scores and (len(classes) > 2 or np.nanmin(scores) >= 0.5):
        return None
    if settings.positive_class is not None or len(settings.classes) == 2:
        return to_class_name(settings.classes[1] if settings.positive_class is None else settings.positive_class)
    if set(classes) <= {"0", "1"}:
        return "1"
    if predicted_scores and len(classes) == 2:
        return next(name for name in classes if name not in predicted_scores)
    if len(classes) == 2 == len(label_scores := _group_scores(scores, labels)):
        return max(label_scores, key=lambda name: label_scores[name].mean())
    raise InputError(
        f"{file.path} has one probability for each row, and its class is unknown. "
        "Name the class with --probability-column CLASS=NAME in `trimtab replay`, or set positive_class."
    )


def _group_scores(scores: Array, outcomes: Column | None) -> dict[str, Array]:
    """Return the scores of each class's rows, without missing ones."""
    if outcomes is None or (names := outcomes.to_classes()).codes is None:
        return {}
    codes = np.where(np.isnan(scores), -1, names.codes)
    return {names.categories[code]: scores[codes == code] for code in np.unique(codes).tolist() if code >= 0}

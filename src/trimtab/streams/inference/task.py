"""Infer a model's task from its predictions and labels."""

import sys
from typing import Self

import msgspec
import numpy as np

from trimtab.columnar.column import Column
from trimtab.columnar.table import Array
from trimtab.columnar.values import to_number
from trimtab.estimators.tasks import TASKS, TaskName
from trimtab.protocol.blocks import MAX_CLASS_COUNT, Predictions
from trimtab.protocol.policy import ScoreRule
from trimtab.scoring.scores import DEFAULT_DECISION_THRESHOLD, DEFAULT_SCORE_CLASSES, get_valid_scores
from trimtab.settings import Settings
from trimtab.streams.inference.score_classes import ScoreEvidence
from trimtab.streams.inference.stray_values import exceeds_stray_values, is_missing_value_text
from trimtab.streams.rows import Rows, create_empty_rows

_MAX_AMBIGUOUS_VALUE_COUNT = 50
_CONCLUSIVE_ROW_COUNT = 200  # This many predictions of one type make the task final.
_CONCLUSIVE_SCORE_COUNT = 1_000  # After this many predictions from 0 to 1, only labels can change the task.
_MAX_INVALID_SCORE_SHARE = 0.1
_CONCLUSIVE_FRACTION_COUNT = 50  # This many are not stray values, however many whole numbers there are.
# One repeated text may be an error message. It counts as this many predictions at most, until labels are texts too.
_MAX_SINGLE_TEXT_COUNT = 20
AMBIGUOUS_TASK_MESSAGE = (
    "Every prediction is a small whole number, which could be a class or a quantity. "
    'Set task to "regression" or "classification".'
)


class OutcomeCounts(msgspec.Struct):
    """Counts of predictions or of labels, by type. Texts that stand for a missing value are not counted."""

    text_count: int = 0  # Includes booleans.
    number_count: int = 0
    fraction_count: int = 0  # Numbers that are not whole.
    first_texts: list[str] = []  # At most two distinct ones.

    def add_outcomes(self, column: Column) -> Array:
        """Count the rows of `column`, and return their numbers."""
        numbers = column.numbers
        if column.codes is not None:
            is_text = column.get_text_mask()
            numbers = numbers[~is_text]
            codes = column.codes[is_text & (column.map_categories(is_missing_value_text) == 0)]
            self.text_count += len(codes)
            texts = [column.categories[code] for code in np.unique(codes)[:2].tolist()]
            self.first_texts = list(dict.fromkeys([*self.first_texts, *texts]))[:2]
        numbers = numbers[~np.isnan(numbers)]
        self.number_count += len(numbers)
        self.fraction_count += int(np.count_nonzero(numbers % 1))
        return numbers

    @property
    def has_fractions(self) -> bool:
        count = self.fraction_count
        return (
            2 * count > self.number_count
            or count >= _CONCLUSIVE_FRACTION_COUNT
            or exceeds_stray_values(count, self.number_count)
        )


class TaskInference(msgspec.Struct):
    """The task that the settings and most values so far indicate. It can change while `is_provisional`.

    Predictions from 0 to 1 are provisional until labels show whether they are scores for two classes. Meanwhile they
    count as quantities or, if the settings imply classes, as scores for DEFAULT_SCORE_CLASSES.
    """

    task_name: TaskName | None = None
    integer_predictions: list[float] = []  # The distinct predictions, while the task is ambiguous.
    is_provisional: bool = False
    score_rule: ScoreRule | None = None
    awaits_labels: bool = False  # The predictions may be scores, and their classes are not known yet.
    held_rows: Rows = msgspec.field(default_factory=create_empty_rows)  # Those labeled while `awaits_labels`.
    predictions: OutcomeCounts = msgspec.field(default_factory=OutcomeCounts)
    labels: OutcomeCounts = msgspec.field(default_factory=OutcomeCounts)
    probability_row_count: int = 0
    score_evidence: ScoreEvidence = msgspec.field(default_factory=ScoreEvidence)

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        inference = cls(is_provisional=True)
        inference.update_task(settings)
        return inference

    @property
    def is_final(self) -> bool:
        return self.task_name is not None and not self.is_provisional

    def observe_predictions(self, predictions: Predictions, settings: Settings) -> None:
        if self.is_final or (self.awaits_labels and self.score_evidence.scores.count >= _CONCLUSIVE_SCORE_COUNT):
            return
        column = predictions.prediction
        if predictions.probabilities:
            has_probabilities = np.any([entry.get_present_mask() for entry in predictions.probabilities.values()], 0)
            # A score may be logged with the probabilities that follow from it.
            named_numbers = [to_number(name) for name in predictions.probabilities]
            is_score = (column.numbers > 0) & (column.numbers < 1) & ~np.isin(column.numbers, named_numbers)
            if settings.decision_threshold is not None:  # A score of exactly 0 or 1 is not a class either.
                is_score |= is_score.any() & (column.numbers >= 0) & (column.numbers <= 1)
            has_probabilities &= ~(is_score & (len(predictions.probabilities) <= 2))
            self.probability_row_count += int(has_probabilities.sum())
            column = column[~has_probabilities]
        numbers = self.predictions.add_outcomes(column)
        scores = get_valid_scores(numbers)
        self.score_evidence.scores.add_scores(scores[~np.isnan(scores)])
        if not self.predictions.has_fractions:
            distinct_numbers = np.union1d(numbers[numbers % 1 == 0], self.integer_predictions)
            self.integer_predictions = distinct_numbers[-MAX_CLASS_COUNT:].tolist()
        self.update_task(settings)

    def observe_labels(self, labels: Column, settings: Settings) -> None:
        if not self.is_final:
            self.labels.add_outcomes(labels)
            self.update_task(settings)

    def observe_scored_labels(self, scores: Array, labels: Column, settings: Settings) -> None:
        """Record the `labels` of predictions whose values are `scores`. Call it only while `awaits_labels`."""
        self.score_evidence.add_labels(get_valid_scores(scores), labels)
        self.update_task(settings)

    def observe_table(self, predictions: Predictions, labels: Column | None, settings: Settings) -> None:
        """Decide from a reference, in which row `i` of `predictions` has the label `labels[i]`."""
        self.observe_predictions(predictions, settings)
        if labels is not None:
            self.observe_labels(labels, settings)
            if self.awaits_labels:
                self.observe_scored_labels(predictions.prediction.numbers, labels, settings)
        self.update_task(settings, is_last_evidence=True)

    def update_task(self, settings: Settings, is_last_evidence: bool = False) -> None:
        """Apply the evidence so far. With `is_last_evidence`, the result is final if there is any."""
        if self.is_final:
            if self.score_rule:
                self.score_rule = _build_score_rule(self.score_rule.classes, settings)
            return
        self.score_rule, self.awaits_labels = None, False
        configured_task = get_configured_task(settings)
        if self._describe_invalid_scores(settings):
            self.task_name, is_conclusive = None, False  # No policy is published, so no request is rejected.
        elif self._may_be_scores(settings, is_last_evidence):
            names = settings.class_names
            classes = (names[0], names[1]) if names else self.score_evidence.infer_classes(settings, is_last_evidence)
            if classes or configured_task or _has_text_default(settings):
                self.score_rule = _build_score_rule(classes or DEFAULT_SCORE_CLASSES, settings)
            self.task_name, self.awaits_labels = "classification" if self.score_rule else "regression", not classes
            is_conclusive = bool(classes) and (
                not names or is_last_evidence or self.predictions.number_count >= _CONCLUSIVE_ROW_COUNT
            )
        else:
            self.task_name = configured_task or self._infer_task_name()
            is_conclusive = is_last_evidence or self._is_conclusive(settings)
        self.is_provisional = not is_conclusive

    def describe_unknown_task(self, settings: Settings) -> str:
        """Return why there is no `task_name`, or why the labels so far do not name a score's classes."""
        if self.awaits_labels:
            return (
                f"The predictions look like scores, but every label is {' or '.join(self.score_evidence.by_label)}. "
                "Set classes to the two classes, with the score's own second, or set default_label."
            )
        default_message = AMBIGUOUS_TASK_MESSAGE if self.integer_predictions else "The predictions are empty."
        return self._describe_invalid_scores(settings) or default_message

    def _describe_invalid_scores(self, settings: Settings) -> str | None:
        """Return an error message if the settings declare scores, but many predictions are not from 0 to 1."""
        count, counts = self._count_invalid_scores(), self.predictions
        if settings.decision_threshold is None or count <= _MAX_INVALID_SCORE_SHARE * counts.number_count:
            return None
        return (
            f"decision_threshold is set, but {count:,} of {counts.number_count:,} predictions are outside 0 to 1. "
            "A score must be the probability of a class."
        )

    def _count_invalid_scores(self) -> int:
        return self.predictions.number_count - self.score_evidence.scores.count

    def _has_invalid_scores(self) -> bool:
        return exceeds_stray_values(self._count_invalid_scores(), self.predictions.number_count) or (
            2 * self._count_invalid_scores() > self.predictions.number_count
        )

    def _count_class_rows(self) -> int:
        """Return the weight of the evidence for classes, which is compared with the count of numeric predictions."""
        counts = self.predictions
        is_capped = counts.has_fractions and self._has_single_text()
        return self.probability_row_count + min(counts.text_count, _MAX_SINGLE_TEXT_COUNT if is_capped else sys.maxsize)

    def _has_single_text(self) -> bool:
        return len(self.predictions.first_texts) < 2 and self.labels.text_count < _MAX_SINGLE_TEXT_COUNT

    def _may_be_scores(self, settings: Settings, is_last_evidence: bool) -> bool:
        names, counts = settings.class_names, self.predictions
        if (settings.task and not TASKS[settings.task].has_classes) or settings.has_regression_settings:
            return False
        if len(names) not in (0, 2) or counts.number_count <= self._count_class_rows():
            return False
        if settings.decision_threshold is not None:
            return True
        return (
            counts.has_fractions
            and not self._has_invalid_scores()
            and not any(to_number(name) % 1 > 0 for name in names)
            and not self.score_evidence.contradicts_two_classes(is_last_evidence)
        )

    def _infer_task_name(self) -> TaskName | None:
        counts, values = self.predictions, self.integer_predictions
        if (class_row_count := self._count_class_rows()) and class_row_count >= counts.number_count:
            return "classification"
        if counts.has_fractions:
            return "regression"
        if exceeds_stray_values(self.probability_row_count, counts.number_count):
            return "classification"
        exceeds_class_numbers = len(values) > _MAX_AMBIGUOUS_VALUE_COUNT and values[-1] > MAX_CLASS_COUNT
        return "regression" if exceeds_class_numbers or (values and self.labels.has_fractions) else None

    def _is_conclusive(self, settings: Settings) -> bool:
        """Return whether no later value may change `task_name`. The predictions are not scores."""
        if not self.task_name:
            return False
        if not TASKS[self.task_name].has_classes:
            return bool(settings.task) or self.predictions.number_count >= _CONCLUSIVE_ROW_COUNT
        row_count = self.probability_row_count + (0 if self._has_single_text() else self.predictions.text_count)
        return (  # A score is often exactly 0 or 1, so those two values are weaker evidence of classes.
            row_count + self._count_invalid_scores() >= _CONCLUSIVE_ROW_COUNT
            or self.predictions.number_count >= _CONCLUSIVE_SCORE_COUNT
        )


def get_configured_task(settings: Settings) -> TaskName | None:
    return "classification" if settings.decision_threshold is not None else settings.task


def _has_text_default(settings: Settings) -> bool:
    return settings.default_label is not None and bool(np.isnan(to_number(settings.default_label)))


def _build_score_rule(classes: tuple[str, str], settings: Settings) -> ScoreRule:
    return ScoreRule(classes, settings.decision_threshold or DEFAULT_DECISION_THRESHOLD)

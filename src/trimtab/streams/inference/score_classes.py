"""Infer from labels whether predictions from 0 to 1 are scores, and for which two classes."""

from math import sqrt

import msgspec
import numpy as np

from trimtab.columnar.column import Column
from trimtab.columnar.table import Array
from trimtab.columnar.values import to_class_name, to_number
from trimtab.scoring.scores import DEFAULT_SCORE_CLASSES
from trimtab.settings import Settings
from trimtab.streams.inference.stray_values import MIN_EVIDENCE_COUNT, is_missing_value_text

_MAX_NAME_COUNT = 20
# A share or a rate can have many labels of exactly 0 and 1, so numeric classes need more labels than named ones.
_MIN_NUMERIC_LABEL_COUNT = 100
_MIN_NUMERIC_LABEL_COUNT_WITH_STRAYS = 1_000
_MAX_STRAY_NUMBER_SHARE = 0.002
_MAX_STRAY_TEXT_SHARE = 0.2
_MIN_ORIENTATION_Z_SCORE = 3.0
_MIN_CONVENTION_LABEL_COUNT = 100  # From here on, names give the order if the scores do not.
_POSITIVE_NAMES = frozenset({"1", "yes", "positive"})


class ScoreMoments(msgspec.Struct):
    count: int = 0
    total: float = 0.0
    squared_total: float = 0.0

    def add_scores(self, scores: Array) -> None:
        self.count += len(scores)
        self.total += float(scores.sum())
        self.squared_total += float(scores @ scores)

    @property
    def mean(self) -> float:
        return self.total / max(self.count, 1)

    @property
    def deviation(self) -> float:
        return sqrt(max(self.squared_total / max(self.count, 1) - self.mean**2, 1e-24))


class ScoreEvidence(msgspec.Struct):
    """The moments of all scores, and of those with each label."""

    scores: ScoreMoments = msgspec.field(default_factory=ScoreMoments)
    by_label: dict[str, ScoreMoments] = {}  # By text or whole number, in the letter case that occurred first.
    other_number_count: int = 0  # Fractional labels, and numbers beyond _MAX_NAME_COUNT.

    def add_labels(self, scores: Array, labels: Column) -> None:
        """The arguments have one entry for each labeled prediction."""
        is_scored, is_fractional = ~np.isnan(scores), labels.numbers % 1 > 0
        self.other_number_count += int((is_scored & is_fractional).sum())
        scores, names = scores[is_scored & ~is_fractional], labels[is_scored & ~is_fractional].to_classes()
        if names.codes is None:
            return
        codes, counts = np.unique(names.codes[names.codes >= 0], return_counts=True)
        for code in codes[np.argsort(-counts, kind="stable")].tolist():
            if is_missing_value_text(name := self._match_name(names.categories[code])):
                continue
            if name in self.by_label or len(self.by_label) < _MAX_NAME_COUNT:
                self.by_label.setdefault(name, ScoreMoments()).add_scores(scores[names.codes == code])
            elif _is_number(name):
                self.other_number_count += int((names.codes == code).sum())

    @property
    def label_count(self) -> int:
        return self.other_number_count + sum(moments.count for moments in self.by_label.values())

    def contradicts_two_classes(self, is_final: bool) -> bool:
        """Return whether too many labels have neither of the two most frequent values."""
        number_count, text_count = self._count_stray_labels()
        min_count = min(MIN_EVIDENCE_COUNT, self.label_count // 2 + 1) if is_final else MIN_EVIDENCE_COUNT
        return number_count >= max(min_count, _MAX_STRAY_NUMBER_SHARE * self.label_count) or (
            self.label_count >= _MIN_CONVENTION_LABEL_COUNT and text_count > _MAX_STRAY_TEXT_SHARE * self.label_count
        )

    def infer_classes(self, settings: Settings, is_final: bool) -> tuple[str, str] | None:
        """Return the two classes, with the score's own second, or None if that needs more labels.

        With `is_final`, any two names are enough. A label of 0 or 1 implies the other.
        """
        default_name, positive_name = (
            name and self._match_name(name)
            for name in map(to_class_name, (settings.default_label, settings.positive_class))
        )
        min_count = 1 if is_final else MIN_EVIDENCE_COUNT
        names = [name for name in self._rank_names() if self.by_label[name].count >= min_count]
        if default_name:
            names.insert(0, default_name)
        if is_final and self.by_label:
            names += filter(None, [positive_name])
            names += DEFAULT_SCORE_CLASSES if set(names) <= set(DEFAULT_SCORE_CLASSES) else ()
        if len(names := list(dict.fromkeys(names))[:2]) < 2:
            return None
        has_strays = self._count_stray_labels()[0] > 0
        min_label_count = _MIN_NUMERIC_LABEL_COUNT_WITH_STRAYS if has_strays else _MIN_NUMERIC_LABEL_COUNT
        if not is_final and all(map(_is_number, names)) and self.label_count < min_label_count:
            return None
        first, second = names
        z_score = self._compare_scores(first, second)
        if abs(z_score) < _MIN_ORIENTATION_Z_SCORE:
            preference = _rank_as_positive(second, positive_name, default_name)
            preference -= _rank_as_positive(first, positive_name, default_name)
            if not is_final and not (preference and self.label_count >= _MIN_CONVENTION_LABEL_COUNT):
                return None
            z_score = preference or z_score
        return (first, second) if z_score >= 0 else (second, first)

    def _match_name(self, name: str) -> str:
        return next((known for known in self.by_label if known.casefold() == name.casefold()), name)

    def _rank_names(self) -> list[str]:
        return sorted(self.by_label, key=lambda name: -self.by_label[name].count)

    def _count_stray_labels(self) -> tuple[int, int]:
        """Return how many numbers and how many texts are not among the two most frequent labels."""
        counts = {True: self.other_number_count, False: 0}
        for name in self._rank_names()[2:]:
            counts[_is_number(name)] += self.by_label[name].count
        return counts[True], counts[False]

    def _compare_scores(self, first: str, second: str) -> float:
        """Return the z-score of the difference in mean score. All scores stand in for a class without labels."""
        low, high = (self.by_label.get(name, self.scores) for name in (first, second))
        standard_error = self.scores.deviation * sqrt(1 / max(low.count, 1) + 1 / max(high.count, 1))
        return (high.mean - low.mean) / standard_error


def _is_number(name: str) -> bool:
    return not np.isnan(to_number(name))


def _rank_as_positive(name: str, positive_name: str | None, default_name: str | None) -> int:
    return 4 * (name.casefold() in _POSITIVE_NAMES) - 2 * (name == default_name) + (name == positive_name)

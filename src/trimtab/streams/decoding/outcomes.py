"""Parses predictions and labels in the forms that servers use: a scalar, a wrapped scalar, or class probabilities."""

import re
from collections.abc import Sequence
from typing import Any

from trimtab.columnar.values import to_class_name, to_number
from trimtab.protocol.blocks import MAX_CLASS_COUNT
from trimtab.protocol.events import to_class_probabilities
from trimtab.protocol.probabilities import PROBABILITY_SUM_TOLERANCE
from trimtab.streams.decoding.documents import parse_embedded_json
from trimtab.streams.formats.format import Unreadable

type ProbabilityByClass = dict[Any, Any]

_CLOSING_BRACKETS = ("]", ")", "}")
# A list or a tuple, as Python, NumPy and PyTorch print them. "(5)" is not one, and neither is the interval "(0, 5]".
_PRINTED_LIST_PATTERN = re.compile(
    r"\[([^()]*)\]|\(([^()]*,[^()]*)\)|(?:array|tensor|np\.\w+)\(([^()=]*)(?:, \w+=.*)?\)"
)


def parse_outcomes(
    values: list[Any], classes: Sequence[str]
) -> tuple[list[Any], list[ProbabilityByClass | None] | None]:
    """Return each value as a scalar, and its class probabilities or None. The second list is None if all are scalars.

    A list or object of one item is unwrapped, also if it is written as text. Raises ValueError if a longer one is not
    a probability vector.
    """
    value_types = set(map(type, values))
    has_containers = not value_types.isdisjoint((list, dict))
    if str in value_types and (has_containers or any(map(_may_be_container, set(values)))):
        values = [*map(parse_container_text, values)]
    elif not has_containers:
        return values, None
    outcomes, probability_rows = [], []
    for value in values:
        while type(value) in (list, dict) and len(value) == 1:
            (value,) = value.values() if type(value) is dict else value
        probabilities = _parse_probabilities(value, classes) if type(value) in (list, dict) else None
        outcomes.append(get_most_probable_class(probabilities, classes) if probabilities else value)
        probability_rows.append(probabilities)
    return outcomes, probability_rows


def parse_container_text(value: Any) -> Any:
    """Return the list or object that a string such as "[0.2 0.8]" holds. Any other value is returned unchanged."""
    if not _may_be_container(value):
        return value
    if (parsed := parse_embedded_json(value if '"' in value else value.replace("'", '"'))) and type(parsed) is not str:
        return parsed
    if not (match := _PRINTED_LIST_PATTERN.fullmatch(value.strip())):
        return value
    try:
        return [*map(float, re.findall(r"[^\[\],\s]+", match[match.lastindex or 0]))] or value
    except ValueError:
        return value


def _may_be_container(value: Any) -> bool:
    return type(value) is str and value.endswith(_CLOSING_BRACKETS)


def is_probability_vector(value: list[Any] | dict[Any, Any]) -> bool:
    numbers = value.values() if isinstance(value, dict) else value
    return (
        1 < len(numbers) <= MAX_CLASS_COUNT
        and set(map(type, numbers)) <= {int, float}
        and 0 <= min(numbers) <= max(numbers) <= 1
        and abs(sum(numbers) - 1) <= PROBABILITY_SUM_TOLERANCE
    )


def _parse_probabilities(value: Any, classes: Sequence[str]) -> ProbabilityByClass:
    if not is_probability_vector(value):
        message = (
            f"it has {len(value)} values that are not probabilities. Several outputs need one model each: "
            "select an output in each model's paths, for example with [0]"
        )
        raise Unreadable(message, "not_probabilities")
    return to_class_probabilities(value, classes)


def derive_prediction(
    probabilities: ProbabilityByClass, classes: Sequence[str], threshold_classes: Sequence[str] | None
) -> Any:
    """Return the prediction of a row that has only `probabilities`.

    With `Settings.threshold_classes` it is a binary classifier's score, so that `decision_threshold` applies to it.
    """
    if threshold_classes is not None and len(probabilities) <= 2:
        by_name = {to_class_name(name): value for name, value in probabilities.items()}
        for name in [*threshold_classes, *(by_name if len(by_name) == 1 else ())]:
            if name in by_name:
                return by_name[name]
    return get_most_probable_class(probabilities, classes)


def get_most_probable_class(probabilities: ProbabilityByClass, classes: Sequence[str]) -> Any:
    """Return the class with the highest probability, or None if it cannot be determined."""
    # `number == number` excludes NaN.
    scores = {name: number for name, value in probabilities.items() if (number := to_number(value)) == number}
    if len(probabilities) == 1 and scores:  # A binary classifier's single score, for the positive class.
        ((positive_class, score),) = scores.items()
        default_class = "0" if str(positive_class) == "1" else None
        negative_class = next((name for name in classes if name != str(positive_class)), default_class)
        return positive_class if score >= 0.5 else negative_class
    return max(scores, key=scores.__getitem__, default=None)

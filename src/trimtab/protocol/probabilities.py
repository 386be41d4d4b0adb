"""Check the scale of a row's class probabilities. Guards, workers and files apply the same rule."""

from typing import Any

from trimtab.columnar.values import to_number

PROBABILITY_SUM_TOLERANCE = 0.02  # Allows for rounded probabilities.
MIN_PROBABILITY, MAX_PROBABILITY = -0.001, 1.001  # Allow for floating-point error. Scoring clips to 0 and 1.
SCALE_REQUIREMENT = "Probabilities must be from 0 to 1, or be percentages of several classes that sum to 100"


class ProbabilityScaleError(ValueError):
    """A value is outside the range from 0 to 1, and the row is not in percent."""


def rescale_probabilities(probabilities: dict[Any, Any]) -> dict[Any, Any]:
    """Return `probabilities`, divided by 100 if in percent. Raises ProbabilityScaleError for other scales.

    One row cannot show the scale of a single score, since 0.7 could be 0.7%.
    """
    for value in probabilities.values():
        if type(value) is not float or not 0.0 <= value <= 1.0:
            break
    else:
        return probabilities
    # `number == number` excludes NaN.
    numbers = {name: number for name, value in probabilities.items() if (number := to_number(value)) == number}
    if not numbers or MIN_PROBABILITY <= min(numbers.values()) <= max(numbers.values()) <= MAX_PROBABILITY:
        return probabilities
    is_percent = len(numbers) > 1 and abs(sum(numbers.values()) / 100 - 1) <= PROBABILITY_SUM_TOLERANCE
    if not is_percent or min(numbers.values()) < MIN_PROBABILITY:
        raise ProbabilityScaleError(SCALE_REQUIREMENT)
    return {name: number / 100 for name, number in numbers.items()}

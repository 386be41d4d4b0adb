"""The types and the reporting that all fallback strategies share."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from trimtab.guard.guard import Guard
from trimtab.protocol.verdict import Verdict

log = logging.getLogger("trimtab.guard")
type Function = Callable[..., Any]


class Prediction(msgspec.Struct, frozen=True):
    """A model's output with optional details. The fields after `value` are arguments of `Guard.check`."""

    value: Any
    probabilities: Any = None
    uncertainty: Any = None
    embedding: Any = None
    attributions: Any = None
    decision: Any = None
    context: Any = None
    features: Mapping[Any, Any] | None = None  # Checked instead of the request's, if the model derives its features.


class Answer(msgspec.Struct, frozen=True):
    """The result of one request. `value` is the model's if the verdict is accepted, and otherwise the fallback's."""

    value: Any
    verdict: Verdict
    prediction: Prediction | None  # None if the model failed.
    error: Exception | None = None  # What the model raised, or a TimeoutError.


class GuardedModel:
    """The base class of the fallback strategies.

    `timeout` limits the model, in seconds. `cost` is that of one fallback, in the units of the model's error.
    `act(prediction, features, ...)` converts an accepted prediction to the result.
    """

    def __init__(
        self,
        guard: Guard,
        model: Function,
        fallback: Function,
        *,
        timeout: float | None = None,
        cost: float = 0.0,
        act: Function | None = None,
    ) -> None:
        if timeout is not None and not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, got {timeout!r}")
        self._guard, self._model, self._fallback, self._act = guard, model, fallback, act
        self._timeout_seconds, self._fallback_cost = timeout, cost
        self._failure_count = 0

    def _check_prediction(self, request_id: Any, features: Any, model_output: Any) -> Answer:
        prediction = model_output if isinstance(model_output, Prediction) else Prediction(model_output)
        verdict = self._guard.check(
            request_id,
            features if prediction.features is None else prediction.features,
            prediction.value,
            probabilities=prediction.probabilities,
            uncertainty=prediction.uncertainty,
            embedding=prediction.embedding,
            attributions=prediction.attributions,
            decision=prediction.decision,
            context=prediction.context,
        )
        return Answer(prediction.value, verdict, prediction)

    def _report_failure(self, request_id: Any, features: Any, error: Exception) -> Answer:
        """Return a rejected answer with no value. The failure is logged if the count is a power of two."""
        self._failure_count += 1
        if self._failure_count.bit_count() == 1:
            log.warning("The model %s failed (failure %d)", self._guard.model, self._failure_count, exc_info=error)
        return Answer(None, self._guard.failure(request_id, features, error), None, error)

    def _report_fallback(self, request_id: Any, rejected_answer: Answer, fallback_value: Any) -> Answer:
        """Return `rejected_answer` with the fallback's value."""
        # With `act`, results are not predictions: no label can score them, and they may contain user data.
        self._guard.fallback(request_id, answer=None if self._act else fallback_value, cost=self._fallback_cost)
        return Answer(fallback_value, rejected_answer.verdict, rejected_answer.prediction, rejected_answer.error)

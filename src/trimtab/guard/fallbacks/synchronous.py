"""The three fallback strategies for synchronous code. `asynchronous` has the same for asyncio."""

from collections.abc import Callable
from concurrent.futures import as_completed, wait
from functools import partial
from inspect import iscoroutinefunction
from typing import Any, override

from msgspec.structs import replace

from trimtab.guard.fallbacks.base import Answer, Function, GuardedModel
from trimtab.guard.fallbacks.hedge_delay import Delay, HedgeDelay
from trimtab.guard.fallbacks.thread_pool import UnqueuedThreadPool
from trimtab.guard.guard import Guard
from trimtab.protocol.verdict import Verdict


class Sequential(GuardedModel):
    """Runs the fallback only after a rejection.

    `threads` limits the background calls of the model, and separately those of the fallback. `options` are `timeout`,
    `cost` and `act`.
    """

    def __init__(self, guard: Guard, model: Function, fallback: Function, *, threads: int = 64, **options: Any) -> None:
        super().__init__(guard, model, fallback, **options)
        _require_synchronous(model=model, fallback=fallback, act=self._act)
        # Separate pools, so that a model that hangs cannot take the fallback's threads.
        self._model_pool, self._fallback_pool = UnqueuedThreadPool(threads), UnqueuedThreadPool(threads)

    def __call__(self, request_id: Any, features: Any, *extra_arguments: Any) -> Answer:
        """Serve one request. The model and the fallback are each called with `features` and `extra_arguments`."""
        get_fallback_value = self._prepare_fallback(features, *extra_arguments)
        try:
            model_output = self._call_model(features, *extra_arguments)
        except Exception as error:
            answer = self._report_failure(request_id, features, error)
        else:
            answer = self._check_prediction(request_id, features, model_output)
        if not answer.verdict.accepted:
            return self._report_fallback(request_id, answer, get_fallback_value())
        if self._act:
            act = partial(self._act, answer.prediction)
            return replace(answer, value=self._call_act(act, answer.verdict, features, *extra_arguments))
        return answer

    def _call_act(self, act: Function, verdict: Verdict, *arguments: Any) -> Any:
        return act(*arguments)

    def _prepare_fallback(self, *arguments: Any) -> Callable[[], Any]:
        """Return a function that returns the fallback's value."""
        return partial(self._fallback, *arguments)

    def _call_model(self, *arguments: Any) -> Any:
        if self._timeout_seconds is None:
            return self._model(*arguments)
        if future := self._model_pool.try_submit(self._model, *arguments):
            return future.result(self._timeout_seconds)
        raise TimeoutError(f"all {self._model_pool.max_thread_count} threads are busy with earlier calls of the model")


class Parallel(Sequential):
    """Runs the fallback concurrently with the model, so that a rejection adds no latency."""

    @override
    def _prepare_fallback(self, *arguments: Any) -> Callable[[], Any]:
        future = self._fallback_pool.try_submit(self._fallback, *arguments)
        return future.result if future else super()._prepare_fallback(*arguments)


class Hedged(Sequential):
    """After a rejection, runs `first` and `second` concurrently, and returns the first successful result.

    With a `delay`, an accepted request runs `act`, or else `first`. If that has not succeeded in time, `second` starts.
    """

    def __init__(
        self, guard: Guard, model: Function, first: Function, second: Function, *, delay: Delay = None, **options: Any
    ) -> None:
        super().__init__(guard, model, partial(self._race_attempts, first, 0.0), **options)
        _require_synchronous(first=first, second=second)
        self._second, self._delay = second, HedgeDelay(delay)
        self._act = self._delay.resolve_act(self._act, first)

    @override
    def _call_act(self, act: Function, verdict: Verdict, *arguments: Any) -> Any:
        delay_seconds = self._delay.compute_seconds(verdict)
        return act(*arguments) if delay_seconds is None else self._race_attempts(act, delay_seconds, *arguments)

    def _race_attempts(self, first: Function, delay_seconds: float, *arguments: Any) -> Any:
        """An attempt that gets no thread runs in the caller's thread, if no other attempt succeeds."""
        first_future = self._fallback_pool.try_submit(first, *arguments)
        is_done = first_future and delay_seconds and wait([first_future], delay_seconds).done
        if first_future and is_done and not first_future.exception():
            return first_future.result()
        second_future = first_future and self._fallback_pool.try_submit(self._second, *arguments)
        submissions = [(first, first_future), (self._second, second_future)]
        errors = []
        for completed_future in as_completed(future for _, future in submissions if future):
            try:
                return completed_future.result()
            except Exception as error:
                errors.append(error)
        for unsubmitted_attempt in (attempt for attempt, future in submissions if not future):
            try:
                return unsubmitted_attempt(*arguments)
            except Exception as error:
                errors.append(error)
        raise ExceptionGroup("both attempts failed", errors)


def _require_synchronous(**functions: Function | None) -> None:
    for parameter_name, function in functions.items():
        if iscoroutinefunction(function):
            raise TypeError(f"{parameter_name} is an async function. Use AsyncSequential, AsyncParallel or AsyncHedged")

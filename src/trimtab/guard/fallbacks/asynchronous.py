"""The three fallback strategies for asyncio. Each function may be async, or synchronous if it is fast."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from inspect import isawaitable
from typing import Any, override

from msgspec.structs import replace

from trimtab.guard.fallbacks.base import Answer, Function, GuardedModel
from trimtab.guard.fallbacks.hedge_delay import Delay, HedgeDelay
from trimtab.guard.guard import Guard
from trimtab.protocol.verdict import Verdict


class AsyncSequential(GuardedModel):
    """Runs the fallback only after a rejection."""

    async def __call__(self, request_id: Any, features: Any, *extra_arguments: Any) -> Answer:
        """Serve one request. The model and the fallback are each called with `features` and `extra_arguments`."""
        get_fallback_value = partial(_call_function, self._fallback, features, *extra_arguments)
        return await self._serve_request(request_id, get_fallback_value, features, *extra_arguments)

    async def _serve_request(
        self, request_id: Any, get_fallback_value: Callable[[], Awaitable[Any]], features: Any, *extra_arguments: Any
    ) -> Answer:
        try:
            async with asyncio.timeout(self._timeout_seconds):
                model_output = await _call_function(self._model, features, *extra_arguments)
        except Exception as error:
            answer = self._report_failure(request_id, features, error)
        else:
            answer = self._check_prediction(request_id, features, model_output)
        if not answer.verdict.accepted:
            return self._report_fallback(request_id, answer, await get_fallback_value())
        if self._act:
            act = partial(self._act, answer.prediction)
            return replace(answer, value=await self._call_act(act, answer.verdict, features, *extra_arguments))
        return answer

    async def _call_act(self, act: Function, verdict: Verdict, *arguments: Any) -> Any:
        return await _call_function(act, *arguments)


class AsyncParallel(AsyncSequential):
    """Runs the fallback concurrently with the model, and cancels it if the prediction is accepted."""

    @override
    async def __call__(self, request_id: Any, features: Any, *extra_arguments: Any) -> Answer:
        with _start_task(self._fallback, features, *extra_arguments) as fallback_task:
            await asyncio.sleep(0)  # The fallback must start before a synchronous model blocks the event loop.
            return await self._serve_request(request_id, lambda: fallback_task, features, *extra_arguments)


class AsyncHedged(AsyncSequential):
    """After a rejection, runs `first` and `second` concurrently. The first to succeed cancels the other.

    With a `delay`, an accepted request runs `act`, or else `first`. If that has not succeeded in time, `second` starts.
    """

    def __init__(
        self, guard: Guard, model: Function, first: Function, second: Function, *, delay: Delay = None, **options: Any
    ) -> None:
        super().__init__(guard, model, partial(self._race_attempts, first, 0.0), **options)
        self._second, self._delay = second, HedgeDelay(delay)
        self._act = self._delay.resolve_act(self._act, first)

    @override
    async def _call_act(self, act: Function, verdict: Verdict, *arguments: Any) -> Any:
        if (delay_seconds := self._delay.compute_seconds(verdict)) is None:
            return await _call_function(act, *arguments)
        return await self._race_attempts(act, delay_seconds, *arguments)

    async def _race_attempts(self, first: Function, delay_seconds: float, *arguments: Any) -> Any:
        errors = []
        with ExitStack() as stack:
            first_task = stack.enter_context(_start_task(first, *arguments))
            if delay_seconds:
                await asyncio.wait([first_task], timeout=delay_seconds)
                if first_task.done() and not first_task.exception():
                    return first_task.result()
            second_task = stack.enter_context(_start_task(self._second, *arguments))
            for next_result in asyncio.as_completed([first_task, second_task]):
                try:
                    return await next_result
                except Exception as error:
                    errors.append(error)
        raise ExceptionGroup("both attempts failed", errors)


async def _call_function(function: Function, *arguments: Any) -> Any:
    """Call `function`, and await its result if that is awaitable."""
    result = function(*arguments)
    return await result if isawaitable(result) else result


@contextmanager
def _start_task(function: Function, *arguments: Any) -> Iterator[asyncio.Task[Any]]:
    """Yield a task that calls `function`. On exit, an unfinished task is canceled and not awaited."""
    task = asyncio.create_task(_call_function(function, *arguments))
    try:
        yield task
    finally:
        task.cancel()
        # Retrieve an unused exception, which asyncio would otherwise log.
        task.add_done_callback(lambda done_task: done_task.cancelled() or done_task.exception())

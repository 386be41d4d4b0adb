"""How long an accepted request runs before it is hedged."""

from collections.abc import Callable
from inspect import iscoroutinefunction
from numbers import Real
from threading import TIMEOUT_MAX

from trimtab.guard.fallbacks.base import Function, log
from trimtab.protocol.verdict import Verdict

type Delay = float | Callable[[Verdict], float | None] | None


class HedgeDelay:
    """The option `delay`: a number of seconds, a function of the verdict that returns one, or None."""

    def __init__(self, delay: Delay) -> None:
        if iscoroutinefunction(delay):
            raise TypeError("delay must not be an async function")
        if not (delay is None or callable(delay) or (isinstance(delay, Real) and delay >= 0)):
            raise ValueError(f"delay must be at least 0 seconds, or a function of the verdict, got {delay!r}")
        self._delay, self._failure_count = delay, 0

    def resolve_act(self, act: Function | None, first: Function) -> Function | None:
        """Return the function that serves an accepted request. With a delay, that is `first` unless `act` is set."""
        if act or self._delay is None:
            return act
        return lambda _, *arguments: first(*arguments)

    def compute_seconds(self, verdict: Verdict) -> float | None:
        """Return the delay, or None if the request is not to be hedged: for None, NaN, infinity or an exception."""
        try:
            seconds = self._delay(verdict) if callable(self._delay) else self._delay
            return max(float(seconds), 0.0) if seconds is not None and float(seconds) < TIMEOUT_MAX else None
        except Exception:  # The request can be served without a hedge.
            self._failure_count += 1
            if self._failure_count.bit_count() == 1:
                log.exception("delay failed, so the request is not hedged (failure %d)", self._failure_count)
            return None

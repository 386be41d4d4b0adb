"""`delay` of `Hedged` and `AsyncHedged`. An attempt either ends at once or blocks until the test ends."""

import asyncio
from concurrent.futures import wait
from math import inf, nan
from threading import Event

import pytest
from support import traffic

from trimtab import AsyncHedged, Hedged, Loop
from trimtab.guard.fallbacks import synchronous

TYPICAL_FEATURES = {"load": 0.1, "size": 100.0, "idle": 0.0, "zone": "north"}
UNCOVERED_FEATURES = TYPICAL_FEATURES | {"idle": 50.0}
TIMEOUT_SECONDS = 30
LONG_DELAY_SECONDS = 2 * TIMEOUT_SECONDS


@pytest.fixture(scope="module")
def loop(tmp_path_factory):
    path = tmp_path_factory.mktemp("hedge_delay") / "reference.csv"
    traffic.make_reference(row_count=500).to_csv(path, index=False)
    return Loop("eta", reference=path, clock=lambda: 0.0, estimator="euclidean", max_rejection=1, quantiles=[0.95])


class Service:
    """Serves requests with either strategy, and records the attempts that start and the timeouts of its waits."""

    def __init__(self, strategy, guard):
        self.strategy, self.guard, self.unblock_event = strategy, guard, Event()
        self.started_attempts, self.wait_timeouts = [], []

    def create_attempt(self, name, behavior):
        def run_attempt(*_):
            self.started_attempts.append(name)
            if behavior == "fails":
                raise KeyError(name)
            if behavior == "blocks" and self.strategy is AsyncHedged:
                return asyncio.sleep(TIMEOUT_SECONDS, name)
            if behavior == "blocks":
                self.unblock_event.wait(TIMEOUT_SECONDS)
            return name

        return run_attempt

    def serve_request(self, first="succeeds", second="succeeds", features=TYPICAL_FEATURES, **options):
        attempts = self.create_attempt("first", first), self.create_attempt("second", second)
        answer = self.strategy(self.guard, lambda _: 100.0, *attempts, **options)("r", features)
        return asyncio.run(answer) if self.strategy is AsyncHedged else answer


@pytest.fixture(params=[Hedged, AsyncHedged])
def service(request, loop, monkeypatch):
    service = Service(request.param, loop.guard())

    def record_timeouts(wait_function):
        return lambda futures, timeout: service.wait_timeouts.append(timeout) or wait_function(futures, timeout=timeout)

    monkeypatch.setattr(synchronous, "wait", record_timeouts(wait))
    monkeypatch.setattr(asyncio, "wait", record_timeouts(asyncio.wait))
    yield service
    service.unblock_event.set()


def test_a_request_that_finishes_in_time_is_not_hedged(service):
    assert service.serve_request(delay=LONG_DELAY_SECONDS).value == "first"
    assert (service.started_attempts, service.wait_timeouts) == (["first"], [LONG_DELAY_SECONDS])


@pytest.mark.parametrize("delay", [0.001, 0, lambda _: -1.0])
def test_a_slow_accepted_request_is_hedged_and_is_not_reported_as_a_fallback(service, delay):
    answer = service.serve_request(first="blocks", delay=delay)
    assert (answer.value, answer.verdict.accepted) == ("second", True)
    assert [block.fallbacks for block in service.guard.drain_blocks()] == [None]


def test_the_delay_may_be_a_quantile_of_the_verdict(service):
    answer = service.serve_request(delay=lambda verdict: verdict.quantiles.get(0.95))
    assert service.wait_timeouts == [answer.verdict.quantiles[0.95]]


def test_a_failure_starts_the_second_attempt_without_the_delay(service):
    assert service.serve_request(first="fails", delay=86_400).value == "second"
    with pytest.RaisesGroup(KeyError, KeyError):
        service.serve_request(first="fails", second="fails", delay=86_400)


def test_a_rejected_request_does_not_wait_and_its_result_is_not_reported(service):
    answer = service.serve_request(first="blocks", features=UNCOVERED_FEATURES, delay=LONG_DELAY_SECONDS)
    assert (answer.value, answer.verdict.reason, service.wait_timeouts) == ("second", "uncovered", [])
    (block,) = service.guard.drain_blocks()
    assert block.fallbacks.answer.get_present_mask().tolist() == [False]


def test_act_replaces_the_first_attempt(service):
    assert service.serve_request(act=lambda prediction, _: prediction.value, delay=LONG_DELAY_SECONDS).value == 100
    assert service.serve_request(act=service.create_attempt("act", "blocks"), delay=0.001).value == "second"
    assert "first" not in service.started_attempts


@pytest.mark.parametrize("seconds", [None, nan, inf, 1e30])
def test_a_missing_or_infinite_delay_disables_the_hedge(service, seconds):
    assert service.serve_request(delay=lambda _: seconds).value == "first"
    assert (service.started_attempts, service.wait_timeouts) == (["first"], [])


def test_an_error_of_the_delay_function_is_logged_and_the_request_is_served(service, caplog):
    assert service.serve_request(delay=lambda verdict: verdict.quantiles[0.5]).value == "first"
    assert [record.exc_info[0] for record in caplog.records] == [KeyError]


@pytest.mark.parametrize("delay", [-1, nan, "5ms", asyncio.sleep])
def test_an_invalid_delay_raises_in_the_constructor(service, delay):
    with pytest.raises((TypeError, ValueError), match="delay must"):
        service.serve_request(delay=delay)


def test_without_a_free_thread_the_first_attempt_runs_in_the_calling_thread(loop):
    unblock_event, second_calls = Event(), []
    hedged = Hedged(loop.guard(), lambda _: 100.0, lambda _: "first", second_calls.append, delay=0, threads=1)
    hedged._fallback_pool.try_submit(unblock_event.wait, TIMEOUT_SECONDS)
    assert (hedged("r", TYPICAL_FEATURES).value, second_calls) == ("first", [])
    unblock_event.set()


def test_canceling_the_caller_during_the_delay_cancels_the_first_attempt(loop):
    async def cancel_request():
        first_result, started, second_calls = asyncio.Future(), asyncio.Event(), []
        attempts = (lambda _: started.set() or first_result), second_calls.append
        hedged = AsyncHedged(loop.guard(), lambda _: 100.0, *attempts, delay=LONG_DELAY_SECONDS)
        request = asyncio.create_task(hedged("r", TYPICAL_FEATURES))
        await started.wait()
        request.cancel()
        await asyncio.wait([request])
        assert (first_result.cancelled(), second_calls) == (True, [])

    asyncio.run(cancel_request())

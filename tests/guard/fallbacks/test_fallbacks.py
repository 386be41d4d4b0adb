import asyncio
import gc
import os
from contextvars import ContextVar
from threading import Barrier, Event

import pytest
from support import traffic

from trimtab import AsyncHedged, AsyncParallel, AsyncSequential, Hedged, Loop, Parallel, Prediction, Sequential

TYPICAL_FEATURES = {"load": 0.1, "size": 100.0, "idle": 0.0, "zone": "north"}
UNCOVERED_FEATURES = TYPICAL_FEATURES | {"idle": 50.0}
TIMEOUT_SECONDS = 10
STRATEGIES = [Sequential, Parallel, Hedged, AsyncSequential, AsyncParallel, AsyncHedged]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    path = tmp_path_factory.mktemp("fallbacks") / "reference.csv"
    traffic.make_reference(row_count=500).to_csv(path, index=False)
    return path


@pytest.fixture
def loop(reference):
    return Loop("eta", reference=reference, clock=lambda: 0.0, estimator="euclidean", max_rejection=1)


@pytest.fixture
def guard(loop):
    return loop.guard()


def create_guarded_model(strategy, guard, model, fallback, **options):
    """Return an instance of any strategy as a synchronous function."""
    fallbacks = [fallback, fallback] if strategy in (Hedged, AsyncHedged) else [fallback]
    guarded_model = strategy(guard, model, *fallbacks, **options)
    if issubclass(strategy, AsyncSequential):
        return lambda *arguments: asyncio.run(guarded_model(*arguments))
    return guarded_model


def raise_key_error(*_):
    raise KeyError("secret")


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_verdict_selects_the_answer_and_the_fallback_is_reported(strategy, loop, guard):
    guarded_model = create_guarded_model(
        strategy, guard, lambda features, extra: 100.0, lambda features, extra: 100.0 + extra, cost=0.5
    )
    assert [
        guarded_model(request_id, features, 7).value
        for request_id, features in enumerate([TYPICAL_FEATURES, UNCOVERED_FEATURES])
    ] == [100, 107]
    guard.label(1, 110)
    loop.step()
    status = loop.status()
    assert (status.predictions, status.rejections) == (2, 1)
    assert status.versions[""].fallback.total_gain == 10 - (3 + 0.5)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_model_error_uses_the_fallback_regardless_of_max_rejection(strategy, loop, guard):
    guarded_model = create_guarded_model(strategy, guard, raise_key_error, lambda _: 7)
    answers = [guarded_model(request_id, TYPICAL_FEATURES) for request_id in range(60)]
    outcomes = {(answer.value, answer.verdict.reason, type(answer.error)) for answer in answers}
    assert outcomes == {(7, "model_error", KeyError)}
    loop.step()
    assert loop.status().rejections == 60


def test_a_failure_is_recorded_without_its_message(guard):
    Sequential(guard, raise_key_error, lambda _: 7)("r", TYPICAL_FEATURES)
    (block,) = guard.drain_blocks()
    assert block.predictions.context.categories == ('{"error":"KeyError"}',)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_fallback_error_propagates_only_after_a_rejection(strategy, guard, caplog):
    guarded_model = create_guarded_model(strategy, guard, lambda _: 100.0, raise_key_error)
    assert guarded_model(1, TYPICAL_FEATURES).value == 100
    with pytest.raises(ExceptionGroup if strategy in (Hedged, AsyncHedged) else KeyError):
        guarded_model(2, UNCOVERED_FEATURES)
    gc.collect(1)
    assert not caplog.records


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_results_are_not_reported_when_act_is_set(strategy, guard):
    def predict(features):
        return Prediction(100.0, features=TYPICAL_FEATURES | features, decision="near")

    guarded_model = create_guarded_model(
        strategy, guard, predict, lambda _: "private", act=lambda prediction, _: prediction.decision
    )
    assert [guarded_model(idle, {"idle": idle}).value for idle in (0, 50)] == ["near", "private"]
    (block,) = guard.drain_blocks()
    assert set(block.predictions.features) == set(TYPICAL_FEATURES)
    assert not block.fallbacks.answer.get_present_mask().any()


@pytest.mark.parametrize("strategy", [Sequential, Hedged, AsyncSequential, AsyncHedged])
def test_the_fallback_runs_only_after_a_rejection(strategy, guard):
    calls = []
    guarded_model = create_guarded_model(strategy, guard, lambda _: 100.0, calls.append)
    guarded_model(1, TYPICAL_FEATURES)
    assert not calls
    guarded_model(2, UNCOVERED_FEATURES)
    assert UNCOVERED_FEATURES in calls


def test_parallel_runs_the_model_and_the_fallback_concurrently(guard):
    barrier = Barrier(2, timeout=TIMEOUT_SECONDS)
    answer = Parallel(guard, lambda _: (barrier.wait(), 100.0)[1], lambda _: (barrier.wait(), 7)[1])(
        1, UNCOVERED_FEATURES
    )
    assert (answer.value, answer.verdict.reason) == (7, "uncovered")


def test_hedged_returns_the_first_successful_result(guard):
    unblock_event = Event()
    assert (
        Hedged(guard, raise_key_error, lambda _: unblock_event.wait(TIMEOUT_SECONDS), lambda _: "fast")(
            1, TYPICAL_FEATURES
        ).value
        == "fast"
    )
    assert (
        Hedged(guard, raise_key_error, raise_key_error, lambda _: unblock_event.wait(0.05) or "slow")(
            2, TYPICAL_FEATURES
        ).value
        == "slow"
    )
    assert (
        Hedged(guard, raise_key_error, raise_key_error, lambda _: "sequential", threads=1)(3, TYPICAL_FEATURES).value
        == "sequential"
    )
    unblock_event.set()


def test_a_blocked_model_times_out_and_builds_no_backlog(guard):
    unblock_event, calls = Event(), []
    guarded_model = Parallel(
        guard, lambda _: calls.append(1) or unblock_event.wait(TIMEOUT_SECONDS), lambda _: 7, timeout=0.01, threads=2
    )
    answers = [guarded_model(request_id, TYPICAL_FEATURES) for request_id in range(20)]
    unblock_event.set()
    assert {(answer.value, answer.verdict.reason) for answer in answers} == {(7, "model_timeout")}
    assert len(calls) <= 2


# Python warns about a fork while other threads run, which is the case under test.
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning")
@pytest.mark.filterwarnings("ignore:os.fork")  # JAX warns, once another test has loaded it.
def test_the_thread_pool_copies_context_variables_and_works_after_a_fork(guard):
    tenant = ContextVar("tenant")
    tenant.set(100.0)
    guarded_model = Sequential(guard, lambda _: tenant.get(), lambda _: 7, timeout=TIMEOUT_SECONDS)
    assert guarded_model(1, TYPICAL_FEATURES).value == 100
    if not (child_pid := os.fork()):
        os._exit(guarded_model(2, TYPICAL_FEATURES).value != 100)
    assert os.waitpid(child_pid, 0)[1] == 0


def test_async_tasks_run_concurrently_and_unused_ones_are_canceled(guard):
    async def run_requests():
        started, cancellations = asyncio.Event(), []

        async def wait_for_cancellation(_):
            started.set()
            try:
                await asyncio.sleep(TIMEOUT_SECONDS)
            except asyncio.CancelledError:
                cancellations.append(True)
                raise

        async def predict(_):
            await started.wait()
            return 100.0

        assert (
            await AsyncParallel(guard, predict, wait_for_cancellation, timeout=TIMEOUT_SECONDS)(1, TYPICAL_FEATURES)
        ).value == 100
        assert (await AsyncHedged(guard, predict, wait_for_cancellation, lambda _: 7)(2, UNCOVERED_FEATURES)).value == 7
        answer = await AsyncSequential(guard, wait_for_cancellation, lambda _: 7, timeout=0.01)(3, TYPICAL_FEATURES)
        assert answer.verdict.reason == "model_timeout"
        with pytest.raises(TimeoutError):  # The caller's own cancellation is not a model failure.
            await asyncio.wait_for(
                AsyncParallel(guard, wait_for_cancellation, wait_for_cancellation)(4, TYPICAL_FEATURES), 0.01
            )
        await asyncio.sleep(0)
        assert len(cancellations) == 5

    asyncio.run(run_requests())


def test_invalid_arguments_raise_in_the_constructor(guard):
    with pytest.raises(TypeError, match=r"model is an async function\. Use AsyncSequential"):
        Sequential(guard, asyncio.sleep, raise_key_error)
    with pytest.raises(ValueError, match="positive"):
        AsyncSequential(guard, raise_key_error, raise_key_error, timeout=0)

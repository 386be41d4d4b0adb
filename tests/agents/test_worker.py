import asyncio
from contextlib import suppress

import pytest

from trimtab.agents.worker import run_event_loop


def test_event_loop_raises_its_error_even_if_a_task_ignores_cancellation():
    cancellations, tasks = [], []

    async def ignore_cancellation():
        while len(cancellations) < 2:
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(3_600)
            cancellations.append(1)

    async def raise_error():
        tasks.append(asyncio.create_task(ignore_cancellation()))
        await asyncio.sleep(0)
        raise LookupError

    with pytest.raises(LookupError):
        run_event_loop(raise_error(), cancel_timeout_seconds=0.01)
    assert tasks[0].get_loop().is_closed()
    assert (cancellations, tasks[0].done()) == ([1], False)

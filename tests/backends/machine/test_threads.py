import asyncio
import gc
import threading
import weakref

import pytest

from slotserve.backends.machine.threads import OvertimeError, Worker, check_interrupt


class Panic(BaseException):
    """As PyO3 raises."""


@pytest.fixture
def worker():
    yield (worker := Worker())
    worker.stop()


def spin():
    while True:
        check_interrupt()


@pytest.mark.parametrize("kind", [Panic, SystemExit, KeyboardInterrupt])
async def test_an_error_that_is_no_exception_fails_only_its_own_call(worker, kind):
    def fail():
        raise kind("in the vendor's code")

    with pytest.raises(RuntimeError, match=f"{kind.__name__}: in the vendor's code"):
        await asyncio.wait_for(worker.run(fail), 20)
    assert await asyncio.wait_for(worker.run(lambda: 7), 20) == 7


async def test_a_cancelled_call_ends_or_never_starts(worker):
    began, ran = threading.Event(), []
    running, queued = worker.run(lambda: (began.set(), spin())), worker.run(lambda: ran.append(1))
    await asyncio.to_thread(began.wait, 20)
    queued.cancel()
    running.cancel()
    assert await asyncio.wait_for(worker.run(lambda: ran), 20) == []


async def test_a_call_ends_when_its_time_is_used(worker):
    with pytest.raises(OvertimeError):
        await asyncio.wait_for(worker.run(spin, seconds=0.01), 20)
    assert await worker.run(check_interrupt) is None


async def test_a_finished_call_is_freed_without_the_collector(worker):
    data = threading.Event()
    alive = weakref.ref(data)
    gc.disable()
    try:
        await worker.run(data.is_set)
        del data
        for _ in range(2000):
            if alive() is None:
                break
            await asyncio.sleep(0.01)
        assert alive() is None
    finally:
        gc.enable()


async def test_a_call_after_the_stop_fails_and_does_not_wait(worker):
    queued = worker.run(lambda: 1)
    worker.stop()
    with pytest.raises(RuntimeError, match="has been stopped"):
        await asyncio.wait_for(worker.run(lambda: 2), 20)
    assert await queued == 1

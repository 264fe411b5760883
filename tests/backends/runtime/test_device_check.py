import asyncio
from types import SimpleNamespace

from slotserve.backends.runtime.health import await_check


async def test_a_check_that_is_cancelled_just_as_the_device_answers_still_ends():
    """Or else the checks would go on, and stopping the model would wait for them for ever."""
    turn, answer = asyncio.Future(), asyncio.Future()
    turn.set_result(None)
    futures = iter([turn, answer])
    checking = asyncio.create_task(await_check(SimpleNamespace(run=lambda _: next(futures)), None, "the device"))
    await asyncio.sleep(0)
    answer.set_result(None)
    checking.cancel()
    await asyncio.wait([checking])
    assert checking.cancelled()

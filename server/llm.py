"""`Model` for scripts and notebooks: calls that block, with the event loop on a thread of its own."""

import asyncio
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar, overload

from tqdm import tqdm

from ..sampling import InvalidParameterError, LogitsProcessor
from .engine import StoppedError
from .service import Model, OverloadedError
from .service.request import Generation
from .settings import ModelSettings

R = TypeVar("R")
Conversation = Sequence[dict[str, Any]]

_RETRY_SECONDS = 0.05


class LLM:
    """Loads a model, with the settings of `ModelSettings`. `close`, or the end of a `with` scope, frees it.

    One prompt gives one reply, and a list gives a list in the same order. Ctrl-C aborts the call, and leaves the model.
    """

    def __init__(
        self, model: str | os.PathLike[str], *, logits_processors: Sequence[LogitsProcessor] = (), **settings: Any
    ) -> None:
        self._model = Model(ModelSettings(model=os.fspath(model), **settings), logits_processors=logits_processors)
        self._loop = _LoopThread()
        self._close = weakref.finalize(self, self._loop.close, self._model.close)
        try:
            self._loop.run(self._model.load)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._close()

    @overload
    def generate(self, prompts: str | list[int], *, use_tqdm: bool = ..., **fields: Any) -> Generation: ...
    @overload
    def generate(
        self, prompts: list[str] | list[list[int]], *, use_tqdm: bool = ..., **fields: Any
    ) -> list[Generation]: ...
    def generate(self, prompts: Any, *, use_tqdm: bool = True, **fields: Any) -> Generation | list[Generation]:
        """Continue a text or token ids, or each of a list, with the fields of /v1/completions."""
        if isinstance(prompts, str) or _is_list_of(int, prompts):
            return self._run([prompts], fields, use_tqdm=False)[0]
        if not _is_list(prompts) or not all(isinstance(one, str) or _is_list_of(int, one) for one in prompts):
            raise InvalidParameterError("prompts", "generate takes a text, token ids or a list of those; see also chat")
        return self._run(prompts, fields, use_tqdm=use_tqdm)

    @overload
    def chat(self, messages: Conversation, *, use_tqdm: bool = ..., **fields: Any) -> Generation: ...
    @overload
    def chat(self, messages: Sequence[Conversation], *, use_tqdm: bool = ..., **fields: Any) -> list[Generation]: ...
    def chat(self, messages: Any, *, use_tqdm: bool = True, **fields: Any) -> Generation | list[Generation]:
        """Answer a list of messages, or each of a list of those, with the fields of /v1/chat/completions."""
        if _is_list_of(dict, messages):
            return self._run([messages], fields, use_tqdm=False)[0]
        if not _is_list(messages) or not all(_is_list_of(dict, one) for one in messages):
            raise InvalidParameterError("messages", "chat takes a list of messages as dicts, or a list of such lists")
        return self._run(messages, fields, use_tqdm=use_tqdm)

    def _run(self, prompts: Sequence[Any], fields: dict[str, Any], *, use_tqdm: bool) -> list[Generation]:
        with tqdm(total=len(prompts), unit="prompt", disable=not use_tqdm) as bar:
            return self._loop.run(lambda: _generate_each(self._model, prompts, fields, bar.update))


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple)


def _is_list_of(kind: type, value: Any) -> bool:
    return _is_list(value) and len(value) > 0 and isinstance(value[0], kind)


async def _generate_each(
    model: Model, prompts: Sequence[Any], fields: dict[str, Any], on_reply: Callable[[], object]
) -> list[Generation]:
    """Each prompt is a request of its own. Enough are open to keep the slots full."""

    async def generate(prompt: Any) -> Generation:
        reply = await model.generate(prompt, **fields)
        on_reply()
        return reply

    at_once = 2 * model.engine.limits.max_num_seqs
    if len(prompts) > at_once:  # or a mistake in the last prompt would be found only after all the others' work
        await _map(lambda prompt: model.check(prompt, **fields), prompts, at_once)
    return await _map(generate, prompts, at_once)


async def _map(call: Callable[[Any], Awaitable[R]], prompts: Sequence[Any], at_once: int) -> list[R]:
    """The result for each prompt. A full queue is waited out, and any other error ends them all."""
    replies: dict[int, R] = {}
    unstarted = enumerate(prompts)

    async def work() -> None:
        for index, prompt in unstarted:
            while index not in replies:
                try:
                    replies[index] = await call(prompt)
                except OverloadedError:
                    await asyncio.sleep(_RETRY_SECONDS)
                except InvalidParameterError as error:
                    if len(prompts) > 1:
                        error.args = (f"at index {index}: {error}",)
                    raise

    workers = [asyncio.create_task(work()) for _ in range(min(len(prompts), at_once))]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.gather(*workers, return_exceptions=True)
    return [replies[index] for index in range(len(prompts))]


class _LoopThread:
    """An event loop apart from the caller's, which in a notebook is already running."""

    def __init__(self) -> None:
        self._is_closed = False
        self._submitting = threading.RLock()  # no call may be queued behind the loop's end, where it would never return
        started: Future[None] = Future()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._serve(started)), name="slotserve-loop", daemon=True
        )
        self._thread.start()
        started.result()

    def run(self, work: Callable[[], Coroutine[Any, Any, R]]) -> R:
        with self._submitting:
            if self._is_closed:
                raise StoppedError("the model has stopped")
            future = asyncio.run_coroutine_threadsafe(work(), self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # if the wait was interrupted

    def close(self, last_work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        with self._submitting:
            self._is_closed = True
        self._loop.call_soon_threadsafe(self._last_work.set_result, last_work)
        if threading.current_thread() is not self._thread:  # the garbage collector may call this on any thread
            self._thread.join()

    async def _serve(self, started: "Future[None]") -> None:
        self._loop = asyncio.get_running_loop()
        self._last_work: asyncio.Future[Callable[[], Coroutine[Any, Any, None]]] = self._loop.create_future()
        started.set_result(None)
        last_work = await self._last_work
        await last_work()

"""The LoRA adapters that requests can name, and loading and unloading them while serving."""

import asyncio
import itertools
import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ...backends import Backend, StartupError
from ...backends.checkpoint.adapters import adapter_digest, check_limits
from ...sampling import InvalidParameterError
from ..engine.job import BASE_MODEL, MAX_ADAPTERS, Adapter
from .adapter_folder import AdapterFolder

logger = logging.getLogger(__name__)


class Adapters:
    """The adapters by name. It starts with those `loaded`, and can load more from inside `folder`.

    An adapter that is unloaded or replaced stays on the backend until the requests that use it have ended.
    """

    def __init__(self, backend: Backend, loaded: Mapping[str, Path], folder: Path | None) -> None:
        self._backend = backend
        self.folder = folder
        self._numbers = itertools.count(1)
        self.by_name = {name: Adapter(next(self._numbers), adapter_digest(path)) for name, path in loaded.items()}
        self._paths = dict(enumerate(loaded.values(), 1))
        self._users: Counter[int] = Counter()
        self._lock = asyncio.Lock()
        self._freeing: set[asyncio.Task[None]] = set()  # the loop holds its tasks only weakly

    @property
    def in_use(self) -> list[str]:
        return [name for name, adapter in self.by_name.items() if self._users[adapter.number]]

    @contextmanager
    def using(self, name: str | None) -> Iterator[Adapter]:
        """Keep the adapter of this name loaded for the scope. The base model's name, or none, gives `BASE_MODEL`."""
        adapter = self.by_name.get(name or "", BASE_MODEL)
        self._users[adapter.number] += 1
        try:
            yield adapter
        finally:
            self._users[adapter.number] -= 1
            if not self._users[adapter.number]:
                del self._users[adapter.number]
                if adapter is not BASE_MODEL and adapter not in self.by_name.values():
                    task = asyncio.create_task(self._free_later())
                    self._freeing.add(task)
                    task.add_done_callback(self._freeing.discard)

    async def load(self, name: str, path: str, *, replace: bool) -> None:
        assert self.folder is not None
        async with self._lock:
            if name in self.by_name and not replace:
                raise InvalidParameterError(
                    "lora_name", "an adapter of this name is loaded; unload it, or set load_inplace"
                )
            if len(self.by_name) >= MAX_ADAPTERS and name not in self.by_name:
                raise InvalidParameterError("lora_name", f"{MAX_ADAPTERS} adapters are loaded, which is the limit")
            source = await asyncio.to_thread(AdapterFolder, self.folder, path)
            try:
                self.by_name[name] = await self._add(source)
            except StartupError as error:
                raise InvalidParameterError("lora_path", source.without_paths(str(error))) from None
            finally:
                await self._free_unused()

    async def unload(self, name: str) -> None:
        async with self._lock:
            self.by_name.pop(name, None)
            await self._free_unused()

    async def _add(self, source: AdapterFolder) -> Adapter:
        await asyncio.to_thread(check_limits, source.path)
        number = next(self._numbers)
        await self._set({**self._paths, number: source.path})
        # Hashing reads every byte, so it comes after the backend has had its chance to refuse the file by its header.
        digest = await asyncio.to_thread(adapter_digest, source.path)
        await asyncio.to_thread(source.check_unchanged)
        return Adapter(number, digest)

    async def _free_later(self) -> None:
        async with self._lock:
            await self._free_unused()

    async def _free_unused(self) -> None:
        wanted = {adapter.number for adapter in self.by_name.values()} | self._users.keys()
        if self._paths.keys() - wanted:
            try:
                await self._set({number: path for number, path in self._paths.items() if number in wanted})
            except Exception as error:  # no request depends on it, and the next change tries again
                logger.warning("could not free an unloaded adapter: %s", error)

    async def _set(self, paths: dict[int, Path]) -> None:
        await self._backend.set_adapters(paths)
        self._paths = paths

"""The LoRA adapters that requests can name, and loading and unloading them while serving."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ...backends import Backend, StartupError
from ...backends.features.lora_files import adapter_digest
from ...sampling import InvalidParameterError
from ..engine.job import BASE_MODEL, MAX_ADAPTERS, Adapter


class Adapters:
    """An adapter that is unloaded or replaced stays on the backend until the requests that use it have ended."""

    def __init__(self, backend: Backend, loaded: Mapping[str, Path], folder: Path | None) -> None:
        """`loaded` are those that the backend was started with. Others can come only from inside `folder`."""
        self._backend, self.folder = backend, folder
        self._numbers = itertools.count(1)
        self.by_name = {name: Adapter(next(self._numbers), adapter_digest(path)) for name, path in loaded.items()}
        self._paths = dict(enumerate(loaded.values(), 1))
        self._users: Counter[int] = Counter()
        self._lock = asyncio.Lock()

    @property
    def in_use(self) -> list[str]:
        return [name for name, adapter in self.by_name.items() if self._users[adapter.number]]

    @contextmanager
    def using(self, name: str | None) -> Iterator[Adapter]:
        adapter = self.by_name.get(name or "", BASE_MODEL)
        self._users[adapter.number] += 1
        try:
            yield adapter
        finally:
            self._users[adapter.number] -= 1

    async def load(self, name: str, path: str, *, replace: bool) -> None:
        folder = self._confined(path)
        async with self._lock:
            if name in self.by_name and not replace:
                raise InvalidParameterError(
                    "lora_name", "an adapter of this name is loaded; unload it, or set load_inplace"
                )
            if len(self.by_name) >= MAX_ADAPTERS and name not in self.by_name:
                raise InvalidParameterError("lora_name", f"{MAX_ADAPTERS} adapters are loaded, which is the limit")
            try:
                adapter = Adapter(next(self._numbers), await asyncio.to_thread(adapter_digest, folder))
                await self._sync({adapter.number: folder})
            except StartupError as error:
                raise InvalidParameterError("lora_path", str(error)) from None
            self.by_name[name] = adapter

    async def unload(self, name: str) -> None:
        async with self._lock:
            self.by_name.pop(name, None)
            await self._sync({})

    async def _sync(self, added: Mapping[int, Path]) -> None:
        named = {adapter.number for adapter in self.by_name.values()}
        paths = {number: path for number, path in self._paths.items() if number in named or self._users[number]}
        await self._backend.set_adapters({**paths, **added})
        self._paths = {**paths, **added}

    def _confined(self, path: str) -> Path:
        assert self.folder is not None
        try:
            root = self.folder.resolve()
            if (folder := (root / path).resolve()).is_relative_to(root):
                return folder
        except (ValueError, OSError, RuntimeError):
            pass
        raise InvalidParameterError("lora_path", "lora_path must lie inside the server's --lora-dir")

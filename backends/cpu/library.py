"""The compiled kernels of one instruction level, and the threads that run them."""

import struct
import threading
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from weakref import WeakValueDictionary

import numpy as np


def built_levels() -> list[str]:
    """The instruction levels that are both compiled and runnable here, best first."""
    if find_spec("._portable", __package__) is None:
        return []
    supported = [level for level in ("avx512vnni", "avx512", "avx2", "dotprod") if processor_has(level)]
    return [*(level for level in supported if find_spec(f"._{level}", __package__)), "portable"]


def processor_has(feature: str) -> bool:
    return bool(import_module("._portable", __package__).processor_features()[feature])


def bfloat16_level(level: str) -> str:
    """The level for bfloat16 arithmetic. avx512vnni's has instructions that Cascade Lake and Ice Lake lack."""
    return "avx512" if level == "avx512vnni" and not processor_has("bf16") else level


class Library:
    def __init__(self, level: str, threads: int) -> None:
        self._module = module = import_module(f"._{level}", __package__)
        self._pool = module.create_pool(threads)
        self._turn = threading.Lock()  # a pool runs one program at a time
        self.kernels: dict[str, tuple[int, int]] = module.kernels()
        self.block_size: int = module.BLOCK
        self.chunk: int = module.CHUNK
        self.max_head_size: int = module.MAX_HEAD_SIZE
        self.panel: int = module.PANEL

    def run(self, code: bytes) -> None:
        with self._turn:
            self._module.run(self._pool, code)

    def call(self, kernel: str, *arguments: Any) -> None:
        """Run one kernel now."""
        self.run(self.encode(kernel, *arguments))

    def encode(self, kernel: str, *arguments: Any) -> bytes:
        """A call, with `arguments` in the order of the kernel's C struct. Its arrays must outlive it."""
        code = b"".join(_words(arguments))
        assert len(code) == self.kernels[kernel][1], f"the arguments do not match the struct of {kernel}"
        return self.address_of(kernel) + code

    def address_of(self, kernel: str) -> bytes:
        """What each call to it begins with."""
        return struct.pack("Q", self.kernels[kernel][0])


_shared: WeakValueDictionary[tuple[str, int], Library] = WeakValueDictionary()
_sharing = threading.Lock()


def shared_library(level: str, threads: int) -> Library:
    """One for all the models of a process, draft models too: two pools' threads would spin on the same cores."""
    with _sharing:
        library = _shared[level, threads] = _shared.get((level, threads)) or Library(level, threads)
    return library


def _words(values: tuple[Any, ...]) -> Iterator[bytes]:
    for value in values:
        if isinstance(value, tuple):
            yield from _words(value)
        elif isinstance(value, np.ndarray):
            yield struct.pack("Q", value.ctypes.data)
        else:
            yield struct.pack("d" if isinstance(value, float) else "q", 0 if value is None else value)

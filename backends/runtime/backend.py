"""The base of every backend that runs the shared model and the shared sampler, a step at a time."""

import asyncio
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import ClassVar, TypeVar

import numpy as np
from numpy.typing import NDArray

from ...sampling import Arrays, HostSlots
from ..batch import Batch, Ints, SlotResult
from ..checkpoint import open_weights
from ..errors import BackendError, StartupError
from ..interface import Backend, BackendOptions, Limits, LoadConfig
from ..kv import Rows
from ..machine import host
from ..machine.threads import Worker
from ..model import Architecture, Loader, Ops, Transformer, Window
from . import health, overlap, speculation, streaming
from .allocation import host_cache_bytes
from .assembly import Loaded, StepSizes, assemble, rehearse
from .generate import Finish
from .plan import ModelPlan, plan_model
from .runner import Runner

R = TypeVar("R")

# Few frameworks have a type for it. Drivers, cuBLAS and torch's allocators each say it in words.
_OUT_OF_MEMORY = ("out of memory", "ALLOC_FAILED", "can't allocate memory")


class StepBackend(Backend):
    """A subclass supplies `probe`, the model's ops and the sampler's arrays. `assemble` adds every feature."""

    honours = frozenset(
        "dtype threads max_num_seqs max_num_batched_tokens max_model_len kv_cache_tokens logits_processors task "
        "attention_window sink_tokens gpu_weights_percent speculation adapters dynamic_adapters "
        "gpu_memory_utilization cache_budget host_cache_bytes language_model_only".split()
    )
    reads_gguf = True
    default_max_num_seqs: ClassVar[int] = 256
    default_max_num_batched_tokens: ClassVar[int] = 2048
    device_name = "the device"  # in messages
    check_seconds: float = 5  # between two calls of `check_device`

    def __init__(self, options: BackendOptions | None = None) -> None:
        super().__init__(options)
        self._worker = self.create_worker()
        self._waiter = Worker("slotserve-results")  # waits for one step, while the device thread launches the next
        self._reader = Worker("slotserve-kv")  # waits for copies of the cache, and lays them out
        self._steps_in_flight = 1
        self._loaded: Loaded | None = None

    @abstractmethod
    def create_ops(self, config: LoadConfig, architecture: Architecture) -> Ops:
        """Opens the device and gives its ops. Like the methods below, it is called on the device thread.

        It is called again for a draft model, and on trial before weights are downloaded, so refuse here what you can.
        """

    @abstractmethod
    def create_arrays(self, ops: Ops) -> Arrays: ...

    def create_runner(self, model: Transformer, max_tokens: int, max_logit_rows: int) -> Runner:
        return Runner(model, max_tokens, max_logit_rows)

    def free_memory(self, config: LoadConfig, architecture: Architecture) -> int:
        """Bytes that this process could take of its device, before the weights are read."""
        return self.create_ops(config, architecture).free_memory()

    def runs_ahead(self) -> bool:
        """Whether the open device works by itself while the host goes on, so that two steps in flight are a gain."""
        return False

    def find_fault(self, error: Exception | None) -> str | None:
        """Why the device can do no more work, or None if it still can. `error` is what a step has raised, if any."""
        return None

    def check_device(self, error: Exception | None = None) -> None:
        """Raise `BackendError` if there is a fault. Called after a failed step, and every `check_seconds`."""
        if fault := self.find_fault(error):
            raise BackendError(f"{self.device_name} has failed: {fault}") from error

    def driver_failure(self, error: Exception) -> str | None:
        """One line of an error that came from the device's driver, or None for any other error."""
        return None

    def create_worker(self) -> Worker:
        """The device thread."""
        return Worker()

    @property
    def name(self) -> str:
        return type(self).__name__.removesuffix("Backend").lower()

    def check_settings(self, config: LoadConfig) -> None:
        """Refuse what needs no device to be seen. Both `check_config` and `load` begin with it."""
        config.refuse_all_but(self.name, self.honours)
        if config.gpu_memory_utilization and getattr(self.options, "cache_share", None):
            raise StartupError("--gpu-memory-utilization and the option cache_share both size the KV cache; set one")
        if (wanted := host_cache_bytes(config)) and wanted >= (free := host.free_memory()):
            sizes = f"{wanted / 2**30:g} GiB, and the host has {free / 2**30:.1f} free"
            raise StartupError(f"--kv-offloading-size asks for {sizes}")

    async def check_config(self, config: LoadConfig) -> None:
        await self._start_up(lambda: rehearse(self, config, self._plan(config)))

    async def load(self, config: LoadConfig) -> Limits:
        # Not set on the device thread, which goes on loading after a cancellation, and may finish after `close`.
        self._loaded, limits = await self._start_up(lambda: assemble(self, config, self._plan(config)))
        self._steps_in_flight = limits.steps_in_flight
        return limits

    async def step(self, batch: Batch, slots: HostSlots) -> Sequence[SlotResult]:
        try:
            if self._steps_in_flight == 1:
                return await self._worker.run(lambda: self._launch(batch, slots)())
            return await self._waiter.run(await self._worker.run(lambda: self._launch(batch, slots)))
        except BackendError:
            raise
        except Exception as error:
            await self._worker.run(partial(self.check_device, error))
            raise

    async def encode_image(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Each slice of the work queues for the device thread anew, so slices and steps take turns."""
        assert self.loaded.vision
        advance = self.loaded.vision.encoding(pixels)
        while (embeddings := await self._worker.run(advance)) is None:
            pass
        return embeddings

    async def set_adapters(self, adapters: Mapping[int, Path]) -> None:
        await self._worker.run(lambda: self.loaded.forward.load(adapters))

    def read_blocks(self, group: int, blocks: Ints) -> "asyncio.Future[Rows]":
        return self._read(group, blocks)

    def write_blocks(self, group: int, blocks: Ints, rows: Rows) -> "asyncio.Future[None]":
        return self._in_turn(partial(self.loaded.transfer.write, group, np.array(blocks, np.int32), rows))

    def read_states(self, states: Ints) -> "asyncio.Future[Rows]":
        return self._read(None, states)

    def write_states(self, states: Ints, rows: Rows) -> "asyncio.Future[None]":
        return self._in_turn(partial(self.loaded.transfer.write, None, np.array(states, np.int32), rows))

    async def failure(self) -> None:
        while True:
            await asyncio.sleep(self.check_seconds)
            await health.await_check(self._worker, self.check_device, self.device_name)

    async def close(self) -> None:
        self._worker.stop()
        self._waiter.stop()
        self._reader.stop()
        self._loaded = None

    @property
    def loaded(self) -> Loaded:
        assert self._loaded is not None, "the model is not loaded"
        return self._loaded

    def load_runner(
        self, config: LoadConfig, architecture: Architecture, windows: Sequence[Window], sizes: StepSizes
    ) -> Runner:
        """Reads a model's weights onto the device. `windows` are those of the cache groups that it is to use."""
        ops = self.create_ops(config, architecture)
        with open_weights(config.model) as weights:
            if (share := config.gpu_weights_percent) == 1:
                loader = Loader(weights, ops, sizes.length, windows)
            else:
                mover = streaming.require_mover(architecture, ops, self.name)
                loader = streaming.StreamingLoader(weights, ops, sizes.length, architecture, share, mover)
            model = architecture.build(loader)
        loader.report_widening()
        return self.create_runner(model, sizes.max_tokens, sizes.max_logit_rows)

    def _read(self, group: int | None, blocks: Ints) -> "asyncio.Future[Rows]":
        """The device thread only launches the copy, so that it can go on to launch steps."""
        started = self._in_turn(partial(self.loaded.transfer.start_read, group, np.array(blocks, np.int32)))

        async def finish() -> Rows:
            return await self._reader.run(await started)

        task = asyncio.ensure_future(finish())
        task.add_done_callback(lambda _: started.cancel())  # a task that is cancelled early never awaits it
        return task

    def _in_turn(self, call: Callable[[], R]) -> "asyncio.Future[R]":
        """Queues a read or a write of the cache. The device runs what its thread launches in order."""
        return self._worker.run(call)

    async def _start_up(self, work: Callable[[], R]) -> R:
        """Runs a part of loading on the device thread, and turns the device's errors into a line for the operator."""
        try:
            return await self._worker.run(work)
        except (StartupError, BackendError):
            raise
        except Exception as error:
            if isinstance(error, MemoryError) or any(sign in str(error) for sign in _OUT_OF_MEMORY):
                raise StartupError(
                    f"{self.device_name} ran out of memory while loading; use a smaller model or --dtype, or lower "
                    "--max-num-batched-tokens, --max-num-seqs, --max-model-len or --kv-cache-tokens"
                ) from error
            if cause := self.driver_failure(error):
                raise StartupError(f"{self.device_name} failed while loading: {cause}") from error
            raise

    def _plan(self, config: LoadConfig) -> ModelPlan:
        self.check_settings(config)
        plan = plan_model(config)
        config = speculation.settled(config, plan.architecture)
        speculation.check(config, plan.architecture)
        overlap.check(config, plan)
        return plan

    def _launch(self, batch: Batch, slots: HostSlots) -> Finish:
        if len(batch.block_copies):
            for runner in self.loaded.runners:
                runner.copy_blocks(batch.block_copies)
        return self.loaded.launch(batch, slots)

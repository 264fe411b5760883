import asyncio
import contextlib
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import aclosing
from importlib.util import find_spec
from typing import Any

from ...sampling import HostSlots
from ..batch import Batch, SlotResult
from ..checkpoint import Fields
from ..checkpoint.heads import task_head
from ..errors import BackendError, CheckpointError, StartupError
from ..interface import Backend, BackendOptions, Limits, LoadConfig, Probe
from ..machine.nvidia import gpu_count
from .checkpoint_route import CheckpointRoute
from .checks import check_runtime, probe
from .engine_config import is_engine, read_engine_config
from .engine_route import EngineRoute
from .generation import Generation
from .loop_thread import LoopThread, cancel_all
from .options import TrtllmOptions
from .request import Request, read_row
from .route import RequestFailedError, Route, UnsupportedRequestError, vendor_message
from .workers import abandon, mpi_workers

logger = logging.getLogger(__name__)

STEP_SECONDS = 0.005  # how long a step waits for tokens, and so how long a new request waits for a step
CHECK_SECONDS = 600.0  # the first requests compile kernels
PROBE_SECONDS = 5.0  # between two probes of an idle runtime
PROBE_PATIENCE = 12  # the intervals that a probe may take; counted, so that a pause of this process is only one
SHUTDOWN_SECONDS = 8.0  # the server waits for 10
_INSTALL = "pip install 'slotserve[trtllm]'"
_PREREQUISITES = "it needs Open MPI (libopenmpi-dev) and the CUDA 13 build of the torch release that it pins"


class TrtllmBackend(Backend):
    Options = TrtllmOptions
    options: TrtllmOptions
    batches_for_itself = True
    honours = frozenset(
        "dtype max_num_seqs max_num_batched_tokens max_model_len kv_cache_tokens task attention_window sink_tokens "
        "gpu_weights_percent speculation adapters tensor_parallel_size pipeline_parallel_size expert_parallel".split()
    )

    def __init__(self, options: BackendOptions | None = None) -> None:
        super().__init__(options)
        self._thread: LoopThread | None = None
        self._running: dict[int, tuple[Request, Future[None]]] = {}  # by slot
        self._arrived: dict[int, SlotResult] = {}
        self._news = asyncio.Event()
        self._fatal: Exception | None = None
        self._stopped = asyncio.Event()  # set along with `_fatal`
        self._probing: asyncio.Task[None] | None = None
        self._foreign_workers: set[Any] | None = None  # the MPI ranks that were here before the vendor's

    @classmethod
    def probe(cls) -> Probe:
        if not (gpus := gpu_count()):
            return Probe(False, "no NVIDIA GPU is visible; check the driver with nvidia-smi, and CUDA_VISIBLE_DEVICES")
        if find_spec("tensorrt_llm") is None:
            return Probe(False, f"tensorrt_llm is not installed; {_INSTALL}")
        return Probe(True, f"TensorRT-LLM on {gpus} NVIDIA GPU{'s' * (gpus > 1)}", rank=40)

    async def check_config(self, config: LoadConfig) -> None:
        await asyncio.to_thread(self._choose_route, config)

    async def load(self, config: LoadConfig) -> Limits:
        self._route = await asyncio.to_thread(self._choose_route, config)
        self._thread = LoopThread()
        try:
            await self._thread.call(self._open())
            limits, self._abilities = await self._thread.call(check_runtime(self._route, config), CHECK_SECONDS)
        except StartupError:
            raise
        except asyncio.TimeoutError:
            raise StartupError(f"TensorRT-LLM loaded the model, and gave no answer in {CHECK_SECONDS:g} s") from None
        except ImportError as error:
            advice = _INSTALL if error.name in ("tensorrt_llm", "psutil") else _PREREQUISITES
            raise StartupError(f"TensorRT-LLM cannot be imported ({vendor_message(error)}); {advice}") from error
        except Exception as error:
            advice = f"; {_PREREQUISITES}" if "MPI library" in str(error) else ""  # mpi4py's is a RuntimeError
            raise StartupError(
                f"TensorRT-LLM could not load {config.model}: {vendor_message(error)}{advice}"
            ) from error
        return limits

    def _choose_route(self, config: LoadConfig) -> Route:
        if config.task == "auto" and (head := task_head(config.model)):
            raise CheckpointError(
                f"{config.model}: this checkpoint answers with {head}, which the trtllm backend does not run; "
                "give --task generate if it has a language-model head too, or use --backend torch"
            )
        if config.task not in ("auto", "generate") or (
            config.task == "auto" and (config.model / "modules.json").exists()
        ):
            raise StartupError(
                "the trtllm backend gives no embeddings or scores; use --backend torch, or --task generate"
            )
        config.refuse_all_but("trtllm", self.honours)
        model = Fields.read(config.model / "config.json")
        route: Route
        if is_engine(model):
            engine = read_engine_config(model)
            route = EngineRoute(config, self.options, engine)
            ranks = engine.ranks
        else:
            route = CheckpointRoute(config, self.options, model)
            ranks = config.tensor_parallel_size * config.pipeline_parallel_size
        if ranks > 1 and ranks > (gpus := gpu_count()):  # the vendor's ranks would wait for each other for ever
            raise StartupError(f"{config.model} is to run on {ranks} GPUs, and {gpus} are visible")
        return route

    async def _open(self) -> None:
        self._foreign_workers = mpi_workers()
        self._route.open()

    async def step(self, batch: Batch, slots: HostSlots) -> Sequence[SlotResult]:
        for slot in batch.changed_slots.tolist():
            grammar = batch.grammars.get(slot)
            salt = batch.cache_salts.get(slot)
            self._submit(slot, read_row(slots, slot, self._route.limits.vocab_size, grammar, salt))
        if not (self._arrived or self._fatal):
            self._news.clear()
            await _wait(self._news, STEP_SECONDS)
        self._raise_if_stopped()
        results = list(self._arrived.values())
        self._arrived.clear()
        return results

    async def failure(self) -> None:
        """Probe the runtime while it is idle. While it is busy, the server notices steps that bring nothing."""
        intervals = 0  # for which the latest probe has gone unanswered
        while True:
            await _wait(self._stopped, PROBE_SECONDS)
            self._raise_if_stopped()
            intervals = intervals + 1 if self._is_probing and not self._running else 0
            if intervals == PROBE_PATIENCE:
                self._stop(BackendError(f"a request for one token got no answer in {intervals * PROBE_SECONDS:g} s"))
            elif not self._running:
                self._start_probe()

    @property
    def _is_probing(self) -> bool:
        return self._probing is not None and not self._probing.done()

    def _start_probe(self) -> None:
        if self._thread is not None and not self._is_probing:
            self._probing = asyncio.create_task(self._probe(self._thread))

    async def _probe(self, thread: LoopThread) -> None:
        try:
            await thread.call(probe(self._route))
        except Exception as error:
            self._stop(error)

    def _stop(self, error: Exception) -> None:
        self._fatal = self._fatal or error
        self._stopped.set()
        self._news.set()

    def _raise_if_stopped(self) -> None:
        if self._fatal is not None:
            raise BackendError(f"TensorRT-LLM has stopped: {vendor_message(self._fatal)}") from self._fatal

    def _submit(self, slot: int, request: Request) -> None:
        assert self._thread is not None
        loop = asyncio.get_running_loop()

        def send(news: SlotResult | Exception) -> None:
            with contextlib.suppress(RuntimeError):  # the server's loop has closed
                loop.call_soon_threadsafe(self._receive, request, news)

        self._running[slot] = request, self._thread.start(self._follow(slot, request, send))

    async def _follow(self, slot: int, request: Request, send: Callable[[SlotResult | Exception], None]) -> None:
        """Run a request on the runtime's thread, and send its results. An exception is sent for a dead runtime."""
        try:
            async with aclosing(Generation(self._route, self._abilities, request).chunks()) as chunks:
                async for chunk in chunks:
                    send(SlotResult(slot, chunk.tokens, chunk.logprobs))
            send(SlotResult(slot, finish_reason="length"))  # the engine sees a stop id first, if there is one
        except RequestFailedError as error:
            logger.warning("%s", error)
            send(SlotResult(slot, error=str(error), caller_at_fault=isinstance(error, UnsupportedRequestError)))
        except Exception as error:
            send(error)

    def _receive(self, request: Request, news: SlotResult | Exception) -> None:
        if isinstance(news, Exception):
            self._stop(news)
            return
        if news.error is not None and not news.caller_at_fault:
            self._start_probe()
        if news.slot in self._running and self._running[news.slot][0] is request:  # else the slot was given up
            earlier = self._arrived.get(news.slot) or SlotResult(news.slot)
            news.tokens = [*earlier.tokens, *news.tokens]
            news.logprobs = [*earlier.logprobs, *news.logprobs]
            self._arrived[news.slot] = news
            self._news.set()

    def release(self, slot: int) -> None:
        self._arrived.pop(slot, None)
        if slot in self._running:
            self._running.pop(slot)[1].cancel()

    async def close(self) -> None:
        if (thread := self._thread) is None:
            return
        self._thread = None
        self._running.clear()
        if self._probing is not None:
            self._probing.cancel()
        has_shut_down = False
        try:
            await thread.call(self._shut_down(), SHUTDOWN_SECONDS)
            has_shut_down = True
        except asyncio.TimeoutError:
            logger.error("TensorRT-LLM did not shut down in %g s, so its workers are killed", SHUTDOWN_SECONDS)
        except Exception as error:
            logger.error("TensorRT-LLM failed to shut down, so its workers are killed: %s", vendor_message(error))
        finally:  # after a cancellation too
            thread.stop()
            if not has_shut_down and self._foreign_workers is not None:
                abandon(mpi_workers() - self._foreign_workers)

    async def _shut_down(self) -> None:
        # The executor's shutdown waits for the requests that it still has.
        await cancel_all(asyncio.all_tasks() - {asyncio.current_task()})
        self._route.close()


async def _wait(event: asyncio.Event, seconds: float) -> None:
    """Return once the event is set, or the time is up."""
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)

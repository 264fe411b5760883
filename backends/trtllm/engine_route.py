"""A prebuilt engine. `ModelRunnerCpp` loads it, and its executor then takes one request at a time."""

import asyncio
import contextlib
import hashlib
import logging
from collections.abc import AsyncGenerator
from datetime import timedelta
from typing import Any

from ..errors import BackendError, StartupError
from ..interface import Limits, LoadConfig
from .adapters import Adapters
from .engine_config import EngineConfig
from .options import CHECKPOINT_ONLY, ENGINE_ONLY, TrtllmOptions
from .request import Request
from .route import (
    CPP_MAX_TOP_K,
    Chunk,
    RequestFailedError,
    Route,
    first_conflict,
    leg_tokens,
    precision_of,
    request_failure,
    route_capabilities,
    served_length,
    vendor_message,
)

logger = logging.getLogger(__name__)

_POLL = timedelta(milliseconds=2)  # a new request or an abort waits this long at most


class EngineRoute(Route):
    max_top_k = CPP_MAX_TOP_K

    def __init__(self, config: LoadConfig, options: TrtllmOptions, engine: EngineConfig) -> None:
        options.refuse(CHECKPOINT_ONLY, "a Hugging Face checkpoint")
        self._config = config
        self._options = options
        self._engine = engine
        self._adapters = Adapters.of(config, options)
        self._refuse_settings()
        self._runner: Any = None
        self._inboxes: dict[int, asyncio.Queue[Any]] = {}
        self._dispatcher: asyncio.Task[None] | None = None

        length = served_length(config, engine.max_seq_len)
        sequences = config.max_num_seqs or engine.max_batch_size
        self.leg_tokens = leg_tokens(config, sequences)
        self.limits = Limits(
            vocab_size=engine.vocab_size,
            max_model_len=length,
            max_num_seqs=sequences,
            max_num_batched_tokens=sequences * length,
            max_prompt_len=min(engine.max_input_len, length - 1),
            max_output_len=None if engine.kv_cache else 1,
            capabilities=route_capabilities(config, logprobs=bool(options.gather_generation_logits)),
            precision=precision_of(config, engine.dtype, quantized=engine.quantized),
        )

    def _refuse_settings(self) -> None:
        config = self._config
        options = self._options
        engine = self._engine
        tensor = engine.tensor_parallel_size
        pipeline = engine.pipeline_parallel_size
        conflicts = {
            f"--max-num-seqs {config.max_num_seqs}: its max_batch_size is {engine.max_batch_size}": (
                (config.max_num_seqs or 0) > engine.max_batch_size
            ),
            "--max-num-batched-tokens: that is fixed when it is built": config.max_num_batched_tokens,
            f"--tensor-parallel-size {config.tensor_parallel_size}: it was built for {tensor}": (
                config.tensor_parallel_size not in (1, tensor)
            ),
            f"--pipeline-parallel-size {config.pipeline_parallel_size}: it was built for {pipeline}": (
                config.pipeline_parallel_size not in (1, pipeline)
            ),
            "--enable-expert-parallel: it was built without": config.expert_parallel and not engine.expert_parallel,
            "--speculative: build that into it, and for Medusa set the option medusa_choices": config.speculation,
            "--lora-modules or lora_dir: it lacks the LoRA plugin": self._adapters.paths and not engine.lora,
            "medusa_choices: it has no Medusa heads": options.medusa_choices is not None and not engine.medusa,
            "multi_block_mode: Medusa does not work with it": options.multi_block_mode and engine.medusa,
            "gather_generation_logits: it speculates": options.gather_generation_logits and engine.speculative,
        }
        if conflict := first_conflict(conflicts):
            raise StartupError(f"the engine in {config.model} cannot take {conflict}")
        if engine.lora and not self._adapters.paths:  # the vendor would fail, or load adapters that nothing applies
            stored = "".join(f"; it holds {config.model / folder}" for folder in engine.stored_adapters)
            raise StartupError(
                f"the engine in {config.model} has the LoRA plugin, so it needs --lora-modules or the option "
                f"lora_dir{stored}"
            )

    def open(self) -> None:
        import tensorrt_llm

        config = self._config
        engine = self._engine
        try:
            from tensorrt_llm.runtime import ModelRunnerCpp
        except ImportError:
            raise StartupError(
                f"TensorRT-LLM {tensorrt_llm.__version__} cannot load engines; install the 1.2 release that built "
                f"{config.model}, or serve the Hugging Face checkpoint"
            ) from None
        passed = self._options.given(*ENGINE_ONLY, "kv_cache_free_gpu_memory_fraction", "kv_cache_enable_block_reuse")
        if engine.medusa:
            passed["multi_block_mode"] = False  # from_dir means to turn it off, and does so too late
        try:
            self._runner = ModelRunnerCpp.from_dir(
                str(config.model),
                lora_dir=[str(path) for path in self._adapters.paths] or None,
                lora_ckpt_source=self._adapters.source,
                max_batch_size=self.limits.max_num_seqs,
                max_beam_width=1,  # every request must have the runtime's width, whatever the engine allows
                max_attention_window_size=[config.attention_window] if config.attention_window else None,
                sink_token_length=config.sink_tokens or None,
                max_tokens_in_paged_kv_cache=config.kv_cache_tokens,
                gpu_weights_percent=config.gpu_weights_percent,
                is_orchestrator_mode=engine.ranks > 1,  # it then starts the ranks, and we need no mpirun
                **passed,
            )
        except Exception as error:
            if not engine.old_format:
                raise
            raise StartupError(
                f"TensorRT-LLM {tensorrt_llm.__version__} cannot load {config.model}, an engine of the old format "
                f"({vendor_message(error)}); rebuild it with trtllm-build"
            ) from error
        logger.info("loaded %s", engine)

    async def run(self, request: Request, *, logits: bool) -> AsyncGenerator[Chunk, None]:
        session = self._runner.session
        try:
            request_id = session.enqueue_request(self._translate(request, logits))
        except (RuntimeError, ValueError, TypeError) as error:
            self._require_alive()
            raise request_failure(error) from error
        inbox: asyncio.Queue[Any] = asyncio.Queue()
        self._inboxes[request_id] = inbox
        if self._dispatcher is None or self._dispatcher.done():
            self._dispatcher = asyncio.create_task(self._dispatch())
        try:
            while True:
                response = await inbox.get()
                if isinstance(response, Exception):
                    raise response
                if response.has_error():
                    raise request_failure(RuntimeError(response.error_msg))
                result = response.result
                if tokens := result.output_token_ids[0]:
                    yield Chunk(tokens, logits=result.generation_logits if logits else None)
                if result.is_final:
                    if (reason := result.finish_reasons[0].name) != "LENGTH":
                        raise RequestFailedError(f"TensorRT-LLM ended the request: {reason.lower()}")
                    return
        finally:
            # Cancelling a request that streams logits crashes the executor, so that kind runs on unread.
            if request_id in self._inboxes and not logits:
                with contextlib.suppress(Exception):  # a dead runtime has nothing to cancel
                    session.cancel_request(request_id)

    async def _dispatch(self) -> None:
        """Hand responses to their requests until each has had its last. The executor keeps any left uncollected."""
        try:
            while self._inboxes:
                responses = self._runner.session.await_responses(timeout=_POLL)
                if not responses:
                    self._require_alive()
                for response in responses:
                    if (inbox := self._inboxes.get(response.request_id)) is not None:
                        inbox.put_nowait(response)
                        if response.has_error() or response.result.is_final:
                            del self._inboxes[response.request_id]
                await asyncio.sleep(0)
        except Exception as error:
            while self._inboxes:
                self._inboxes.popitem()[1].put_nowait(error)

    def _require_alive(self) -> None:
        if not self._runner.session.can_enqueue_requests():
            raise BackendError("the executor has shut down")

    def _translate(self, request: Request, logits: bool) -> Any:
        from tensorrt_llm.bindings import executor

        extras: dict[str, Any] = {}
        if (index := self._adapters.index(request.adapter)) is not None:
            manager = self._runner.lora_manager  # it numbers the adapters in the order of `lora_dir`
            extras["lora_config"] = executor.LoraConfig(
                task_id=index, weights=manager.cpp_lora_weights[str(index)], config=manager.cpp_lora_config[str(index)]
            )
        if request.cache_salt is not None and self._options.kv_cache_enable_block_reuse:
            digest = hashlib.blake2b(request.cache_salt.encode(errors="surrogatepass"), digest_size=8).digest()
            extras["cache_salt_id"] = int.from_bytes(digest, "little")
        return executor.Request(
            request.prompt + request.output,
            request.max_tokens,
            streaming=True,
            sampling_config=executor.SamplingConfig(**request.sampling_keywords()),
            output_config=executor.OutputConfig(exclude_input_from_output=True, return_generation_logits=logits),
            end_id=-1,  # an end id would be withheld from the output, and a stop word is not
            stop_words=[[token] for token in sorted(request.stop_ids)] or None,
            embedding_bias=request.embedding_bias(self.limits.vocab_size),
            **extras,
        )

    def close(self) -> None:
        if self._runner is not None:
            self._runner.session.shutdown()

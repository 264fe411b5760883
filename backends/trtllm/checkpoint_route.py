"""A Hugging Face checkpoint, through the vendor's `LLM` API."""

import contextlib
import re
from collections.abc import AsyncGenerator, Mapping
from typing import Any

from ...sampling import TokenLogprobs
from ...sampling.logprobs import LOWEST_LOGPROB
from ..checkpoint import Fields
from ..errors import StartupError
from ..interface import Capability, Limits, LoadConfig
from .adapters import Adapters
from .options import ENGINE_ONLY, TrtllmOptions
from .request import Request
from .route import (
    CPP_MAX_TOP_K,
    Chunk,
    RequestFailedError,
    Route,
    one_line,
    precision_of,
    route_capabilities,
    served_length,
)

_DEFAULT_SEQUENCES = 256
_TOKENS_PER_BLOCK = 32  # a chunk of a prompt is a whole number of the vendor's blocks
_CPP_SAMPLER_REMOVED = (1, 3, 0, 26)
_GUIDES = {"json": "json", "regex": "regex", "lark": "grammar"}


class CheckpointRoute(Route):
    has_own_logprobs = True
    logits_per_leg = 16  # the vendor sets aside a row of logits for every token that a request may give

    def __init__(self, config: LoadConfig, options: TrtllmOptions, model: Fields) -> None:
        options.refuse(ENGINE_ONLY, "an engine directory")
        _refuse_settings(config, options)
        self._config, self._options, self._adapters = config, options, Adapters.of(config, options)
        has_tokenizer = (config.model / "tokenizer.json").exists()
        if options.guided_decoding and not has_tokenizer:
            raise StartupError(f"the trtllm option guided_decoding needs tokenizer.json in {config.model}")
        self._guided = has_tokenizer and options.guided_decoding is not False
        self._llm: Any = None

        text = model.section("text_config") if "text_config" in model else model
        dtypes = (part.get(key, str) for part in (model, text) for key in ("dtype", "torch_dtype") if key in part)
        quantized = "quantization_config" in model or (config.model / "hf_quant_config.json").exists()
        length = served_length(config, text.count("max_position_embeddings"))
        sequences = config.max_num_seqs or _DEFAULT_SEQUENCES
        capabilities = route_capabilities(config, logprobs=config.speculation is None)
        self.limits = Limits(
            vocab_size=text.count("vocab_size"),
            max_model_len=length,
            max_num_seqs=sequences,
            max_num_batched_tokens=sequences * length,
            capabilities=capabilities | {Capability.GRAMMAR} if self._guided else capabilities,
            precision=precision_of(config, next(dtypes, "bfloat16"), quantized=quantized),
        )

    def open(self) -> None:
        lora_config = self._adapters.lora_config() if self._adapters.paths else None

        from tensorrt_llm import __version__, llmapi

        config, options = self._config, self._options
        cache = {
            "max_tokens": config.kv_cache_tokens,
            "max_attention_window": config.attention_window and [config.attention_window],
            "free_gpu_memory_fraction": options.kv_cache_free_gpu_memory_fraction,
            "enable_block_reuse": options.kv_cache_enable_block_reuse,
        }
        arguments = {
            "model": str(config.model),
            "skip_tokenizer_init": not self._guided,
            "guided_decoding_backend": "llguidance" if self._guided else None,  # the other one does not read Lark
            "tensor_parallel_size": config.tensor_parallel_size,
            "pipeline_parallel_size": config.pipeline_parallel_size,
            "moe_expert_parallel_size": config.tensor_parallel_size if config.expert_parallel else None,
            "max_batch_size": self.limits.max_num_seqs,
            "max_seq_len": self.limits.max_model_len,
            "max_num_tokens": config.max_num_batched_tokens,
            "enable_chunked_prefill": True,
            "kv_cache_config": llmapi.KvCacheConfig(**_without_none(cache)),
            "lora_config": lora_config,
            **self._speculation(llmapi),
        }
        if self._wants_cpp_sampler(__version__):
            arguments["sampler_type"], self.max_top_k = "TRTLLMSampler", CPP_MAX_TOP_K
        self._llm = llmapi.LLM(**_without_none(arguments))

    def _wants_cpp_sampler(self, version: str) -> bool:
        """Where there is a choice, the vendor's default sampler may drop penalties, min_p and seeds."""
        available = _release(version) < _CPP_SAMPLER_REMOVED
        if self._options.sampler is None:
            return available and self._config.speculation is None
        if self._options.sampler == "trtllm" and not available:
            raise StartupError(f"TensorRT-LLM {version} has only the torch sampler; unset the trtllm option sampler")
        return self._options.sampler == "trtllm"

    def _speculation(self, llmapi: Any) -> dict[str, Any]:
        if (asked := self._config.speculation) is None:
            return {}
        if asked.kind == "ngram":
            # A public pool would let one request's text show in the timing of another's.
            method = llmapi.NGramDecodingConfig(
                max_draft_len=asked.max_draft, max_matching_ngram_size=3, is_public_pool=False
            )
        else:
            method = llmapi.DraftTargetDecodingConfig(
                max_draft_len=asked.max_draft, speculative_model_dir=str(asked.path)
            )
        return {"speculative_config": method, "disable_overlap_scheduler": True}

    async def run(self, request: Request, *, logits: bool) -> AsyncGenerator[Chunk, None]:
        from tensorrt_llm.llmapi import RequestError

        result, taken = None, 0
        try:
            result = self._submit(request, logits)
            async for _ in result:  # the same object each time, holding all that has come so far
                output = result.outputs[0]
                if tokens := output.token_ids[taken:]:
                    own = () if logits else _own_logprobs(tokens, (output.logprobs or [])[taken:], request.logprobs)
                    taken += len(tokens)
                    yield Chunk(tokens, own, output.generation_logits if logits else None)
            if (reason := result.outputs[0].finish_reason) != "length":
                raise RequestFailedError(f"TensorRT-LLM ended the request: {reason}")
        except (RequestError, ValueError, TypeError, AssertionError) as error:
            raise RequestFailedError(f"TensorRT-LLM failed the request: {one_line(error)}") from error
        finally:
            if result is not None and not result.finished:
                with contextlib.suppress(Exception):  # a dead runtime has nothing to abort
                    result.abort()

    def _submit(self, request: Request, logits: bool) -> Any:
        from tensorrt_llm.llmapi import GuidedDecodingParams, LoRARequest, SamplingParams

        grammar, index = request.grammar, self._adapters.index(request.adapter)
        params = SamplingParams(
            **request.sampling_keywords(),
            max_tokens=request.max_tokens,
            # We stop it ourselves: the vendor adds end ids from the model's files, and may withhold the token.
            end_id=-1,
            ignore_eos=True,
            detokenize=False,
            embedding_bias=request.embedding_bias(self.limits.vocab_size),
            logprobs=None if logits or request.logprobs is None else max(request.logprobs, 1),
            return_generation_logits=logits,
            guided_decoding=GuidedDecodingParams(**{_GUIDES[grammar.kind]: grammar.source}) if grammar else None,
        )
        adapter = None
        if index is not None:
            adapter = LoRARequest(str(index), index + 1, str(self._adapters.paths[index]), self._adapters.source)
        return self._llm.generate_async(
            request.prompt + request.output,
            params,
            lora_request=adapter,
            streaming=not logits,  # a stream carries only its latest step's logits
            cache_salt=request.cache_salt,
        )

    def close(self) -> None:
        if self._llm is not None:
            self._llm.shutdown()


def _refuse_settings(config: LoadConfig, options: TrtllmOptions) -> None:
    engine_only = {
        "--sink-tokens": config.sink_tokens,
        "--gpu-weights-percent": config.gpu_weights_percent != 1,
        "--speculative medusa": config.speculation and config.speculation.kind == "medusa",
    }
    for flag in filter(engine_only.get, engine_only):
        raise StartupError(f"on the trtllm backend, {flag} needs an engine directory as the model")
    if config.speculation and options.sampler == "trtllm":
        raise StartupError("--speculative needs the torch sampler; unset the trtllm option sampler")
    if (config.max_num_batched_tokens or _TOKENS_PER_BLOCK) < _TOKENS_PER_BLOCK:
        raise StartupError(f"the trtllm backend needs --max-num-batched-tokens of at least {_TOKENS_PER_BLOCK}")
    if config.expert_parallel and config.tensor_parallel_size == 1:
        raise StartupError("--enable-expert-parallel needs a --tensor-parallel-size above 1")


def _release(version: str) -> tuple[float, ...]:
    """Major, minor, patch and release candidate."""
    parts = re.match(r"(\d+)\.(\d+)\.(\d+)(?:rc(\d+))?", version)
    if parts is None or tuple(map(int, parts.groups()[:2])) < (1, 2):
        raise StartupError(f"TensorRT-LLM {version} is not supported; install 1.2 or later")
    return tuple(map(float, parts.groups("inf")))


def _without_none(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _own_logprobs(tokens: list[int], entries: list[Any], count: int | None) -> list[TokenLogprobs]:
    if count is None:
        return []
    converted = []
    for token, entry in zip(tokens, entries, strict=False):
        if not isinstance(entry, dict) or token not in entry:
            raise RequestFailedError("TensorRT-LLM left out the logprob of the token that it drew")
        values = {candidate: max(found.logprob, LOWEST_LOGPROB) for candidate, found in entry.items()}
        converted.append(TokenLogprobs(values[token], tuple(sorted(values.items(), key=lambda pair: -pair[1])[:count])))
    return converted

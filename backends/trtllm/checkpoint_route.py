"""A Hugging Face checkpoint, through the vendor's `LLM` API."""

import contextlib
import logging
import re
from collections.abc import AsyncGenerator, Mapping
from pathlib import Path
from typing import Any

from ...sampling import TokenLogprobs
from ...sampling.logprobs import LOWEST_LOGPROB
from ..checkpoint import Fields
from ..errors import StartupError, one_line
from ..interface import Capability, Limits, LoadConfig
from .adapters import Adapters
from .grammar import as_lark
from .llm_arguments import LlmArguments
from .options import ENGINE_ONLY, TrtllmOptions
from .quantization import check_quantization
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
)

logger = logging.getLogger(__name__)

_DEFAULT_SEQUENCES = 256
_DEFAULT_PREFILL_TOKENS = 8192
_TOKENS_PER_BLOCK = 32  # a chunk of a prompt is a whole number of the vendor's blocks
# Releases, as `_release` gives them.
_ADAPTERS_IN_GRAPHS = (1, 3, 0, 2)
_CPP_SAMPLER_REMOVED = (1, 3, 0, 26)


class CheckpointRoute(Route):
    logits_per_leg = 16  # the vendor sets aside a row of logits for every token that a request may give

    def __init__(self, config: LoadConfig, options: TrtllmOptions, model: Fields) -> None:
        options.refuse(ENGINE_ONLY, "an engine directory")
        self._config = config
        self._options = options
        self._adapters = Adapters.of(config, options)
        self._further = LlmArguments(options.llm_arguments)
        self._llm: Any = None
        self._why_unguided: str | None = None
        self._refuse_settings()

        text = model.section("text_config") if "text_config" in model else model
        self._model_type = text.get("model_type", str, "")
        dtypes = (part.get(key, str) for part in (model, text) for key in ("dtype", "torch_dtype") if key in part)
        quantized = check_quantization(model)
        length = served_length(config, text.count("max_position_embeddings"))
        sequences = config.max_num_seqs or _DEFAULT_SEQUENCES
        self.leg_tokens = leg_tokens(config, sequences)
        self.prefill_tokens = config.max_num_batched_tokens or _DEFAULT_PREFILL_TOKENS
        vocab_size = text.count("vocab_size")
        capabilities = route_capabilities(config, logprobs=config.speculation is None)
        if self._follows_grammars(vocab_size):
            self._further.refuse_eviction()
            capabilities |= {Capability.GRAMMAR}
        self.limits = Limits(
            vocab_size=vocab_size,
            max_model_len=length,
            max_num_seqs=sequences,
            max_num_batched_tokens=sequences * length,
            capabilities=capabilities,
            precision=precision_of(
                config, next(dtypes, "bfloat16"), quantized=quantized or self._further.quantizes_cache
            ),
        )

    def _refuse_settings(self) -> None:
        config = self._config
        engine_only = {
            "--attention-window": config.attention_window,  # here the vendor's would only size the cache
            "--sink-tokens": config.sink_tokens,
            "--gpu-weights-percent": config.gpu_weights_percent != 1,
            "--speculative medusa": config.speculation and config.speculation.kind == "medusa",
        }
        if flag := first_conflict(engine_only):
            raise StartupError(f"on the trtllm backend, {flag} needs an engine directory as the model")
        if config.speculation and self._options.sampler == "trtllm":
            raise StartupError("--speculative needs the torch sampler; unset the trtllm option sampler")
        if config.speculation and self._adapters.paths:
            raise StartupError("the trtllm backend cannot combine --speculative with --lora-modules or lora_dir")
        if config.speculation:
            self._further.require("disable_overlap_scheduler", True, "--speculative needs it true")
        if (config.max_num_batched_tokens or _TOKENS_PER_BLOCK) < _TOKENS_PER_BLOCK:
            raise StartupError(f"the trtllm backend needs --max-num-batched-tokens of at least {_TOKENS_PER_BLOCK}")
        if config.expert_parallel and config.tensor_parallel_size == 1:
            raise StartupError("--enable-expert-parallel needs a --tensor-parallel-size above 1")

    def open(self) -> None:
        config = self._config
        lora_config = self._adapters.lora_config(self._model_type) if self._adapters.paths else None
        guided = Capability.GRAMMAR in self.limits.capabilities
        if self._why_unguided:
            logger.warning("requests may not use structured output: %s", self._why_unguided)

        from tensorrt_llm import __version__, llmapi

        if _release(__version__) < _ADAPTERS_IN_GRAPHS and lora_config:
            self._further.require("cuda_graph_config", None, f"the graphs of TensorRT-LLM {__version__} drop adapters")
        cpp_sampler = self._wants_cpp_sampler(llmapi, __version__)
        self.max_top_k = CPP_MAX_TOP_K if cpp_sampler else None
        # The C++ sampler gives only the drawn token's, and copies a table of batch by context for that at each step.
        self.has_own_logprobs = not cpp_sampler

        cache = {
            "max_tokens": config.kv_cache_tokens,
            "free_gpu_memory_fraction": self._options.kv_cache_free_gpu_memory_fraction,
            "enable_block_reuse": self._options.kv_cache_enable_block_reuse,
        }
        arguments = {
            "model": str(config.model),
            "skip_tokenizer_init": not guided,
            "guided_decoding_backend": "llguidance" if guided else None,  # the other one does not read Lark
            "tensor_parallel_size": config.tensor_parallel_size,
            "pipeline_parallel_size": config.pipeline_parallel_size,
            "moe_expert_parallel_size": config.tensor_parallel_size if config.expert_parallel else None,
            "max_batch_size": self.limits.max_num_seqs,
            "max_seq_len": self.limits.max_model_len,
            "max_num_tokens": self.prefill_tokens,
            "enable_chunked_prefill": True,
            "kv_cache_config": llmapi.KvCacheConfig(**self._further.section("kv_cache_config"), **_without_none(cache)),
            "lora_config": lora_config,
            "speculative_config": self._speculative_config(llmapi),
            "sampler_type": "TRTLLMSampler" if cpp_sampler else None,
        }
        self._llm = llmapi.LLM(**self._further.keywords() | _without_none(arguments))

    def _follows_grammars(self, vocab_size: int) -> bool:
        """Whether to turn the vendor's llguidance on. With an unsuitable tokenizer it would fail the load."""
        if self._options.guided_decoding is False:
            return False
        problem = _tokenizer_problem(self._config.model, vocab_size)
        if problem and self._options.guided_decoding:
            raise StartupError(f"the trtllm option guided_decoding cannot be on: {problem}")
        self._why_unguided = problem
        return problem is None

    def _wants_cpp_sampler(self, llmapi: Any, version: str) -> bool:
        """Whether to use the C++ sampler. Where both exist, the torch one may drop penalties, min_p and seeds."""
        available = _release(version) < _CPP_SAMPLER_REMOVED and "sampler_type" in llmapi.TorchLlmArgs.model_fields
        if self._options.sampler is None:
            return available and self._config.speculation is None
        if self._options.sampler == "trtllm" and not available:
            raise StartupError(f"TensorRT-LLM {version} has only the torch sampler; unset the trtllm option sampler")
        return self._options.sampler == "trtllm"

    def _speculative_config(self, llmapi: Any) -> Any:
        if (asked := self._config.speculation) is None:
            return None
        if asked.kind == "ngram":
            # A public pool would let one request's text show in the timing of another's.
            return llmapi.NGramDecodingConfig(
                max_draft_len=asked.max_draft, max_matching_ngram_size=3, is_public_pool=False
            )
        renamed = "speculative_model" in llmapi.DraftTargetDecodingConfig.model_fields  # in 1.3
        model = {"speculative_model" if renamed else "speculative_model_dir": str(asked.path)}
        return llmapi.DraftTargetDecodingConfig(max_draft_len=asked.max_draft, **model)

    async def run(self, request: Request, *, logits: bool) -> AsyncGenerator[Chunk, None]:
        from tensorrt_llm.llmapi import RequestError

        result = None
        taken = 0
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
            raise request_failure(error) from error
        finally:
            if result is not None and not result.finished:
                with contextlib.suppress(Exception):  # a dead runtime has nothing to abort
                    result.abort()

    def _submit(self, request: Request, logits: bool) -> Any:
        from tensorrt_llm.llmapi import GuidedDecodingParams, LoRARequest, SamplingParams

        guide = None
        if request.grammar is not None:
            guide = GuidedDecodingParams(grammar=as_lark(request.grammar, request.stop_ids))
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
            guided_decoding=guide,
        )
        adapter = None
        if (index := self._adapters.index(request.adapter)) is not None:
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


def _tokenizer_problem(model: Path, vocab_size: int) -> str | None:
    """Why the vendor's llguidance cannot take this model's tokenizer, if it cannot."""
    from tokenizers import Tokenizer

    file = model / "tokenizer.json"
    try:
        size = Tokenizer.from_file(str(file)).get_vocab_size()
    except Exception as error:  # the library raises nothing narrower
        return f"{file}: {one_line(error)}"
    if size > vocab_size:
        return f"TensorRT-LLM cannot guide a model that has fewer tokens ({vocab_size}) than its tokenizer ({size})"
    return None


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

"""What the vendor's two APIs have in common."""

import logging
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...sampling import TokenLogprobs
from ..errors import StartupError, one_line
from ..interface import Capability, Limits, LoadConfig
from ..runtime.sizing import context_length
from .request import Request

logger = logging.getLogger(__name__)

CPP_MAX_TOP_K = 1024  # the C++ sampler lowers a larger one to this
_SHORTEST_CONTEXT = 32  # the checks at load need it
_LEG_TOKENS = 512
_SHORTEST_LEG = 32
_STACK_TRACE = re.compile(r" \d+ 0x[0-9a-f]+ .*")
_PROMPT_TOO_LONG = re.compile(r"`default_max_tokens`|is greater than `max_seq_len`|exceeds maximum input length")


class RequestFailedError(Exception):
    """One request has failed, which does not tell whether the runtime lives. The message is for the client."""


class UnsupportedRequestError(RequestFailedError):
    """The request asks for what this runtime cannot do."""


class ContextFullError(UnsupportedRequestError):
    """The prompt leaves no room in the context, which the vendor shortens where its cache is too small."""


@dataclass(frozen=True, kw_only=True)
class Abilities:
    """What the runtime was seen to do at load."""

    sampling: bool = True
    bias: bool = True
    penalises_after_temperature: bool = False
    own_logprobs: bool = False  # untouched by temperature, and with the drawn token's among them
    raw_logits: bool = True


@dataclass(frozen=True)
class Chunk:
    tokens: Sequence[int]
    logprobs: Sequence[TokenLogprobs] = ()
    logits: Any = None  # the vendor's tensor, with a row for each token


class Route(ABC):
    """One of the vendor's APIs. The constructor checks the settings; the methods may block the runtime's thread."""

    limits: Limits  # with every capability that the route can pass on, honoured or not
    leg_tokens: int  # the length of a leg while the context is short
    prefill_tokens: int | None = None  # a longer prompt is read in chunks
    max_top_k: int | None = None
    has_own_logprobs = False
    logits_per_leg: int | None = None  # the most tokens for which one request may return logits

    @abstractmethod
    def open(self) -> None: ...

    @abstractmethod
    def run(self, request: Request, *, logits: bool) -> AsyncGenerator[Chunk, None]:
        """Make one request to the vendor, which closing the generator aborts. It may run on past a stop id.

        Raises `RequestFailedError`, or anything else if the runtime is dead.
        """

    @abstractmethod
    def close(self) -> None: ...


def served_length(config: LoadConfig, longest: int) -> int:
    """The context that is asked for, or else as much of `longest` as --kv-cache-tokens holds."""
    length = context_length(config, longest)
    tokens = config.kv_cache_tokens
    if tokens is not None and tokens < min(length, config.attention_window or length):
        if config.max_model_len is not None:
            raise StartupError(
                f"--max-model-len {length} does not fit a KV cache of {tokens} tokens; "
                "lower it, or raise --kv-cache-tokens"
            )
        logger.warning("the context shrinks from %d to %d tokens to fit the KV cache", length, tokens)
        length = tokens
    if length < _SHORTEST_CONTEXT:
        raise StartupError(f"the trtllm backend needs a context of {_SHORTEST_CONTEXT} tokens, and has {length}")
    return length


def leg_tokens(config: LoadConfig, sequences: int) -> int:
    """A leg length at which all sequences fit the cache at once. Half of each one's share is left for its prompt."""
    if config.kv_cache_tokens is None:
        return _LEG_TOKENS
    return min(max(config.kv_cache_tokens // sequences // 2, _SHORTEST_LEG), _LEG_TOKENS)


def route_capabilities(config: LoadConfig, *, logprobs: bool) -> frozenset[Capability]:
    offered = {Capability.SEED, Capability.MIN_P, Capability.PENALTIES, Capability.LOGIT_BIAS, Capability.CACHE_SALT}
    offered.add(Capability.RESUMPTION)
    if logprobs:
        offered |= {Capability.LOGPROBS, Capability.TOP_LOGPROBS}
    if config.adapters:
        offered.add(Capability.ADAPTERS)
    return frozenset(offered)


def precision_of(config: LoadConfig, dtype: str, *, quantized: bool) -> str:
    if config.dtype not in ("auto", dtype):
        raise StartupError(f"the trtllm backend runs this model as stored, in {dtype}; unset --dtype {config.dtype}")
    return "int8" if quantized or dtype not in ("float32", "float16", "bfloat16") else dtype


def first_conflict(conflicts: Mapping[str, object]) -> str | None:
    """The first key whose value is true."""
    return next((text for text, holds in conflicts.items() if holds), None)


def request_failure(error: BaseException) -> RequestFailedError:
    """Our error for one that the vendor gave a request."""
    if _PROMPT_TOO_LONG.search(str(error)):
        return ContextFullError(f"the prompt exceeds the context that fits this GPU: {vendor_message(error)}")
    return RequestFailedError(f"TensorRT-LLM failed the request: {vendor_message(error)}")


def vendor_message(error: BaseException) -> str:
    """`one_line` without the C++ stack trace, and with the cause, where the vendor puts a worker's own error."""
    chain = [error] if error.__cause__ is None else [error, error.__cause__]
    return ", caused by ".join(f"{type(each).__name__}: {_STACK_TRACE.sub('', one_line(each))}" for each in chain)

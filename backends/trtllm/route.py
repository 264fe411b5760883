"""What the vendor's two APIs have in common."""

import logging
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import Any

from ...sampling import TokenLogprobs
from ..errors import StartupError
from ..interface import Capability, Limits, LoadConfig
from ..runtime.sizing import context_length
from .request import Request

logger = logging.getLogger(__name__)

CPP_MAX_TOP_K = 1024  # the C++ sampler lowers a larger one to this
_SHORTEST_CONTEXT = 32  # the checks at load need it


class RequestFailedError(Exception):
    """One request has failed, and the runtime lives on. The message is for the client."""


class UnsupportedRequestError(RequestFailedError):
    """The request asks for what this runtime cannot do."""


@dataclass(frozen=True)
class Chunk:
    tokens: Sequence[int]
    logprobs: Sequence[TokenLogprobs] = ()
    logits: Any = None  # the vendor's tensor, with a row for each token


class Route(ABC):
    """The constructor checks the settings. The methods run on the runtime's thread, and may block it."""

    limits: Limits  # with every capability that the route can pass on, honoured or not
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


def route_capabilities(config: LoadConfig, *, logprobs: bool) -> frozenset[Capability]:
    offered = {Capability.SEED, Capability.MIN_P, Capability.PENALTIES, Capability.LOGIT_BIAS, Capability.CACHE_SALT}
    if logprobs:
        offered |= {Capability.LOGPROBS, Capability.TOP_LOGPROBS}
    if config.adapters:
        offered.add(Capability.ADAPTERS)
    return frozenset(offered)


def precision_of(config: LoadConfig, dtype: str, *, quantized: bool) -> str:
    if config.dtype not in ("auto", dtype):
        raise StartupError(f"the trtllm backend runs this model as stored, in {dtype}; unset --dtype {config.dtype}")
    return "int8" if quantized or dtype not in ("float32", "float16", "bfloat16") else dtype


def one_line(error: BaseException) -> str:
    """The vendor's C++ errors end in a stack trace."""
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"

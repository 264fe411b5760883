"""The one interface between the engine and the hardware."""

import asyncio
import enum
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import ClassVar, Literal, NoReturn

import msgspec
import numpy as np
from numpy.typing import NDArray

from ..sampling import HostSlots, LogitsProcessor, SamplingParams
from .batch import Batch, Ints, SlotResult
from .errors import StartupError
from .kv import Rows
from .machine.budget import CacheBudget
from .machine.ranks import RankInfo


class Capability(enum.Enum):
    """Something a request may need and a backend may lack. The value names the request fields concerned."""

    SEED = "seed"
    MIN_P = "min_p"
    PENALTIES = "repetition_penalty, frequency_penalty and presence_penalty"
    LOGIT_BIAS = "logit_bias"
    LOGPROBS = "logprobs"
    TOP_LOGPROBS = "top_logprobs"
    PROMPT_LOGPROBS = "echo with logprobs"
    SHAPED_LOGPROBS = "temp_scaled_logprobs and top_p_normalized_logprobs"
    GRAMMAR = "response_format, structured_outputs and an enforced tool_choice"
    CACHE_SALT = "cache_salt"
    ADAPTERS = "model as the name of an adapter"
    BEAM_SEARCH = "use_beam_search"
    POOLING = "input to be embedded"
    TOKEN_RULES = "allowed_token_ids, bad_words and thinking_token_budget"
    IMAGES = "images in messages"
    RESUMPTION = "resume"  # a new row may hold output. Implied by `cache_groups`, since preemption needs it too

    @staticmethod
    def needed_by(params: SamplingParams) -> "set[Capability]":
        penalised = params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
        needs = {
            Capability.SEED: params.seed is not None,
            Capability.MIN_P: params.min_p,
            Capability.PENALTIES: penalised,
            Capability.LOGIT_BIAS: params.logit_bias,
            Capability.LOGPROBS: params.logprobs is not None,
            Capability.TOP_LOGPROBS: params.logprobs,
            Capability.PROMPT_LOGPROBS: params.prompt_logprobs,
            Capability.SHAPED_LOGPROBS: params.temp_scaled_logprobs or params.top_p_normalized_logprobs,
        }
        return {capability for capability, needed in needs.items() if needed}


GENERATION = frozenset(Capability) - {
    Capability.TOKEN_RULES,
    Capability.ADAPTERS,
    Capability.IMAGES,
    Capability.POOLING,
    Capability.RESUMPTION,
}


@dataclass(frozen=True)
class Probe:
    """Whether a backend can run on this machine."""

    usable: bool
    detail: str  # what was found, or what is missing and how to get it
    rank: int = 0  # `auto` takes the usable backend of highest rank, and none of rank 0
    idle_device: bool = False  # the hardware is here, and only software is missing


class BackendOptions(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Subclass this to declare a backend's own settings, each with a type and a default."""


@dataclass(frozen=True)
class Speculation:
    kind: Literal["ngram", "draft", "medusa"]
    path: Path | None = None  # the draft model's folder, or the Medusa heads'
    max_draft: int = 8  # tokens proposed at once
    optional: bool = field(default=False, compare=False)  # nobody asked for it, so it gives way where it cannot work


@dataclass(frozen=True, kw_only=True)
class LoadConfig:
    """What the operator asked for. None leaves the choice to the backend."""

    model: Path  # a folder, or a GGUF file for a backend that `reads_gguf`
    commit: str | None = None  # of the model, if it came from the hub
    dtype: str = "auto"
    threads: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    max_model_len: int | None = None
    kv_cache_tokens: int | None = None
    logits_processors: Sequence[LogitsProcessor] = ()
    task: str = "auto"  # or generate, or embed
    quantization: str | None = None
    attention_window: int | None = None
    sink_tokens: int = 0
    gpu_weights_percent: float = 1.0  # from 0 to 1
    speculation: Speculation | None = None
    adapters: Mapping[str, Path] = field(default_factory=dict)  # PEFT folders, numbered from 1 in this order
    dynamic_adapters: bool = False  # whether more may be loaded while serving
    async_scheduling: bool | None = None  # False must hold `Limits.steps_in_flight` to 1; True insists on more
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    expert_parallel: bool = False
    decode_context_parallel_size: int = 1
    cp_kv_cache_interleave_size: int = 1
    language_model_only: bool = False  # load no vision tower; set only for a backend that honours it
    gpu_memory_utilization: float | None = None  # the share of the memory that is free before loading, to use in all
    host_cache_bytes: int = 0  # host memory that the server will fill from `read_blocks`, and so is not free
    cache_budget: CacheBudget | None = None  # beside other models; set only for a backend that honours it

    def refuse(self, backend: str, *names: str) -> None:
        """Raise `StartupError` if any of the named settings, which `backend` cannot honour, is set."""
        unset = type(self)(model=self.model)
        for name in names:
            value, default = getattr(self, name), getattr(unset, name)
            if (value or default) and value != default:
                raise StartupError(f"the {backend} backend does not support {_FLAGS.get(name, _flag(name))}")

    def refuse_all_but(self, backend: str, honoured: Collection[str]) -> None:
        """Raise `StartupError` if any setting is set that is not among the `honoured`."""
        settings = (each.name for each in fields(self) if each.name not in ("model", "commit"))
        self.refuse(backend, *(name for name in settings if name not in honoured))


# Those that a plugin could know of before it could list its own. Never add to them.
_FIRST_SETTINGS = frozenset(
    "dtype threads max_num_seqs max_num_batched_tokens max_model_len kv_cache_tokens logits_processors task "
    "quantization attention_window sink_tokens gpu_weights_percent speculation adapters dynamic_adapters "
    "tensor_parallel_size pipeline_parallel_size expert_parallel".split()
)

_FLAGS = {
    "adapters": "--lora-modules",
    "dynamic_adapters": "--lora-dir",
    "expert_parallel": "--enable-expert-parallel",
    "host_cache_bytes": "--kv-offloading-size",
    "logits_processors": "logits processors",
    "speculation": "--speculative",
}


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


@dataclass(frozen=True)
class CacheGroup:
    """Layers that have the same attention window, and so share one block table."""

    blocks: int
    window: int | None = None  # a token sees this many tokens, itself included
    sinks: int = 0  # and this many at the start


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What a loaded backend can take."""

    vocab_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_prompt_len: int | None = None
    max_output_len: int | None = None
    block_size: int = 1
    cache_groups: tuple[CacheGroup, ...] = ()  # none: the backend keeps its own KV cache
    capabilities: frozenset[Capability] = GENERATION
    lookahead: int = 0  # the most draft tokens that the backend may add to a sequence in one step
    whole_prompts: bool = False  # prompts must come unchunked, and none of them from the prefix cache
    precision: str = "float32"  # or float16, bfloat16, int8 or int4: how far `slotserve verify` lets logprobs stray
    steps_in_flight: int = 1  # how many calls of `step` may be open at once
    pipelined: bool = False  # those steps run side by side, so none can take a token that another is drawing
    states: int = 0  # of recurrent layers, numbered from 1: none, or two or more for each sequence, and no `lookahead`
    why_no_images: str = "the backend does not support them"  # for clients, without `Capability.IMAGES`
    # If set, no step may end inside an image. This many of `max_num_batched_tokens` are kept for finishing one.
    image_overrun: int = 0
    # Backends with equal identities can take each other's KV. It covers no adapter. Empty: its KV cannot move.
    cache_identity: str = ""
    why_no_transfer: str = "the backend does not support it"  # for operators, without `cache_identity`
    cache_features: tuple[int, ...] = ()  # of a token's row in each cache group; equal where identities are
    cache_dtype: str = "float32"  # of what `read_blocks` gives: a name in `kv.KV_DTYPES`, as narrow as the cache
    state_features: int = 0  # of a recurrent state's row; equal where identities are


class Backend(ABC):
    """Register a subclass under the `slotserve.backends` entry-point group.

    Its module must import without the vendor's libraries, so that `probe` can say what is missing.
    """

    Options: ClassVar[type[BackendOptions]] = BackendOptions
    default_speculation: ClassVar[Speculation | None] = None  # where the operator names none
    # The fields of `LoadConfig` that it honours. Any other that is set is refused before the backend sees it.
    honours: ClassVar[frozenset[str]] = _FIRST_SETTINGS
    batches_for_itself: ClassVar[bool] = False  # it will give no `cache_groups`, so refuse early what needs them
    reads_gguf: ClassVar[bool] = False  # whether a model's path, or a draft model's, may be a GGUF file

    def __init__(self, options: BackendOptions | None = None) -> None:
        self.options = self.Options() if options is None else options

    @classmethod
    @abstractmethod
    def probe(cls) -> Probe:
        """Look for the device and libraries, cheaply and without importing a framework."""

    async def check_config(self, config: LoadConfig) -> None:  # noqa: B027
        """Raise `StartupError` for what `load` would refuse, as far as the device and the JSON files tell.

        Called before weights are downloaded, to spare the download. With none to come it is not called.
        """

    @abstractmethod
    async def load(self, config: LoadConfig) -> Limits:
        """Load the model, off the event loop. Raise `StartupError` for whatever cannot be honoured."""

    @abstractmethod
    async def step(self, batch: Batch, slots: HostSlots) -> Sequence[SlotResult]:
        """Advance the batch, off the event loop, giving zero or more tokens per slot.

        `slots` is the same buffer at every step, and only the engine writes to it, but for tokens past a row's
        length. An exception fails the sequences of this batch; `BackendError` stops the server.
        With `Limits.steps_in_flight` above 1, calls overlap, and must take effect in the order in which they began.
        """

    async def set_adapters(self, adapters: Mapping[int, Path]) -> None:
        """With `dynamic_adapters`: make these the loaded adapters, by number, or raise `StartupError`."""
        raise StartupError("this backend cannot load adapters while it serves")

    async def encode_image(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        """With `Capability.IMAGES`: `ImageSpan.embeddings` for one view, of `[height, width, 3]`. Steps must go on."""
        raise NotImplementedError

    def read_blocks(self, group: int, blocks: Ints) -> "asyncio.Future[Rows]":
        """With `Limits.cache_identity`: a copy of the blocks' tokens, in the order given, in the form of `kv.py`.

        It is `[len(blocks) * block_size, cache_features[group]]`, C-contiguous, in `Limits.cache_dtype`. Rows that
        the blocks' owner has not written hold what earlier sequences left, so cut them off before they go anywhere.

        This and the three calls below are queued by the call itself, and not by awaiting its result. They take effect
        in order: after every such call and every `step` that has begun, in flight or not, and before any that begins
        later. So a block may be given away as soon as its read is queued, and used as soon as its write is. One that is
        cancelled happens either whole or not at all. Steps wait behind them, so move a long prefix in pieces.
        """
        raise NotImplementedError

    def write_blocks(self, group: int, blocks: Ints, rows: Rows) -> "asyncio.Future[None]":
        """Fill distinct blocks with rows of the shape that `read_blocks` gives, in any of `kv.KV_DTYPES`.

        They are rounded to the cache's dtype, so what was read from this backend comes back bit for bit. Pad with
        zeros where no token attends. `rows` may be read-only, and must not change until the future is done.
        A wrong shape, dtype or block number, or a value that is not finite, fails it with `ValueError`, unwritten.
        """
        raise NotImplementedError

    def read_states(self, states: Ints) -> "asyncio.Future[Rows]":
        """As `read_blocks`, where `Limits.states` is set: `[len(states), state_features]`, in float32."""
        raise NotImplementedError

    def write_states(self, states: Ints, rows: Rows) -> "asyncio.Future[None]":
        """As `write_blocks`. `EMPTY_STATE` is not among the states."""
        raise NotImplementedError

    async def failure(self) -> None:
        """Awaited from `load` to `close`. Raise `BackendError` for a failure that comes even when no step runs."""
        await asyncio.Event().wait()

    def follow(self, config: LoadConfig, seat: RankInfo) -> NoReturn:
        """Called instead of `load` on torchrun's ranks other than 0. End the process when rank 0 ends."""
        raise StartupError("this backend does not run under torchrun; torch and ascend do")

    def release(self, slot: int) -> None:  # noqa: B027
        """The sequence in `slot` has ended or was aborted. No step in flight holds it. Must not block."""

    async def close(self) -> None:  # noqa: B027
        """Free the device. Also called after a `load` that failed."""

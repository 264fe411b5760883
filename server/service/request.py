"""A request and its reply, in no API's terms."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...sampling import InvalidParameterError, SamplingParams, TokenLogprobs
from ..engine.beams import MAX_WIDTH
from ..text.chat import Conversation
from ..text.grammars import OutputFormat, ToolUse
from ..text.infill import Infill
from ..text.pairs import Pair
from ..text.reply_parser import Piece
from .resumption import Progress, new_nonce

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_CHOICES = 128  # prompts times n
MAX_EMBEDDED = 2048

_FOR_BEAMS = ("max_tokens", "min_tokens", "ignore_eos", "stop_token_ids", "logprobs", "seed")

Input = Conversation | Infill | Pair | str | Sequence[int]


class ImagePart(NamedTuple):
    url: str
    note: str = ""  # in a tool's result, what stands for it if the model has no vision


@dataclass(frozen=True, kw_only=True)
class Request:
    inputs: Sequence[Input]
    input_field: str  # what the API calls them, for error messages
    sampling: dict[str, Any]  # the fields of SamplingParams that the caller set
    images: Sequence["Image"] = ()  # in RGB, for the one conversation among the inputs; see `image_mark`
    image_parts: Sequence[ImagePart] = ()  # as an API gives them; the model reads these into `images`
    default_max_tokens: int | None = None  # None: the model's default, or else all the room that is left
    clamps_max_tokens: bool = False  # a max_tokens that does not fit is cut to the room left, and not refused
    model: str | None = None  # may name an adapter
    embed: bool = False  # each input gives a vector
    classify: bool = False  # and that vector is the labels' logits
    truncate: int | None = None  # cut each prompt to this many tokens, or with -1 to the context
    keeps_end: bool = False  # truncating cuts off a prompt's start
    length_penalty: float | None = None  # set for a beam search, whose width is n
    n: int = 1
    stops: Sequence[str] = ()
    include_stop: bool = False
    echo: bool = False
    add_special_tokens: bool = True
    skip_special_tokens: bool = True
    priority: int = 0
    caller: str = ""
    size: int = (
        0  # its bytes, or its images' pixels if those are more; long requests are prepared apart from short ones
    )
    cache_salt: str = ""
    output_format: OutputFormat | None = None
    tool_use: ToolUse = field(default_factory=ToolUse)
    allowed_token_ids: Sequence[int] = ()
    bad_words: Sequence[str] = ()
    thinking_budget: int | None = None  # in tokens
    budget_is_a_target: bool = False  # so a backend that cannot enforce it may still answer
    prompt_logprobs: int | None = None  # alternatives for each prompt token, reported apart from any echo
    return_token_ids: bool = False
    nonce: str = field(default_factory=new_nonce)  # its calls' ids follow from it
    progress: Mapping[int, Progress] = field(default_factory=dict)  # of the choices that began on another worker

    def __post_init__(self) -> None:
        if not self.inputs:
            raise InvalidParameterError(self.input_field, f"{self.input_field} must not be empty")
        most = MAX_EMBEDDED if self.embed else MAX_CHOICES
        if not 1 <= self.n * len(self.inputs) <= most:
            raise InvalidParameterError(
                "n" if self.n != 1 else self.input_field,
                f"a request takes 1 to {most} choices; this has n={self.n} for {len(self.inputs)} prompt(s)",
            )
        if self.sampling.get("ignore_eos") and self.has_grammar:
            raise InvalidParameterError("ignore_eos", "ignore_eos cannot go with a grammar, which decides where to end")
        if "" in self.stops:
            raise InvalidParameterError("stop", "stop must not hold an empty string")
        if self.length_penalty is not None:
            self._check_beams(self.length_penalty)

    @property
    def is_beam_search(self) -> bool:
        return self.length_penalty is not None

    @property
    def logprobs(self) -> int | None:
        """How many alternatives the backend must give. It has one count for the prompt and the output."""
        counts = (self.sampling.get("logprobs"), self.prompt_logprobs)
        return max((count for count in counts if count is not None), default=None)

    @property
    def has_grammar(self) -> bool:
        return self.output_format is not None or self.tool_use.is_enforced

    @property
    def grammar_field(self) -> str:
        """The field that asks for a grammar, if any does."""
        if self.output_format is not None:
            return self.output_format.field
        return "tool_choice" if self.tool_use.required else "tools"

    def _check_beams(self, length_penalty: float) -> None:
        """Refuse what a beam search cannot honour: it ranks by the model's raw logprobs, and ends only at tokens."""
        plain = SamplingParams()
        unfit = {name: value != getattr(plain, name) for name, value in self.sampling.items() if name not in _FOR_BEAMS}
        unfit |= {
            "temperature": self.sampling.get("temperature", 0) not in (0, 1),
            "top_k": self.sampling.get("top_k", 0) > 0,
            "max_tokens": self.sampling.get("max_tokens") == 0,
            "stop": bool(self.stops),
            "allowed_token_ids": bool(self.allowed_token_ids),
            "bad_words": bool(self.bad_words),
            "thinking_token_budget": self.thinking_budget is not None,
            self.grammar_field: self.has_grammar,
        }
        if self.prompt_logprobs is not None:
            unfit["prompt_logprobs"] = True
        if name := next((name for name, is_unfit in unfit.items() if is_unfit), None):
            raise InvalidParameterError(name, f"this value of {name} cannot go with use_beam_search")
        if self.n > MAX_WIDTH or not -10 <= length_penalty <= 10:
            name = "n" if self.n > MAX_WIDTH else "length_penalty"
            raise InvalidParameterError(
                name, f"beam search takes n up to {MAX_WIDTH}, and length_penalty from -10 to 10"
            )


class ScoredToken(NamedTuple):
    id: int
    text: str  # what it added to the choice's text
    offset: int  # of that, in characters
    logprobs: TokenLogprobs | None  # None for a prompt's first token


class ScoredPrompt(NamedTuple):
    tokens: Sequence[int]
    logprobs: Sequence[TokenLogprobs]  # from the second token on


@dataclass(slots=True)
class Delta:
    """More of one choice."""

    index: int
    text: str = ""
    scored: Sequence[ScoredToken] = ()
    finish_reason: str | None = None
    stop_string: str | None = None
    cumulative_logprob: float | None = None
    vector: NDArray[np.float32] | None = None
    parsed: list[Piece] | None = None  # where the reply can hold reasoning or tool calls
    # Where the request asks for them. The prompt's come in a choice's first delta.
    token_ids: list[int] | None = None
    prompt_token_ids: Sequence[int] | None = None
    prompt_logprobs: ScoredPrompt | None = None

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing to tell yet, as when a token is held back because it may begin a stop string."""
        said = self.text if self.parsed is None else self.parsed
        return not (said or self.scored or self.finish_reason or self.token_ids or self.prompt_token_ids)

    @property
    def pieces(self) -> list[Piece]:
        """The text, split into reasoning, plain text and tool calls."""
        if self.parsed is None:
            return [Piece("text", self.text)] if self.text else []
        return self.parsed


@dataclass(slots=True)
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0


@dataclass(frozen=True)
class Generation:
    """A whole reply."""

    choices: list[Delta]  # `n` for each prompt, in order
    usage: Usage

    @property
    def text(self) -> str:
        """The first choice's text."""
        return self.choices[0].text


def joined(deltas: Sequence[Delta]) -> Delta:
    """Consecutive deltas as one, without their scored tokens."""
    last = deltas[-1]
    return Delta(
        last.index,
        text="".join(delta.text for delta in deltas),
        finish_reason=last.finish_reason,
        stop_string=last.stop_string,
        cumulative_logprob=last.cumulative_logprob,
        vector=last.vector,
        parsed=None if last.parsed is None else merged(piece for delta in deltas for piece in delta.pieces),
        token_ids=None if last.token_ids is None else [token for delta in deltas for token in delta.token_ids or ()],
        prompt_token_ids=deltas[0].prompt_token_ids,
        prompt_logprobs=deltas[0].prompt_logprobs,
    )


def merged(pieces: Iterable[Piece]) -> list[Piece]:
    """The pieces, with neighbours of one kind joined."""
    result: list[Piece] = []
    for kind, run in groupby(pieces, key=lambda piece: piece.kind):
        alike = list(run)
        result += alike if kind == "call" else [Piece(kind, "".join(piece.text for piece in alike))]
    return result

"""What a request may ask of the sampler, checked once."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

GREEDY_BELOW = 1e-5
MAX_LOGPROBS = 20
MAX_LOGIT_BIASES = 1024
MAX_STOP_IDS = 256

_RANGES: dict[str, tuple[float, float]] = {
    "temperature": (0, 1e6),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (1e-6, 1e6),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
    "logprobs": (0, MAX_LOGPROBS),
    "seed": (-(2**63), 2**64 - 1),
}


class InvalidParameterError(ValueError):
    """A value that the caller must change. `param` names its field."""

    def __init__(self, param: str | None, message: str) -> None:
        super().__init__(message)
        self.param = param


@dataclass(frozen=True, slots=True, kw_only=True)
class SamplingParams:
    max_tokens: int = 16
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0  # 0 and -1 keep every token
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop_token_ids: frozenset[int] = frozenset()
    ignore_eos: bool = False
    seed: int | None = None
    logprobs: int | None = None  # how many alternatives to report; None reports nothing
    prompt_logprobs: bool = False
    temp_scaled_logprobs: bool = False
    top_p_normalized_logprobs: bool = False

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            _require(value is None or low <= value <= high, name, f"must be between {low} and {high}, got {value}")
        _require(self.top_k >= -1, "top_k", f"must be -1, 0 or a positive count, got {self.top_k}")
        _require(self.max_tokens >= 0, "max_tokens", f"must not be negative, got {self.max_tokens}")
        _require(
            0 <= self.min_tokens <= self.max_tokens,
            "min_tokens",
            f"must be between 0 and max_tokens ({self.max_tokens}), got {self.min_tokens}",
        )
        _require(len(self.logit_bias) <= MAX_LOGIT_BIASES, "logit_bias", f"takes at most {MAX_LOGIT_BIASES} entries")
        _require(
            all(-100 <= bias <= 100 for bias in self.logit_bias.values()),
            "logit_bias",
            "values must be between -100 and 100",
        )
        _require(len(self.stop_token_ids) <= MAX_STOP_IDS, "stop_token_ids", f"takes at most {MAX_STOP_IDS} ids")
        _require(self.logprobs is not None or not self.prompt_logprobs, "prompt_logprobs", "needs logprobs")

    def check_vocabulary(self, vocab_size: int) -> None:
        check_token_ids("logit_bias", self.logit_bias, vocab_size)
        check_token_ids("stop_token_ids", self.stop_token_ids, vocab_size)

    def stop_ids(self, end_ids: frozenset[int]) -> frozenset[int]:
        """Every id that ends the sequence, given the model's own."""
        return self.stop_token_ids if self.ignore_eos else self.stop_token_ids | end_ids


def check_token_ids(param: str, ids: Iterable[int], vocab_size: int) -> None:
    stray = next((token for token in ids if not 0 <= token < vocab_size), None)
    _require(stray is None, param, f"holds token id {stray}, outside the vocabulary (0 to {vocab_size - 1})")


def _require(holds: bool, param: str, problem: str) -> None:
    if not holds:
        raise InvalidParameterError(param, f"{param} {problem}")

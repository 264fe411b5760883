"""What the model tells `Ops` of an attention, a router or a set of experts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ..checkpoint import Matrix, Weight

Tensor = Any  # `[tokens, features]`, in the backend's own type
Function = Callable[[Tensor], Tensor]
Activation = Literal["silu", "gelu_tanh", "gelu", "sigmoid", "tanh"]


class Window(NamedTuple):
    """What a layer attends to. Layers with equal windows form a cache group, which has one block table."""

    size: int | None = None  # a token sees this many tokens, itself included; None for all
    sink_tokens: int = 0  # and this many at the start


class ClampedSwiglu(NamedTuple):
    """gpt-oss's: `gate * sigmoid(alpha * gate) * (up + 1)`, with the gate at most `limit`, and up within it."""

    limit: float
    alpha: float


Gating = Activation | ClampedSwiglu | Literal["squared_relu"]  # what stands between an MLP's two matrices


def is_gated(activation: Gating) -> bool:
    """Whether the first matrix gives a gate's features, and then as many others."""
    return activation != "squared_relu"


@dataclass(frozen=True, kw_only=True)
class Routing:
    """A token goes to the experts with the highest scores, which are also their shares."""

    experts: int
    per_token: int
    normalise: bool  # whether the chosen experts' shares are rescaled to sum to 1
    scores: Literal["softmax", "sigmoid"] = "softmax"  # of the logits
    groups: int = 1  # equal runs of experts, ranked by the sum of their two highest scores
    kept_groups: int = 1  # the best few, which a token chooses among


class ExpertWeights(NamedTuple):
    gate_up: Weight  # [experts, 2 * inner, hidden], or with no gate [experts, inner, hidden]
    down: Weight  # [experts, hidden, inner]
    held: range  # their numbers, which under expert parallelism are only some of the router's
    biases: tuple[Weight, ...] = ()  # none, or those of both matrices, each [experts, outputs]


class QuantizedExperts(NamedTuple):
    """As `ExpertWeights`, with a matrix for each expert. Their formats may differ, and some may be plain."""

    gate_up: Sequence[Matrix]
    down: Sequence[Matrix]
    held: range
    biases: tuple[Weight, ...] = ()

    def products(self, linear: Callable[[Any, Any], Function]) -> tuple[list[Function], list[Function]]:
        """What `linear` makes of each expert's first matrix and its bias, and of each one's second."""
        biases = self.biases or ([None] * len(self.held),) * 2
        return list(map(linear, self.gate_up, biases[0])), list(map(linear, self.down, biases[1]))


class RotaryShape(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int

    @property
    def widths(self) -> tuple[int, int]:
        """Of the queries and the keys."""
        return self.heads * self.head_size, self.kv_heads * self.head_size


@dataclass(frozen=True, kw_only=True)
class AttentionShape:
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None  # a token sees this many tokens, itself included; if not `causal`, as many in each direction
    group: int  # which of the batch's block tables this layer reads
    sink_tokens: int = 0  # the first tokens of a sequence, which stay visible behind the window
    causal: bool = True  # False for an encoder, whose sequences each come whole in one step
    value_size: int | None = None  # if set, a key's last features are also its value, and only keys are cached
    soft_cap: float | None = None  # scores become `soft_cap * tanh(score / soft_cap)`
    sink_logits: tuple[float, ...] = ()  # learned sinks: for each head, one more score, of a key whose value is zero
    # For each head, what is added to a score where the key lies -n to n places after the query. The ends hold beyond.
    offset_biases: tuple[tuple[float, ...], ...] = ()  # not with a soft cap or sinks
    is_shared: bool = False  # later layers attend to this cache too, and bring no keys
    fp8_cache: bool = False  # keys and values are stored in E4M3; set by the `Ops` that can

    @property
    def output_size(self) -> int:
        """Of one head's result."""
        return self.value_size or self.head_size

    @property
    def cached_features(self) -> int:
        """For each token."""
        return self.kv_heads * self.head_size * (1 if self.value_size else 2)

    @property
    def extras(self) -> list[str]:
        """The names of its options that change the arithmetic, which a vendor's operator may lack."""
        options = {"latent attention": self.value_size, "a soft cap": self.soft_cap, "learned sinks": self.sink_logits}
        both_ways = {"a two-sided window": self.window and not self.causal, "position biases": self.offset_biases}
        return [name for name, value in (options | both_ways).items() if value]

    @property
    def is_plain(self) -> bool:
        """Causal over the whole context, which is all that some fused operators can do."""
        return self.causal and self.window is None

    def sees(self, query_positions: Any, key_positions: Any, last_seen: Any = None) -> Any:
        """Which keys each query attends to, for any framework's integer arrays. See `Batch.last_seen`."""
        behind = query_positions - key_positions
        if not self.causal:
            return behind == behind if self.window is None else (behind < self.window) & (behind > -self.window)
        reached = behind >= 0 if last_seen is None else key_positions <= last_seen
        if self.window is None:
            return reached
        return reached & ((behind < self.window) | (key_positions < self.sink_tokens))

    def bias_columns(self, query_positions: Any, key_positions: Any) -> Any:
        """Where each query's score of each key finds its term in `offset_biases`."""
        reach = len(self.offset_biases[0]) // 2
        return (key_positions - query_positions).clip(-reach, reach) + reach

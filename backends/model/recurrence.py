"""Ops that carry a state of fixed size from each token to the next, where attention keeps every token.

An op owns a table of states. In a step each sequence reads one, `Batch.state_sources`, and leaves what its last token
makes of it in `Batch.state_targets`. States are float32 whatever the model's dtype, and so is the arithmetic on them.
"""

from typing import Any, NamedTuple, Protocol

from ..checkpoint import Weight

MAX_TAPS = 32  # of a convolution
L2_EPS = 1e-6  # added to the sum of squares, where the delta rule normalises a query or a key


class Convolution(NamedTuple):
    """Causal, and of each channel alone. Its state is the last `taps - 1` inputs."""

    weight: Weight  # [taps, channels]; the last tap meets the token itself
    bias: Weight  # [channels]
    silu: bool  # whether the result passes through SiLU

    @property
    def state_size(self) -> int:
        return int(self.weight[1:].size)


class ScanShape(NamedTuple):
    """Each head's state is `[key_size, value_size]`. Neighbouring heads share a query and a key."""

    key_heads: int
    heads: int
    key_size: int
    value_size: int

    @property
    def state_size(self) -> int:
        return self.heads * self.key_size * self.value_size


class Decay(NamedTuple):
    """A token's time step is `softplus(input + bias)`, and it first multiplies the state by `exp(-rate * step)`."""

    rates: Weight  # [heads]
    bias: Weight  # [heads]


class DeltaRule(NamedTuple):
    """The gated delta rule. Takes queries, keys, values, time steps and strengths; the last two have one for each head.

    Queries and keys are scaled to length 1, and queries then by `key_size ** -0.5`. For each token, after the decay:

        state += outer(key, sigmoid(strength) * (value - key @ state))
        output = query @ state
    """

    shape: ScanShape
    decay: Decay

    @property
    def state_size(self) -> int:
        return self.shape.state_size


class SelectiveScan(NamedTuple):
    """Mamba2's scan. Takes queries, keys, values and time steps, which the paper calls C, B, x and delta.

    For each token, after the decay:

        state += outer(key, step * value)
        output = query @ state + skip * value
    """

    shape: ScanShape
    decay: Decay
    skip: Weight  # [heads]
    step_limits: tuple[float, float]  # time steps are clamped to these

    @property
    def state_size(self) -> int:
        return self.shape.state_size


RecurrenceSpec = Convolution | DeltaRule | SelectiveScan


class Recurrence(Protocol):
    """One layer's convolution or scan, with its states. They can move if it is also a `Store`."""

    @property
    def state_bytes(self) -> int: ...

    def allocate(self, states: int) -> None:
        """Make the table, dropping any earlier one. `EMPTY_STATE`, its first row, is zeros."""

    def __call__(self, step: Any, *inputs: Any) -> Any:
        """Gives a row for each token. The inputs are left as they are."""

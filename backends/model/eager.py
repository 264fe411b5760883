"""What the frameworks that compute as they are called have in common: NumPy, torch and Paddle."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ..checkpoint import Weight
from .ops import Activation, Experts, ExpertWeights, Function, Ops, QuantizedExperts, Router, Routing, Tensor


class Choices(NamedTuple):
    """The router's result. Both are `[tokens, per_token]`."""

    experts: Tensor
    shares: Tensor  # float32


class WeightMover(Protocol):
    """Streams weights from host memory."""

    def pin(self, weight: Weight) -> Any:
        """In the model's dtype, in host memory that the device can read by itself."""

    def fetch(self, pinned: Sequence[Any]) -> Callable[[], Sequence[Tensor]]:
        """Start copying to the device. Call the result just before the copies are needed."""


class EagerOps(Ops):
    """Writes arithmetic, routing and the dispatch to experts once, in terms of a few primitives."""

    @abstractmethod
    def weight(self, weight: Weight) -> Tensor:
        """On the device, in the model's dtype."""

    @abstractmethod
    def product(self, matrix: Tensor, bias: Tensor | None = None) -> Function:
        """As `linear`, for weights that are on the device. It is cheap enough to call in a step."""

    def resident_product(self, matrix: Tensor, bias: Tensor | None = None) -> Function:
        """As `product`, for weights that stay, and so may be worth converting to another layout."""
        return self.product(matrix, bias)

    @abstractmethod
    def softmax(self, tensor: Tensor) -> Tensor:
        """Of each row, in float32."""

    @abstractmethod
    def top_columns(self, tensor: Tensor, count: int) -> Tensor:
        """Where each row has its largest values."""

    @abstractmethod
    def take_columns(self, tensor: Tensor, columns: Tensor) -> Tensor:
        """Each row's values at its own `columns`."""

    @abstractmethod
    def concatenate(self, tensors: list[Tensor]) -> Tensor: ...

    @abstractmethod
    def zeros_like(self, tensor: Tensor) -> Tensor: ...

    @abstractmethod
    def cast(self, tensor: Tensor, like: Tensor) -> Tensor:
        """In the dtype of `like`."""

    @abstractmethod
    def to_host(self, tensor: Tensor) -> NDArray[Any]:
        """Waits for the device."""

    def weight_mover(self) -> WeightMover | None:
        """None where weights cannot be streamed."""
        return None

    def linear(self, weight: Weight, bias: Weight | None = None) -> Function:
        return self.resident_product(self.weight(weight), None if bias is None else self.weight(bias))

    def router(self, routing: Routing) -> Router:
        def route(logits: Tensor) -> Choices:
            experts = self.top_columns(logits, routing.per_token)
            shares = self.take_columns(self.softmax(logits), experts)
            return Choices(experts, shares / shares.sum(1)[:, None] if routing.normalise else shares)

        return route

    def experts(self, weights: ExpertWeights, activation: Activation) -> Experts:
        gate_ups = [self.resident_product(matrix) for matrix in self.weight(weights.gate_up)]
        downs = [self.resident_product(matrix) for matrix in self.weight(weights.down)]
        return self._one_by_one(gate_ups, self.gate(activation, weights.down.shape[2]), downs, weights.held)

    def packed_experts(self, weights: QuantizedExperts, activation: Activation) -> Experts:
        """As `quantized_experts`, by a `quantized_linear` for each matrix. The host groups the tokens."""
        gate_ups, downs = ([self.quantized_linear(each) for each in stack] for stack in (weights.gate_up, weights.down))
        return self._one_by_one(gate_ups, self.gate(activation, weights.down[0].shape[1]), downs, weights.held)

    def _one_by_one(self, gate_ups: list[Function], gate: Function, downs: list[Function], held: range) -> Experts:
        def mlp(index: int, rows: Tensor) -> Tensor:
            return downs[index](gate(gate_ups[index](rows)))

        return lambda hidden, choices: self.dispatch(hidden, choices, held, mlp)

    def dispatch(self, hidden: Tensor, choices: Choices, held: range, mlp: Callable[[int, Tensor], Tensor]) -> Tensor:
        """Runs each of the `held` experts once, on the tokens that chose it. `mlp` counts them from 0."""
        chosen = self.to_host(choices.experts)  # the host must know how many rows each expert takes
        tokens, per_token = chosen.shape
        # A pair is a token and one of its experts. Sorted by expert, each expert's pairs lie together.
        pairs = np.argsort(chosen.ravel(), kind="stable").astype(np.int32)
        edges = np.searchsorted(chosen.ravel()[pairs], range(held.start, held.stop + 1))
        pairs = pairs[edges[0] : edges[-1]]
        if not len(pairs):
            return self.zeros_like(hidden)
        inputs, edges = self.select(hidden, pairs // per_token), (edges - edges[0]).tolist()
        outputs = [mlp(i, inputs[edges[i] : edges[i + 1]]) for i in range(len(held)) if edges[i] < edges[i + 1]]
        shares = self.select(choices.shares.reshape([-1, 1]), pairs)
        terms = self.cast(self.concatenate(outputs), shares) * shares
        # Each token now gathers its terms. A pair whose expert is not held reads an extra row of zeros.
        rows = np.full(tokens * per_token, len(pairs), np.int32)
        rows[pairs] = np.arange(len(pairs))
        if len(pairs) < len(rows):
            terms = self.concatenate([terms, self.zeros_like(terms[:1])])
        in_expert_order = np.sort(rows.reshape(tokens, per_token)).ravel()
        return self.cast(self.select(terms, in_expert_order).reshape([tokens, per_token, -1]).sum(1), hidden)

    def scale(self, tensor: Tensor, factor: float) -> Tensor:
        return tensor * factor

    def multiply(self, left: Tensor, right: Tensor) -> Tensor:
        return left * right

    def add(self, left: Tensor, right: Tensor) -> Tensor:
        return left + right

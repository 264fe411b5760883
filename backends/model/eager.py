"""What the frameworks that compute as they are called have in common: NumPy, torch and Paddle."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ..checkpoint import Matrix, Weight
from .operands import AttentionShape, ExpertWeights, Function, Gating, QuantizedExperts, Routing, Tensor
from .ops import Experts, Ops, Router


class Choices(NamedTuple):
    """The router's result. Both are `[tokens, per_token]`."""

    experts: Tensor
    shares: Tensor  # float32


class Movable(NamedTuple):
    """A function of packed weights that are in host memory."""

    pinned: Sequence[Any]  # as `WeightMover.fetch` takes them
    assemble: Callable[[Sequence[Tensor]], Any]  # gives the function, from their copies on the device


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
    def constant(self, array: NDArray[Any]) -> Tensor:
        """On the device, in its own dtype."""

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
    def concatenate(self, tensors: list[Tensor], axis: int = 0) -> Tensor: ...

    @abstractmethod
    def transposed(self, tensor: Tensor) -> Tensor:
        """With the first two of its three axes swapped."""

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

    def movable_linear(self, matrix: Matrix, bias: Weight | None) -> Movable | None:
        """`quantized_linear` for weights that are streamed. With None, they are widened in host memory."""
        return None

    def movable_experts(self, weights: QuantizedExperts, activation: Gating) -> Movable | None:
        """Likewise."""
        return None

    def linear(self, weight: Weight, bias: Weight | None = None) -> Function:
        return self.resident_product(self.weight(weight), None if bias is None else self.weight(bias))

    def head_linear(self, weights: Weight) -> Function:
        heads, outputs, inputs = weights.shape
        matrices = self.weight(weights.transpose(0, 2, 1).copy())

        def multiply(tensor: Tensor) -> Tensor:
            by_head = self.transposed(tensor.reshape([-1, heads, inputs]))
            return self.transposed(by_head @ matrices).reshape([-1, heads * outputs])

        return multiply

    def join_heads(self, tensors: Sequence[Tensor], heads: int) -> Tensor:
        rows = tensors[0].shape[0]
        return self.concatenate([tensor.reshape([rows, heads, -1]) for tensor in tensors], 2).reshape([rows, -1])

    def float32_linear(self, weight: Weight, bias: Weight | None = None) -> Function:
        matrix = self.constant(weight.astype(np.float32))
        product = self.product(matrix, None if bias is None else self.constant(bias.astype(np.float32)))
        return lambda tensor: product(self.cast(tensor, matrix))

    def router(self, routing: Routing, bias: Weight | None = None, scales: Weight | None = None) -> Router:
        offsets = self.constant(np.zeros(routing.experts, np.float32) if bias is None else bias)
        factors = None if scales is None else self.constant(scales)
        choose = self._chooser(routing)

        def route(logits: Tensor) -> Choices:
            is_softmax = routing.scores == "softmax"
            scores = self.softmax(logits) if is_softmax else self.activate(self.cast(logits, offsets), "sigmoid")
            # Where they give the same order, logits are the better guide: scores can round to the same value.
            experts = choose(logits if bias is None and routing.groups == 1 else scores + offsets)
            chosen = self.take_columns(scores, experts)
            shares = chosen if factors is None else self.take_columns(scores * factors, experts)
            return Choices(experts, shares / (chosen.sum(1)[:, None] + 1e-20) if routing.normalise else shares)

        return route

    def _chooser(self, routing: Routing) -> Function:
        """From how each expert ranks to the chosen ones' numbers."""
        if routing.groups == 1:
            return lambda ranks: self.top_columns(ranks, routing.per_token)
        size = routing.experts // routing.groups
        members = self.constant(np.arange(size, dtype=np.int64))

        def choose(ranks: Tensor) -> Tensor:
            groups = ranks.reshape([-1, size])
            merits = self.take_columns(groups, self.top_columns(groups, 2)).sum(1).reshape([-1, routing.groups])
            kept = self.top_columns(merits, routing.kept_groups)
            candidates = (kept[:, :, None] * size + members).reshape([-1, routing.kept_groups * size])
            best = self.top_columns(self.take_columns(ranks, candidates), routing.per_token)
            return self.take_columns(candidates, best)

        return choose

    def experts(self, weights: ExpertWeights, activation: Gating) -> Experts:
        gate_up, down = self.weight(weights.gate_up), self.weight(weights.down)
        placed = QuantizedExperts(list(gate_up), list(down), weights.held, tuple(map(self.weight, weights.biases)))
        return self._one_by_one(placed, self.resident_product, activation)

    def packed_experts(self, weights: QuantizedExperts, activation: Gating) -> Experts:
        """As `quantized_experts`, by a `quantized_linear` for each matrix. The host groups the tokens."""
        return self._one_by_one(weights, self.quantized_linear, activation)

    def _one_by_one(
        self, weights: QuantizedExperts, linear: Callable[[Any, Any], Function], activation: Gating
    ) -> Experts:
        gate, held = self.gate(activation, weights.down[0].shape[1]), weights.held
        gate_ups, downs = weights.products(linear)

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

    def clamp(self, tensor: Tensor, low: float, high: float) -> Tensor:
        return tensor.clip(low if low > -np.inf else None, high if high < np.inf else None)

    def scale(self, tensor: Tensor, factor: float) -> Tensor:
        return tensor * factor

    def scale_features(self, factors: Weight) -> Function:
        row = self.weight(factors)
        return lambda tensor: tensor * row

    def multiply(self, left: Tensor, right: Tensor) -> Tensor:
        return left * right

    def add(self, left: Tensor, right: Tensor) -> Tensor:
        return left + right

    def upload(self, array: Weight) -> Tensor:
        return self.weight(array)

    def download(self, tensor: Tensor) -> Weight:
        return self.to_host(self.cast(tensor, self.constant(np.zeros(1, np.float32))))

    def wait_for(self, tensor: Tensor) -> None:
        self.download(tensor[:1])

    def join_rows(self, tensor: Tensor, count: int) -> Tensor:
        return tensor.reshape([tensor.shape[0] // count, -1])

    def turn(self, queries: Tensor, keys: Tensor, angles: Tensor, head_size: int) -> tuple[Tensor, Tensor]:
        rows, pairs = angles.shape[0], angles.shape[1] // 2
        cos, sin = angles[:, None, :pairs], angles[:, None, pairs:]

        def turned(tensor: Tensor) -> Tensor:
            heads = tensor.reshape([rows, -1, head_size])
            first, second = heads[:, :, :pairs], heads[:, :, pairs : 2 * pairs]
            rest = [heads[:, :, 2 * pairs :]] if 2 * pairs < head_size else []
            parts = [first * cos - second * sin, second * cos + first * sin, *rest]
            return self.concatenate(parts, 2).reshape([rows, -1])

        return turned(queries), turned(keys)

    def full_attention(self, shape: AttentionShape, keys: Sequence[Tensor], values: Sequence[Tensor]) -> Function:
        def by_head(tensor: Tensor) -> Tensor:
            """A KV head's query heads count as further queries."""
            heads = self.transposed(tensor.reshape([tensor.shape[0], -1, shape.head_size]))
            return heads.reshape([shape.kv_heads, -1, shape.head_size])

        all_keys, all_values = (by_head(self.concatenate(list(pieces))) for pieces in (keys, values))

        def attend(queries: Tensor) -> Tensor:
            mixed = self.attend_to_all(by_head(queries), all_keys, all_values, shape.scale)
            return self.transposed(mixed.reshape([shape.heads, -1, shape.head_size])).reshape([queries.shape[0], -1])

        return attend

    @abstractmethod
    def attend_to_all(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """Tensors are `[heads, rows, head_size]`."""

"""`--gpu-weights-percent`: some layers' matrices stay in host memory, and are fetched while earlier layers run."""

import logging
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ..checkpoint import Matrix, Weight, Weights
from ..errors import StartupError
from ..model import (
    AnyLayer,
    Architecture,
    Choices,
    DecoderSpec,
    EagerOps,
    Experts,
    ExpertWeights,
    ForwardContext,
    Function,
    Gating,
    Loader,
    Movable,
    Ops,
    QuantizedExperts,
    Tensor,
    WeightMover,
)

logger = logging.getLogger(__name__)


def require_mover(architecture: Architecture, ops: Ops, backend: str) -> WeightMover:
    """Raises `StartupError` where no layer can leave the device."""
    if not isinstance(architecture, DecoderSpec):
        raise StartupError("--gpu-weights-percent applies to decoders only, and this model is an encoder")
    if not isinstance(ops, EagerOps) or (mover := ops.weight_mover()) is None:
        raise StartupError(f"the {backend} backend has no device memory for --gpu-weights-percent to save")
    return mover


class StreamingLoader(Loader):
    """Keeps a `share` of the layers on the device, spread evenly so that each gives a transfer time to finish."""

    ops: EagerOps

    def __init__(
        self, weights: Weights, ops: Ops, length: int, architecture: Architecture, share: float, mover: WeightMover
    ) -> None:
        assert isinstance(architecture, DecoderSpec)
        super().__init__(weights, ops, length, architecture.windows)
        count = len(architecture.layers)
        resident = int(count * share)
        logger.info("%d of %d layers stay on the device, and the rest are streamed", resident, count)
        self._stays = ((index + 1) * resident // count > index * resident // count for index in range(count))
        self._mover = mover
        self._ring: list[_StreamedWeights] = []
        self._building: _StreamedWeights | None = None  # None while the layer is one that stays

    def layer(self, prefix: str, build: Callable[[], AnyLayer]) -> AnyLayer:
        if next(self._stays):
            self._building = None
            return super().layer(prefix, build)
        self._building = _StreamedWeights(self._mover, self._ring)
        return partial(self._building.run, super().layer(prefix, build))

    def place_linear(self, matrix: Matrix, bias: Weight | None) -> Function:
        if self._building is None:
            return super().place_linear(matrix, bias)
        ops = self.ops
        if movable := ops.movable_linear(matrix, bias):
            return self._building.hold(movable)
        fetched = self._building.pin(ops.widen(matrix), bias)
        return lambda tensor: ops.product(*fetched())(tensor)

    def place_experts(self, weights: ExpertWeights | QuantizedExperts, activation: Gating) -> Experts:
        if self._building is None:
            return super().place_experts(weights, activation)
        ops = self.ops
        if isinstance(weights, QuantizedExperts):
            if movable := ops.movable_experts(weights, activation):
                return self._building.hold(movable)
            weights = ops.widen_experts(weights)
        held = weights.held
        fetched = self._building.pin(weights.gate_up, weights.down, *weights.biases)
        gate = ops.gate(activation, weights.down.shape[2])

        def mlp(index: int, rows: Tensor) -> Tensor:
            gate_up, down, *biases = (stack[index] for stack in fetched())
            return ops.product(down, *biases[1:])(gate(ops.product(gate_up, *biases[:1])(rows)))

        def experts(hidden: Tensor, choices: Choices) -> Tensor:
            return ops.dispatch(hidden, choices, held, mlp)

        return experts


class _StreamedWeights:
    """One layer's matrices. At most two layers' are on the device: the running one's, and the next one's."""

    def __init__(self, mover: WeightMover, ring: list["_StreamedWeights"]) -> None:
        """Joins the `ring` of streamed layers, in which the last is followed by the first."""
        self._mover = mover
        self._ring = ring
        self._place = len(ring)
        ring.append(weakref.proxy(self))  # a cycle would keep the weights once the model is dropped
        self._pinned: list[Any] = []
        self._arrival: Callable[[], Sequence[Tensor]] | None = None
        self._fetched: Sequence[Tensor] = ()

    def pin(self, *weights: Weight | None) -> Callable[[], Sequence[Tensor]]:
        """Keeps these in host memory. The result gives their copies on the device, while the layer runs."""
        return self._keep([self._mover.pin(weight) for weight in weights if weight is not None])

    def hold(self, movable: Movable) -> Callable[..., Tensor]:
        """As `pin`, but the result is the function itself."""
        fetched = self._keep(movable.pinned)
        return lambda *arguments: movable.assemble(fetched())(*arguments)

    def _keep(self, pinned: Sequence[Any]) -> Callable[[], Sequence[Tensor]]:
        first = len(self._pinned)
        self._pinned += pinned
        places = slice(first, len(self._pinned))
        return lambda: self._fetched[places]

    def run(self, layer: AnyLayer, hidden: Any, context: ForwardContext) -> Any:
        self._fetched = self._request()()
        self._arrival = None
        self._ring[(self._place + 1) % len(self._ring)]._request()
        try:
            return layer(hidden, context)
        finally:
            self._fetched = ()

    def _request(self) -> Callable[[], Sequence[Tensor]]:
        """Starts the transfer, unless it has been started."""
        self._arrival = self._arrival or self._mover.fetch(self._pinned)
        return self._arrival

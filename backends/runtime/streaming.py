"""`--gpu-weights-percent`: some layers' matrices stay in host memory, and are fetched while earlier layers run."""

import copy
import logging
from collections.abc import Callable, Sequence
from typing import Any

from ..errors import StartupError
from ..interface import LoadConfig
from ..model import Function, Ops, Step, Tensor, Weight, WeightMover
from ..model.architecture import Architecture
from ..model.decoder import Layer, LayerBuilder

logger = logging.getLogger(__name__)


def mover_for(config: LoadConfig, architecture: Architecture, ops: Ops, backend: str) -> WeightMover | None:
    """None where every layer stays on the device. Raises `StartupError` where none can leave it."""
    if config.gpu_weights_percent == 1:
        return None
    if architecture.encoder:
        raise StartupError("--gpu-weights-percent applies to decoders only, and this model is an encoder")
    if (mover := ops.weight_mover()) is None:
        raise StartupError(f"the {backend} backend has no device memory for --gpu-weights-percent to save")
    return mover


def layer_builder(config: LoadConfig, architecture: Architecture, ops: Ops, backend: str) -> LayerBuilder | None:
    if (mover := mover_for(config, architecture, ops, backend)) is None:
        return None
    count = len(architecture.layers)
    resident = int(count * config.gpu_weights_percent)
    logger.info("%d of %d layers stay on the device, and the rest are streamed", resident, count)
    ring: list[_Parcel] = []

    def build(index: int, make: Callable[[Ops], Layer]) -> Layer:
        # Resident layers are spread evenly, so that each gives a transfer time to finish.
        if (index + 1) * resident // count > index * resident // count:
            return make(ops)
        ring.append(parcel := _Parcel(mover, ring))
        streaming_ops: Any = copy.copy(ops)
        streaming_ops.linear = parcel.linear  # also reaches the experts, which `mixture` makes with `linear`
        layer = make(streaming_ops)
        layer.around = parcel.while_fetched
        return layer

    return build


class _Parcel:
    """One layer's matrices. At most two parcels are on the device: the running one, and the next."""

    def __init__(self, mover: WeightMover, ring: list["_Parcel"]) -> None:
        self._mover, self._ring, self._place = mover, ring, len(ring)
        self._pinned: list[Any] = []
        self._arrival: Callable[[], Sequence[Tensor]] | None = None
        self._fetched: Sequence[Tensor] = ()

    def linear(self, weight: Weight, bias: Weight | None = None) -> Function:
        first = len(self._pinned)
        self._pinned += [self._mover.pin(part) for part in (weight, bias) if part is not None]
        places = slice(first, len(self._pinned))
        return lambda tensor: self._mover.linear(tensor, *self._fetched[places])

    def while_fetched(self, run: Callable[[Tensor, Step], Tensor], hidden: Tensor, step: Step) -> Tensor:
        self._fetched, self._arrival = self._request()(), None
        self._ring[(self._place + 1) % len(self._ring)]._request()
        try:
            return run(hidden, step)
        finally:
            self._fetched = ()

    def _request(self) -> Callable[[], Sequence[Tensor]]:
        self._arrival = self._arrival or self._mover.fetch(self._pinned)
        return self._arrival

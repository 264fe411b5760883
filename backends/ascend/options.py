from typing import Annotated, Literal

from msgspec import Meta

from ..interface import BackendOptions


class AscendOptions(BackendOptions, frozen=True, kw_only=True):
    device: Annotated[int, Meta(ge=0)] = 0  # among the visible NPUs; a host's further ranks take the next ones
    block_size: Literal[128, 256, 384, 512] = 128
    cache_share: Annotated[float, Meta(gt=0, le=1)] | None = None  # of free memory; None leaves it to the chip
    fused: bool = True
    float32_states: bool = False  # which rules out the fused delta rule
    graphs: bool = True
    sampler: Literal["auto", "host"] = "auto"

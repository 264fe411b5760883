from typing import Annotated, Literal

from msgspec import Meta

from ..interface import BackendOptions

BLOCK_SIZE = 16


class TorchOptions(BackendOptions, frozen=True, kw_only=True):
    """None leaves the choice to the device. A switch that is set on is honoured or refused."""

    device: Annotated[str, Meta(pattern=r"^(auto|cpu|mps|cuda(:[0-9]+)?)$")] = "auto"
    cache_share: Annotated[float, Meta(gt=0, le=1)] | None = None
    kv_dtype: Literal["auto", "fp8"] = "auto"
    triton: bool | None = None
    cuda_graphs: bool | None = None
    packed_weights: bool | None = None
    fp8_products: bool | None = None

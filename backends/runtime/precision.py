"""The dtype that a model runs in, from `--dtype`, the checkpoint and what the device can compute in."""

import logging
from collections.abc import Sequence

from ..errors import StartupError
from ..model import Architecture

logger = logging.getLogger(__name__)

ALL_DTYPES = ("bfloat16", "float16", "float32")
WITHOUT_BFLOAT16 = ("float16", "float32")


def choose_precision(asked: str, model: Architecture, device: str, dtypes: Sequence[str]) -> str:
    """Chooses among the `dtypes` that `device` has, best first. Refuses any other, and warns of float16's range."""
    chosen = _automatic(model, dtypes) if asked == "auto" else asked
    if chosen not in dtypes:
        raise StartupError(f"{device} cannot run the model in {asked}; use --dtype {' or '.join(dtypes)}")
    if chosen == "float16" and model.overflows_float16:
        remedy = "prefer --dtype auto" if len(dtypes) > 1 else f"{device} has no other dtype"
        logger.warning("this model's activations can overflow float16, which fails the request; %s", remedy)
    elif chosen == "float16" and asked == "auto" and model.dtype != "float16":
        logger.warning(
            "%s runs this %s model in float16, which can overflow; `slotserve verify` tells", device, model.dtype
        )
    return chosen


def _automatic(model: Architecture, dtypes: Sequence[str]) -> str:
    if model.overflows_float16:
        return next((dtype for dtype in dtypes if dtype != "float16"), "float16")
    # A float16 checkpoint would lose three bits of each weight in bfloat16.
    if model.dtype == "float16" and dtypes[0] == "bfloat16" and "float16" in dtypes:
        return "float16"
    return dtypes[0]

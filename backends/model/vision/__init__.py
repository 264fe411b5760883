"""Vision towers, one file for each family: how a picture is cut and sized, and what makes embeddings of it."""

from collections.abc import Callable
from pathlib import Path

from ...checkpoint import Fields, read_config
from .gemma3 import Gemma3Vision
from .gemma4 import Gemma4Vision
from .idefics import Idefics
from .qwen import QwenVision
from .spec import VisionSpec

TOWERS: dict[str, Callable[[Fields, Fields], VisionSpec]] = {
    "idefics3": Idefics,
    "smolvlm": Idefics,
    "qwen3_vl": QwenVision,
    "qwen3_vl_moe": QwenVision,
    "qwen3_5": QwenVision,
    "qwen3_5_moe": QwenVision,
    "gemma3": Gemma3Vision,
    "gemma4": Gemma4Vision,
}


def read_vision(folder: Path) -> VisionSpec:
    """The tower of a model whose config has one. Raises `CheckpointError` if it cannot be served."""
    config = read_config(folder)
    if (family := config.get("model_type", str)) not in TOWERS:
        raise config.error("model_type", f"is {family!r}; images are supported for: {', '.join(TOWERS)}")
    processor = Fields.read(folder / "processor_config.json", optional=True).section("image_processor")
    return TOWERS[family](config, processor if processor.values else Fields.read(folder / "preprocessor_config.json"))

"""Gemma 3: a picture is squeezed into one square, and squares of its patches are averaged."""

import math

from PIL.Image import Resampling

from ...checkpoint import Fields
from ..families.nesting import text_config
from .parts import TowerLoader, mean_of_rows
from .siglip import Siglip
from .spec import Layout, Size, VisionSpec
from .tower import Tower


class Gemma3Vision(VisionSpec):
    def __init__(self, config: Fields, processor: Fields) -> None:
        super().__init__(processor.with_defaults(resample=Resampling.BILINEAR.value, image_mean=0.5, image_std=0.5))
        if processor.flag("do_pan_and_scan"):
            raise processor.error("do_pan_and_scan", "is not supported")
        vision = config.section("vision_config")
        self._siglip = Siglip(
            vision.with_defaults(hidden_size=768, num_attention_heads=12, image_size=224, patch_size=16)
        )
        self.token = config.count("image_token_id", config.count("image_token_index", 262_144))
        self._start = config.count("boi_token_id", config.count("boi_token_index", 255_999))
        self._end = config.count("eoi_token_id", config.count("eoi_token_index", 256_000))
        self.placeholder = (self._start,)
        self.patch_size = self._siglip.patch_size
        self.two_way_tokens = config.count("mm_tokens_per_image", 256)
        self.merge = self._siglip.side // math.isqrt(self.two_way_tokens)
        if self.merge**2 * self.two_way_tokens != self._siglip.side**2:
            raise config.error("mm_tokens_per_image", f"does not divide {self._siglip.side} patches a side evenly")
        sizes = processor.section("size")
        self._view = sizes.count("width", 224), sizes.count("height", 224)
        if {side // self.patch_size for side in self._view} != {self._siglip.side}:
            raise processor.error("size", "differs from the tower's image_size")
        self._features = text_config(config).count("hidden_size")

    def layout(self, size: Size) -> Layout:
        return Layout(("\n\n", self._start, self.token, self._end, "\n\n"), [self._view])

    def build(self, loader: TowerLoader) -> Tower:
        ops, size, count = loader.ops, self._siglip.size, self.merge**2
        prefix = loader.prefix_of("mm_soft_emb_norm.weight")
        norm = ops.norm(loader.read(f"{prefix}mm_soft_emb_norm.weight", size) + 1, self._siglip.eps)
        project = ops.exact_linear(loader.read(f"{prefix}mm_input_projection_weight", size, self._features).T.copy())
        return self._siglip.build(loader, lambda hidden: project(norm(mean_of_rows(ops, hidden, count, size))))

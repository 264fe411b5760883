"""The tower of Qwen3-VL and Qwen3.5, which takes a picture whole, at nearly its own size."""

import math
from functools import partial

import numpy as np
from PIL.Image import Resampling

from ...checkpoint import Fields
from ..families.common import rope_section
from ..families.nesting import text_config
from ..operands import Function, Tensor
from .parts import (
    Floats,
    TowerLoader,
    axial_angles,
    full_shape,
    read_depth,
    read_head_size,
    read_tower_activation,
    require_equal,
)
from .spec import Layout, Size, VisionSpec
from .tower import Places, Tower, TowerLayer, pre_norm_layer

_CLIP = {"image_mean": (0.48145466, 0.4578275, 0.40821073), "image_std": (0.26862954, 0.26130258, 0.27577711)}
_MOST_ELONGATED = 200
_EPS = 1e-6


class QwenVision(VisionSpec):
    def __init__(self, config: Fields, processor: Fields) -> None:
        super().__init__(processor.with_defaults(resample=Resampling.BICUBIC.value, **_CLIP))
        vision = config.section("vision_config").with_defaults(hidden_size=1152, num_heads=16, depth=27)
        text = text_config(config)
        is_hybrid = config.get("model_type", str).startswith("qwen3_5")
        self.token = config.count("image_token_id")
        self.placeholder = (config.count("vision_start_token_id"), self.token, config.count("vision_end_token_id"))
        self.patch_size = vision.count("patch_size", 16)
        self.merge = vision.count("spatial_merge_size", 2)
        sections = (11, 11, 10) if is_hybrid else (24, 20, 20)
        self.rope_sections = rope_section(text).get("mrope_section", tuple[int, int, int], sections)
        require_equal(processor, patch_size=self.patch_size, merge_size=self.merge)
        sizes = processor.section("size")
        self._least_pixels = processor.count("min_pixels", sizes.count("shortest_edge", 56 * 56))
        self._most_pixels = processor.count("max_pixels", sizes.count("longest_edge", 28 * 28 * 1280))

        self._features = text.count("hidden_size")
        self._size = vision.count("hidden_size")
        self._inner = vision.count("intermediate_size", 4304)
        self._frames = vision.count("temporal_patch_size", 2)
        self._depth = read_depth(vision, "depth")
        self._activation = read_tower_activation(vision)
        self._table_side = math.isqrt(vision.count("num_position_embeddings", 2304))
        self._theta = vision.section("rope_parameters").number("rope_theta", 10_000.0)
        self._taps = [] if is_hybrid else vision.get("deepstack_visual_indexes", list[int], [8, 16, 24])
        head_size = read_head_size(vision, "num_heads")
        self._shape = full_shape(self._size // head_size, head_size, head_size**-0.5)

    def layout(self, size: Size) -> Layout:
        if max(size) > _MOST_ELONGATED * min(size):
            raise ValueError(f"one side is more than {_MOST_ELONGATED} times the other")
        unit, area = self.patch_size * self.merge, math.prod(size)
        width, height = (round(side / unit) * unit for side in size)
        if width * height > self._most_pixels:
            shrink = math.sqrt(area / self._most_pixels)
            width, height = (max(math.floor(side / shrink / unit), 1) * unit for side in size)
        elif width * height < self._least_pixels:
            growth = math.sqrt(self._least_pixels / area)
            width, height = (math.ceil(side * growth / unit) * unit for side in size)
        return Layout(self.placeholder, [(width, height)])

    def build(self, loader: TowerLoader) -> Tower:
        size, patch, side = self._size, self.patch_size, self._table_side
        prefix = loader.prefix_of("patch_embed.proj.weight")
        # A picture is a film whose frames are alike, so their weights add up.
        weight = loader.read(f"{prefix}patch_embed.proj.weight", size, 3, self._frames, patch, patch).sum(axis=2)
        table = loader.read(f"{prefix}pos_embed.weight", side**2, size).reshape(side, side, size)
        layers = [self._layer(loader, f"{prefix}blocks.{index}") for index in range(self._depth)]
        loader.whole.refuse_undeclared(f"{prefix}blocks.")
        return Tower(
            ops=loader.ops,
            embed=loader.ops.exact_linear(
                weight.reshape(size, -1), loader.read(f"{prefix}patch_embed.proj.bias", size)
            ),
            positions=partial(_stretched, table),
            angles=partial(axial_angles, head_size=self._shape.head_size, theta=self._theta),
            shape=self._shape,
            layers=layers,
            merger=self._merger(loader, f"{prefix}merger", norms_patches=True),
            taps={
                layer: self._merger(loader, f"{prefix}deepstack_merger_list.{index}", norms_patches=False)
                for index, layer in enumerate(self._taps)
            },
        )

    def _layer(self, loader: TowerLoader, name: str) -> TowerLayer:
        size = self._size
        return pre_norm_layer(
            loader.ops,
            size,
            [loader.layer_norm(f"{name}.norm{number}", size, _EPS) for number in (1, 2)],
            loader.linear([f"{name}.attn.qkv"], 3 * size, size),
            loader.linear([f"{name}.attn.proj"], size, size),
            loader.mlp(f"{name}.mlp.linear_fc1", f"{name}.mlp.linear_fc2", size, self._inner, self._activation),
        )

    def _merger(self, loader: TowerLoader, name: str, *, norms_patches: bool) -> Function:
        ops, count = loader.ops, self.merge**2
        width = count * self._size
        norm = loader.layer_norm(f"{name}.norm", self._size if norms_patches else width, _EPS)
        first = loader.linear([f"{name}.linear_fc1"], width, width, exact=True)
        second = loader.linear([f"{name}.linear_fc2"], self._features, width, exact=True)

        def merge(hidden: Tensor) -> Tensor:
            joined = ops.join_rows(norm(hidden), count) if norms_patches else norm(ops.join_rows(hidden, count))
            return second(ops.activate(first(joined), "gelu"))

        return merge


def _stretched(table: Floats, places: Places, last: Places) -> Floats:
    """A square table of position embeddings, stretched bilinearly so that its corners meet the view's."""
    edge = len(table) - 1
    exact = places * edge / np.maximum(last, 1)
    (top, left), (bottom, right) = np.floor(exact).astype(int).T, np.ceil(exact).astype(int).T
    down, across = (exact % 1).astype(np.float32).T[..., None]
    upper, lower = (table[row, left] * (1 - across) + table[row, right] * across for row in (top, bottom))
    return np.asarray(upper * (1 - down) + lower * down, np.float32)

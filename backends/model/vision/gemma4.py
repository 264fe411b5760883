"""Gemma 4's tower. A picture keeps its shape, and is scaled to a budget of tokens."""

import math
from collections.abc import Sequence

import numpy as np
from PIL.Image import Resampling

from ...checkpoint import Fields
from ..families.nesting import text_config
from ..operands import Function, Tensor, Window
from .parts import (
    Order,
    TowerLoader,
    axial_angles,
    full_shape,
    mean_of_rows,
    read_depth,
    read_tower_activation,
    require_equal,
)
from .spec import Layout, Size, VisionSpec
from .tower import Tower, TowerLayer

_DEFAULTS = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16, "num_attention_heads": 12}


class Gemma4Vision(VisionSpec):
    def __init__(self, config: Fields, processor: Fields) -> None:
        defaults = {"resample": Resampling.BICUBIC.value, "do_normalize": False, "image_mean": 0.0, "image_std": 1.0}
        super().__init__(processor.with_defaults(**defaults))
        self._levels = 2 * (self._levels - 0.5)  # which the model does for itself
        vision, text = config.section("vision_config").with_defaults(**_DEFAULTS), text_config(config)
        self.token = config.count("image_token_id", 258_880)
        self._text = (config.count("boi_token_id", 255_999), self.token, config.count("eoi_token_id", 258_882))
        self.placeholder = (self.token,)
        self.stand_in = text.get("pad_token_id", int, 0)
        self.patch_size = vision.count("patch_size", 16)
        self.merge = vision.count("pooling_kernel_size", 3)
        require_equal(processor, patch_size=self.patch_size, pooling_kernel_size=self.merge)
        self._budget = processor.count("max_soft_tokens", 280)
        if text.get("use_bidirectional_attention", str, None) == "vision":
            self.two_way_tokens = self._budget

        self._features = text.count("hidden_size")
        self._size = vision.count("hidden_size")
        self._inner = vision.count("intermediate_size")
        self._depth = read_depth(vision, "num_hidden_layers")
        self._activation = read_tower_activation(vision, "hidden_activation")
        self._eps = vision.number("rms_norm_eps", 1e-6)
        self._positions = vision.count("position_embedding_size", 10_240)
        self._theta = vision.section("rope_parameters").number("rope_theta", 100.0)
        self._clips = vision.flag("use_clipped_linears")
        self._standardizes = vision.flag("standardize")
        heads, kv_heads = vision.count("num_attention_heads"), vision.count("num_key_value_heads", 12)
        self._shape = full_shape(heads, vision.count("head_dim", 64), 1.0, kv_heads)
        if self._positions < self._budget * self.merge:
            raise vision.error("position_embedding_size", "is too small for the processor's max_soft_tokens")

    def layout(self, size: Size) -> Layout:
        unit = self.patch_size * self.merge
        factor = math.sqrt(self._budget * unit**2 / math.prod(size))
        columns, rows = (math.floor(factor * side / unit) for side in size)
        if not (columns and rows):
            length = min(max(size) // min(size), self._budget)
            columns, rows = (length, 1) if size[0] >= size[1] else (1, length)
        return Layout(self._text, [(columns * unit, rows * unit)])

    def is_two_way(self, window: Window) -> bool:
        return window.size is not None

    def build(self, loader: TowerLoader) -> Tower:
        size, patch = self._size, self.patch_size
        prefix = loader.prefix_of("patch_embedder.input_proj.weight")
        weight = loader.read(f"{prefix}patch_embedder.input_proj.weight", size, 3 * patch**2)
        by_channel = weight.reshape(size, -1, 3).transpose(0, 2, 1).reshape(size, -1)
        across, down = loader.read(f"{prefix}patch_embedder.position_embedding_table", 2, self._positions, size)
        across, down = (table[: self._budget * self.merge].copy() for table in (across, down))
        layers = [self._layer(loader, f"{prefix}encoder.layers.{index}") for index in range(self._depth)]
        loader.whole.refuse_undeclared(f"{prefix}encoder.")
        return Tower(
            ops=loader.ops,
            embed=loader.ops.exact_linear(by_channel),
            positions=lambda places, _: across[places[:, 1]] + down[places[:, 0]],
            angles=lambda places: axial_angles(places[:, ::-1], self._shape.head_size, self._theta),
            shape=self._shape,
            layers=layers,
            merger=self._merger(loader, prefix),
        )

    def _layer(self, loader: TowerLoader, name: str) -> TowerLayer:
        ops, shape, size = loader.ops, self._shape, self._size
        # Each half of a head has a rope of its own. With its middle quarters swapped, the head has one.
        order = np.arange(shape.head_size).reshape(4, -1)[[0, 2, 1, 3]].ravel()

        def norm(part: str) -> Function:
            return ops.norm(loader.read(f"{name}.{part}.weight", size), self._eps)

        def turned(part: str, heads: int) -> Function:
            rows = (np.arange(heads)[:, None] * shape.head_size + order).ravel()
            project = self._linear(loader, f"{name}.self_attn.{part}_proj", len(rows), size, rows)
            weight = loader.read(f"{name}.self_attn.{part}_norm.weight", shape.head_size)
            normalise = ops.norm(weight[order], self._eps)
            return lambda tensor: normalise(project(tensor))

        queries, keys = turned("q", shape.heads), turned("k", shape.kv_heads)
        values = self._linear(loader, f"{name}.self_attn.v_proj", shape.kv_heads * shape.head_size, size)
        value_norm = ops.norm(np.ones(shape.head_size, np.float32), self._eps)
        output = self._linear(loader, f"{name}.self_attn.o_proj", size, shape.heads * shape.head_size)
        gate, up = (self._linear(loader, f"{name}.mlp.{part}_proj", self._inner, size) for part in ("gate", "up"))
        down = self._linear(loader, f"{name}.mlp.down_proj", size, self._inner)
        before_attention, after_attention = norm("input_layernorm"), norm("post_attention_layernorm")
        before_mlp, after_mlp = norm("pre_feedforward_layernorm"), norm("post_feedforward_layernorm")

        def project(hidden: Tensor) -> Sequence[Tensor]:
            inputs = before_attention(hidden)
            return queries(inputs), keys(inputs), value_norm(values(inputs))

        def finish(hidden: Tensor, mixed: Tensor) -> Tensor:
            hidden = ops.add(hidden, after_attention(output(mixed)))
            inputs = before_mlp(hidden)
            return ops.add(
                hidden, after_mlp(down(ops.multiply(ops.activate(gate(inputs), self._activation), up(inputs))))
            )

        return TowerLayer(project, finish)

    def _linear(
        self, loader: TowerLoader, name: str, outputs: int, inputs: int, order: Order = slice(None)
    ) -> Function:
        """It may have learned bounds on what goes in and what comes out."""
        ops, product = loader.ops, loader.linear([f"{name}.linear"], outputs, inputs, bias=False, order=order)
        if not self._clips:
            return product
        ingoing, outgoing = (
            [float(loader.read(f"{name}.{side}_{end}")) for end in ("min", "max")] for side in ("input", "output")
        )
        return lambda tensor: ops.clamp(product(ops.clamp(tensor, *ingoing)), *outgoing)

    def _merger(self, loader: TowerLoader, prefix: str) -> Function:
        ops, size, count = loader.ops, self._size, self.merge**2
        scale, bias = np.ones(size, np.float32), np.zeros(size, np.float32)
        if self._standardizes:
            scale, bias = (loader.read(f"{prefix}std_{name}", size) for name in ("scale", "bias"))
        # The model first multiplies by the root of the size, which can pass float16's range. The norm undoes that.
        standardize = ops.exact_linear(np.diag(scale), -bias * scale / math.sqrt(size))
        norm = ops.norm(np.ones(size, np.float32), self._eps / size)
        name = "embed_vision.embedding_projection"
        project = loader.linear(
            [loader.prefix_of(f"{name}.weight") + name], self._features, size, bias=False, exact=True
        )
        return lambda hidden: project(norm(standardize(mean_of_rows(ops, hidden, count, size))))

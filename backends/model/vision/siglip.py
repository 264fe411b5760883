"""SigLIP, the tower of SmolVLM and Gemma 3. Its views are squares of one size."""

from ...checkpoint import Fields
from ..operands import Function
from .parts import TowerLoader, full_shape, read_depth, read_head_size, read_tower_activation
from .tower import Tower, TowerLayer, pre_norm_layer


class Siglip:
    def __init__(self, config: Fields) -> None:
        """`config` has the family's defaults."""
        self.size = config.count("hidden_size")
        self.patch_size = config.count("patch_size")
        self.side = config.count("image_size") // self.patch_size  # in patches
        self.eps = config.number("layer_norm_eps", 1e-6)
        self._inner = config.count("intermediate_size", 3072)
        self._depth = read_depth(config.with_defaults(num_hidden_layers=12), "num_hidden_layers")
        self._activation = read_tower_activation(config)
        head_size = read_head_size(config, "num_attention_heads")
        self._shape = full_shape(self.size // head_size, head_size, head_size**-0.5)

    def build(self, loader: TowerLoader, merger: Function) -> Tower:
        ops, size, patch = loader.ops, self.size, self.patch_size
        prefix = loader.prefix_of("embeddings.patch_embedding.weight")
        weight = loader.read(f"{prefix}embeddings.patch_embedding.weight", size, 3, patch, patch).reshape(size, -1)
        table = loader.read(f"{prefix}embeddings.position_embedding.weight", self.side**2, size)
        norm = loader.layer_norm(f"{prefix}post_layernorm", size, self.eps)
        layers = [self._layer(loader, f"{prefix}encoder.layers.{index}") for index in range(self._depth)]
        loader.whole.refuse_undeclared(f"{prefix}encoder.")
        return Tower(
            ops=ops,
            embed=ops.exact_linear(weight, loader.read(f"{prefix}embeddings.patch_embedding.bias", size)),
            positions=lambda places, _: table[places[:, 0] * self.side + places[:, 1]],
            shape=self._shape,
            layers=layers,
            merger=lambda hidden: merger(norm(hidden)),
        )

    def _layer(self, loader: TowerLoader, name: str) -> TowerLayer:
        size = self.size
        return pre_norm_layer(
            loader.ops,
            size,
            [loader.layer_norm(f"{name}.layer_norm{number}", size, self.eps) for number in (1, 2)],
            loader.linear([f"{name}.self_attn.{part}_proj" for part in "qkv"], size, size),
            loader.linear([f"{name}.self_attn.out_proj"], size, size),
            loader.mlp(f"{name}.mlp.fc1", f"{name}.mlp.fc2", size, self._inner, self._activation),
        )

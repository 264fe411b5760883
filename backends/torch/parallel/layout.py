"""Which part of the model each rank holds, and which sizes a model allows."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from ...errors import StartupError
from ...interface import LoadConfig
from ...model.architecture import Architecture, LayerShape


@dataclass(frozen=True)
class Layout:
    """Consecutive ranks form a stage, so that the many exchanges within a layer stay on one host."""

    width: int  # ranks that share each layer
    stages: int  # runs of layers
    whole_experts: bool
    rank: int = 0

    @classmethod
    def of(cls, config: LoadConfig, rank: int = 0) -> "Layout":
        return cls(config.tensor_parallel_size, config.pipeline_parallel_size, config.expert_parallel, rank)

    @property
    def ranks(self) -> int:
        return self.width * self.stages

    @property
    def stage(self) -> int:
        return self.rank // self.width

    @property
    def column(self) -> int:
        """This rank's place within its stage."""
        return self.rank % self.width

    def share(self, count: int) -> range:
        """This rank's part of `count` things. Where there are fewer than ranks, neighbours hold the same one."""
        first = self.column * count // self.width
        return range(first, first + max(count // self.width, 1))

    def vocabulary(self, model: Architecture) -> range:
        """Few vocabularies divide evenly, so the last share may run past the end."""
        size = -(-model.vocab_size // self.width)
        return range(self.column * size, (self.column + 1) * size)

    def layers(self, model: Architecture) -> range:
        count = len(model.layers) // self.stages
        return range(self.stage * count, (self.stage + 1) * count)

    def narrowed(self, model: Architecture) -> Architecture:
        """The model as one rank computes it: fewer heads, and thinner MLPs."""

        def thinner(layer: LayerShape) -> LayerShape:
            if layer.experts is None or self.whole_experts:
                return layer
            size = layer.experts.intermediate_size // self.width
            return replace(layer, experts=replace(layer.experts, intermediate_size=size))

        return replace(
            model,
            heads=model.heads // self.width,
            kv_heads=len(self.share(model.kv_heads)),
            intermediate_size=len(self.share(model.intermediate_size)),
            layers=tuple(map(thinner, model.layers)),
        )

    def check(self, model: Architecture) -> None:
        if model.encoder:
            raise StartupError("an encoder cannot be split across devices; leave out the parallel sizes")
        if self.whole_experts and not any(layer.experts for layer in model.layers):
            raise StartupError("--enable-expert-parallel needs a mixture of experts, and this model has none")
        if self.whole_experts and self.width == 1:
            raise StartupError("--enable-expert-parallel needs a --tensor-parallel-size above 1")
        counts, depth = self._counts_to_divide(model), len(model.layers)

        def divides_layer(width: int) -> bool:
            shares_kv = model.kv_heads % width == 0 or width % model.kv_heads == 0
            return shares_kv and all(count % width == 0 for count in counts.values())

        parts = ", ".join(f"{count} {what}" for what, count in {"KV heads": model.kv_heads, **counts}.items())
        _require("--tensor-parallel-size", self.width, divides_layer, model.heads, parts)
        _require("--pipeline-parallel-size", self.stages, lambda stages: depth % stages == 0, depth, f"{depth} layers")

    def _counts_to_divide(self, model: Architecture) -> dict[str, int]:
        counts = {"heads": model.heads}
        for layer in model.layers:
            if layer.experts is None:
                counts["MLP features"] = model.intermediate_size
            elif self.whole_experts:
                counts["experts"] = layer.experts.count
            else:
                counts["features in an expert"] = layer.experts.intermediate_size
        return counts


def _require(flag: str, size: int, divides: Callable[[int], bool], most: int, parts: str) -> None:
    if not divides(size):
        sizes = ", ".join(str(other) for other in range(1, most + 1) if divides(other))
        raise StartupError(f"{flag} {size} does not divide this model ({parts}); sizes that do: {sizes}")

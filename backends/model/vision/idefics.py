"""SmolVLM and Idefics3: a picture becomes square tiles, and one more square that shows all of it."""

from itertools import product

from PIL.Image import Image, Resampling

from ...checkpoint import Fields
from ..families.nesting import text_config
from .parts import TowerLoader
from .siglip import Siglip
from .spec import Layout, Size, VisionSpec
from .tower import Tower

_AROUND = "<fake_token_around_image>"
_LONGEST_EDGE = 4096


class Idefics(VisionSpec):
    def __init__(self, config: Fields, processor: Fields) -> None:
        super().__init__(processor.with_defaults(resample=Resampling.LANCZOS.value, image_mean=0.5, image_std=0.5))
        vision = config.section("vision_config")
        self._siglip = Siglip(
            vision.with_defaults(hidden_size=1152, num_attention_heads=16, image_size=224, patch_size=32)
        )
        self.token = config.count("image_token_id", 128_257)
        self.placeholder = (self.token,)
        self.patch_size = self._siglip.patch_size
        self.merge = config.count("scale_factor", 2)
        self._features = text_config(config).count("hidden_size")
        self._edge = processor.section("size").count("longest_edge", 4 * 364)
        self._tile = processor.section("max_image_size").count("longest_edge", 364)
        self._splits = processor.flag("do_image_splitting", True)
        if self._tile // self.patch_size != self._siglip.side:
            raise processor.error("max_image_size", "differs from the tower's image_size")
        if self._siglip.side % self.merge:
            raise config.error("scale_factor", f"does not divide the tower's {self._siglip.side} patches a side")

    def layout(self, size: Size) -> Layout:
        columns, rows = self._tiles(self._scaled(size))
        text: list[str | int] = []
        if rows * columns > 1:
            for row in range(1, rows + 1):
                for column in range(1, columns + 1):
                    text += f"{_AROUND}<row_{row}_col_{column}>", self.token
                text.append("\n")
            text.append("\n")
        text += f"{_AROUND}<global-img>", self.token, _AROUND
        return Layout(tuple(text), [(self._tile, self._tile)] * text.count(self.token))

    def views(self, image: Image) -> list[Image]:
        tile = self._tile
        image = image.resize(self._scaled(image.size), self.resample)
        columns, rows = self._tiles(image.size)
        image = image.resize((columns * tile, rows * tile), self.resample)
        if rows * columns == 1:
            return [image]
        corners = product(range(0, image.height, tile), range(0, image.width, tile))
        tiles = [image.crop((left, top, left + tile, top + tile)) for top, left in corners]
        return [*tiles, image.resize((tile, tile), self.resample)]

    def build(self, loader: TowerLoader) -> Tower:
        ops, count = loader.ops, self.merge**2
        name = "model.connector.modality_projection.proj"
        project = loader.linear([name], self._features, count * self._siglip.size, bias=False, exact=True)
        return self._siglip.build(loader, lambda hidden: project(ops.join_rows(hidden, count)))

    def _scaled(self, size: Size) -> Size:
        """With the longer side at the processor's edge, and the other even."""
        width, height = _with_longer_side(size, self._edge)
        scaled = (width, height + height % 2) if size[0] >= size[1] else (width + width % 2, height)
        scaled = max(scaled[0], 1), max(scaled[1], 1)
        width, height = _with_longer_side(scaled, _LONGEST_EDGE) if max(scaled) > _LONGEST_EDGE else scaled
        return max(width, 1), max(height, 1)

    def _tiles(self, size: Size) -> tuple[int, int]:
        """Columns and rows."""
        if not self._splits:
            return 1, 1
        tile = self._tile
        width, height = _with_longer_side(size, -(-max(size) // tile) * tile)
        return max(-(-width // tile), 1), max(-(-height // tile), 1)


def _with_longer_side(size: Size, side: int) -> Size:
    ratio = size[0] / size[1]
    return (side, int(side / ratio)) if size[0] >= size[1] else (int(side * ratio), side)

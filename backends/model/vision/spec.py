"""What a family says about pictures. The server uses it to lay out a prompt, and the backend to build the tower."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from ...checkpoint import Fields
from ..operands import Window
from .parts import Floats, TowerLoader
from .tower import Tower

Size = tuple[int, int]  # width and height in pixels, as Pillow has them
Text = tuple[str | int, ...]  # pieces of text, and token ids


class Layout(NamedTuple):
    """How a picture enters a prompt. The tower encodes each of its views apart: the whole, or a tile."""

    text: Text  # with `VisionSpec.token` once for each view
    views: list[Size]


class VisionSpec(ABC):
    """Read from the model's config, and from its image processor's."""

    token: int  # which the prompt has for each of a view's embeddings
    placeholder: Text  # what the chat template writes for a picture
    patch_size: int
    merge: int  # a square of this many patches a side becomes one token
    rope_sections: tuple[int, ...] = ()  # M-RoPE: how many of the decoder's pairs turn with time, row and column
    two_way_tokens = 0  # where a view's tokens see each other in the decoder, the most that one has
    stand_in: int | None = None  # the token that the decoder is to find in place of `token`

    def __init__(self, processor: Fields) -> None:
        """`processor` has the family's defaults."""
        if not processor.flag("do_resize", True):
            raise processor.error("do_resize", "is false, which is not supported")
        if (resample := processor.get("resample", int)) not in range(6):
            raise processor.error("resample", "is none of Pillow's filters")
        self.resample: int = resample
        scale = processor.number("rescale_factor", 1 / 255) if processor.flag("do_rescale", True) else 1
        self._levels = np.tile((np.arange(256) * scale).astype(np.float32), (3, 1))  # each byte's value, by channel
        if processor.flag("do_normalize", True):
            mean, std = (
                processor.get(name, tuple[float, float, float] | float) for name in ("image_mean", "image_std")
            )
            self._levels -= np.array(mean, np.float32).reshape(-1, 1)
            self._levels /= np.array(std, np.float32).reshape(-1, 1)

    @abstractmethod
    def layout(self, size: Size) -> Layout:
        """Raises `ValueError` for a size that the model does not take."""

    def views(self, image: Image) -> list[Image]:
        return [image.resize(size, self.resample) for size in self.layout(image.size).views]

    def is_two_way(self, window: Window) -> bool:
        """With `two_way_tokens`: whether that holds in the layers that have this window."""
        return True

    @abstractmethod
    def build(self, loader: TowerLoader) -> Tower: ...

    def grid(self, view: Size) -> tuple[int, int]:
        """The rows and columns of a view's tokens."""
        side = self.patch_size * self.merge
        return view[1] // side, view[0] // side

    def places(self, grid: tuple[int, int]) -> NDArray[np.int64]:
        """`[patches, 2]`: each one's row and column. Those of one token lie together, so that merging is a reshape."""
        rows, columns = grid
        places = np.indices((rows * self.merge, columns * self.merge)).reshape(2, rows, self.merge, columns, self.merge)
        return places.transpose(1, 3, 2, 4, 0).reshape(-1, 2)

    def patches(self, pixels: NDArray[np.uint8], places: NDArray[np.int64]) -> Floats:
        """The normalised values of the patches at `places`, each by channel, row and column."""
        size = self.patch_size
        windows = np.lib.stride_tricks.sliding_window_view(pixels, (size, size), axis=(0, 1))[::size, ::size]
        chosen = windows[places[:, 0], places[:, 1]]
        channels = [levels.take(chosen[:, channel]) for channel, levels in enumerate(self._levels)]
        return np.stack(channels, axis=1).reshape(len(places), -1)

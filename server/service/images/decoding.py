"""Image files as people save them, turned into the RGB pixels that a viewer would show."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, GifImagePlugin, Image, ImageFile, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from ....backends.machine.threads import check_interrupt
from .limits import MAX_PIXELS, MAX_SIDE, ImageError

# By a file's first bytes, since clients often declare the wrong type. None of Pillow's other readers sees a request.
_READERS: dict[bytes, type[ImageFile.ImageFile]] = {
    rb"\x89PNG": PngImagePlugin.PngImageFile,
    rb"\xff\xd8\xff": JpegImagePlugin.JpegImageFile,
    rb"RIFF....WEBP": WebPImagePlugin.WebPImageFile,
    rb"GIF8[79]a": GifImagePlugin.GifImageFile,
}
_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PNG_DEPTH_AT = 24


class _Interruptible(io.BytesIO):
    """Pillow reads as it decodes, so this is where the work for a client that has left can end."""

    def read(self, size: int | None = -1, /) -> bytes:
        check_interrupt()
        return super().read(size)


def count_pixels(data: bytes) -> int:
    """From the file's header alone."""
    with _opened(data) as image:
        return image.width * image.height


def decode(data: bytes) -> Image.Image:
    """The first frame, upright, and on white where it is transparent."""
    with _opened(data) as file:
        file.load()
        turn = _turn(file)
        if file.format == "PNG" and "transparency" in file.info:
            _scale_transparent_colour(file, data[_PNG_DEPTH_AT])
        image = _as_rgb(file)  # a copy, which keeps nothing of the file alive
    image.info = {}
    return image if turn is None else image.transpose(turn)


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    reader = next((reader for start, reader in _READERS.items() if re.match(start, data, re.DOTALL)), None)
    if reader is None:
        raise ImageError("is not a PNG, JPEG, WebP or GIF file")
    try:
        with reader(_Interruptible(data)) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ImageError(f"has {image.width} x {image.height} pixels, and the limit is {MAX_PIXELS}")
            if max(image.size) > MAX_SIDE:
                raise ImageError(f"has {image.width} x {image.height} pixels, and the limit for a side is {MAX_SIDE}")
            yield image
    except (ImageError, MemoryError):
        raise
    except Image.DecompressionBombError:  # a GIF's reader has a check of its own
        raise ImageError(f"has more pixels than the limit of {MAX_PIXELS}") from None
    except Exception as error:  # Pillow's readers raise many kinds
        raise ImageError(f"is a damaged or incomplete {reader.format} file: {str(error)[:100]}") from None


def _turn(image: Image.Image) -> Image.Transpose | None:
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers show a picture whose metadata is damaged
        return None


def _scale_transparent_colour(png: Image.Image, depth: int) -> None:
    """Pillow brings these pixels to 8 bits, but leaves the colour that stands for transparency as the file has it."""
    colour = png.info["transparency"]
    if png.mode == "L":
        png.info["transparency"] = colour * 255 // (2**depth - 1)
    elif png.mode == "RGB" and depth == 16:
        png.info["transparency"] = tuple(value >> 8 for value in colour)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip to white
        values = np.asarray(image)
        grey = (values >> 8).astype(np.uint8)
        grey[values == image.info.get("transparency", -1)] = 255
        return Image.fromarray(grey).convert("RGB")
    if not image.has_transparency_data:
        return image.convert("RGB")
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(layer, mask=layer)
    return page

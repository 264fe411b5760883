"""However a picture was saved, it decodes to the pixels of a clean copy."""

import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile, ImageOps

from slotserve.server.service.images.decoding import count_pixels, decode
from slotserve.server.service.images.limits import MAX_PIXELS, MAX_SIDE, ImageError
from tests.support.image_files import blank_png, png_of, saved
from tests.support.vision import picture

CLEAN = picture(0, 48, 32)
GREY = CLEAN.convert("L")
FORMATS = {"PNG": {}, "JPEG": {"quality": 100, "subsampling": 0}, "WEBP": {"lossless": True}, "GIF": {}}


def assert_decodes_to(data, expected, tolerance=0):
    image = decode(data)
    assert (type(image), image.mode, image.size) == (Image.Image, "RGB", expected.size)
    assert count_pixels(data) == expected.width * expected.height
    assert np.abs(np.asarray(image, int) - np.asarray(expected.convert("RGB"), int)).max() <= tolerance


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_a_photo_is_turned_upright(kind, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = saved(CLEAN, kind, exif=exif, **FORMATS[kind])
    assert_decodes_to(data, ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert (decode(data).size == CLEAN.size) == (orientation not in (5, 6, 7, 8))


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize("exif", [b"Exif\0\0nonsense", b"Exif\0\0II*\0\xff\xff\0\0"])
def test_damaged_metadata_is_passed_over(exif):
    assert_decodes_to(saved(CLEAN, "PNG", exif=exif), CLEAN)


def test_grey_palette_and_cmyk():
    for mode, kind in (("L", "PNG"), ("1", "PNG"), ("P", "PNG"), ("P", "GIF"), ("L", "GIF")):
        assert_decodes_to(saved(CLEAN.convert(mode), kind), CLEAN.convert(mode))
    assert_decodes_to(saved(GREY, "JPEG", quality=100), GREY, tolerance=2)  # JPEG rounds
    assert_decodes_to(saved(CLEAN.convert("CMYK"), "JPEG", quality=100, progressive=True), CLEAN, tolerance=2)


@pytest.mark.parametrize(("clean", "colour_type"), [(GREY, 0), (GREY.convert("LA"), 4), (CLEAN, 2)])
def test_sixteen_bits(clean, colour_type):
    rows = [row.tobytes() for row in (np.asarray(clean, np.uint16) * 257).astype(">u2")]
    assert_decodes_to(png_of(clean.size, 16, colour_type, rows), clean)


@pytest.mark.parametrize(("mode", "kind"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "WEBP")])
def test_what_is_transparent_lies_on_white(mode, kind):
    layer = CLEAN.convert(mode)
    layer.putalpha(picture(1, *CLEAN.size).convert("L"))
    on_white = Image.alpha_composite(Image.new("RGBA", CLEAN.size, "white"), layer.convert("RGBA"))
    assert_decodes_to(saved(layer, kind, **FORMATS[kind]), on_white)


@pytest.mark.parametrize("kind", ["PNG", "GIF"])
def test_a_palette_may_have_a_transparent_entry(kind):
    indexed = CLEAN.quantize(4)
    expected = np.array(indexed.convert("RGB"))
    expected[np.asarray(indexed) == 2] = 255
    assert_decodes_to(saved(indexed, kind, transparency=2), Image.fromarray(expected))


@pytest.mark.parametrize(("depth", "channels"), [(2, 1), (4, 1), (8, 1), (16, 1), (8, 3), (16, 3)])
def test_one_colour_may_stand_for_transparency(depth, channels):
    third = (2**depth - 1) // 3
    bits = "".join(f"{level * third:0{depth}b}" * channels for level in range(4))
    row = int(bits, 2).to_bytes(len(bits) // 8, "big")
    data = png_of((4, 1), depth, channels - 1, [row], tRNS=struct.pack(">H", third) * channels)
    assert_decodes_to(data, Image.fromarray(np.uint8([[0, 255, 170, 255]])))


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "GIF", "MPO"])
def test_an_animation_gives_its_first_frame(kind):
    first, second = GREY.convert("RGB"), ImageOps.invert(CLEAN)
    data = saved(first, kind, save_all=True, append_images=[second], **FORMATS.get(kind, FORMATS["JPEG"]))
    assert_decodes_to(data, first, tolerance=2 if kind == "MPO" else 0)


@pytest.mark.parametrize(
    "data", [b"", b"<svg/>", b"%!PS-Adobe-3.0", saved(CLEAN, "BMP"), saved(CLEAN, "TIFF")], ids=len
)
def test_other_formats_are_refused(data):
    with pytest.raises(ImageError, match="not a PNG, JPEG, WebP or GIF"):
        count_pixels(data)


def test_too_many_pixels_are_refused_from_the_header(monkeypatch):
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    assert count_pixels(blank_png(2**13, 2**13)) == MAX_PIXELS
    gif, jpeg = bytearray(saved(GREY, "GIF")), bytearray(saved(GREY, "JPEG"))
    gif[6:10] = b"\xff" * 4
    at = jpeg.index(b"\xff\xc0") + 5
    jpeg[at : at + 4] = struct.pack(">HH", 60_000, 60_000)
    for data in (blank_png(2**13, 2**13 + 1), blank_png(2**31 - 1, 2**31 - 1), bytes(gif), bytes(jpeg)):
        with pytest.raises(ImageError, match=f"limit .. {MAX_PIXELS}"):
            count_pixels(data)


def test_a_side_that_is_too_long_is_refused_from_the_header():
    assert count_pixels(blank_png(1, MAX_SIDE)) == count_pixels(blank_png(MAX_SIDE, 1)) == MAX_SIDE
    for size in ((1, MAX_SIDE + 1), (MAX_PIXELS, 1)):
        with pytest.raises(ImageError, match=f"limit for a side is {MAX_SIDE}"):
            count_pixels(blank_png(*size))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", FORMATS)
def test_a_damaged_file_is_read_or_refused_and_a_cut_one_is_refused(kind):
    whole, rng = saved(CLEAN, kind), random.Random(zlib.crc32(kind.encode()))
    for length in (13, 30, len(whole) // 2):
        with pytest.raises(ImageError, match=f"damaged or incomplete {kind}"):
            decode(whole[:length])
    for _ in range(100):
        data = bytearray(whole)
        data[rng.randrange(min(len(data), 300))] ^= 1 << rng.randrange(8)
        try:
            image = decode(bytes(data))
        except ImageError:
            continue
        assert (image.mode, image.width * image.height) == ("RGB", count_pixels(bytes(data)))

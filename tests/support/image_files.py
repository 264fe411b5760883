"""Image files, and the parts that carry them in requests."""

import base64
import io
import struct
import zlib


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def png_of(size, depth, colour_type, rows, **more):
    """A PNG of a kind that Pillow reads and does not write."""
    header = struct.pack(">IIBBBBB", *size, depth, colour_type, 0, 0, 0)
    chunks = {"IHDR": header, **more, "IDAT": zlib.compress(b"".join(b"\0" + row for row in rows)), "IEND": b""}
    named = [name.encode() + data for name, data in chunks.items()]
    framed = (struct.pack(">I", len(one) - 4) + one + struct.pack(">I", zlib.crc32(one)) for one in named)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def blank_png(width, height):
    """A header, and no pixels."""
    return png_of((width, height), 1, 0, [])


def data_url(data, kind="png"):
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def asking(*urls, text="What is it?"):
    """Chat messages."""
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]

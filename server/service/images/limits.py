"""What one request's images may cost. Their count is limited by the model."""

MAX_FILE_BYTES = 20 * 2**20
MAX_PIXELS = 2**26  # of one image; a phone's photo has up to 50 million
MAX_SIDE = 2**16 - 1  # as in a JPEG or a GIF; resizing takes memory by a side's length, however thin the image is
MAX_REQUEST_PIXELS = 2**28  # Pillow takes 4 bytes for each

MAX_FETCHED_BYTES = 64 * 2**20
MAX_FETCH_SECONDS = 20.0
MAX_REDIRECTS = 5


class ImageError(ValueError):
    """Why an image cannot be taken, in words that follow "image 2"."""


def check_file_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise ImageError(f"is larger than the limit of {MAX_FILE_BYTES} bytes")

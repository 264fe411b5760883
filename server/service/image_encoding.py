"""Gets a request's images encoded before it enters the engine, which so never waits for one."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from ...backends import Backend, BackendError
from ...backends.batch import ImageSpan
from ...backends.model.vision.spec import VisionSpec
from ..engine import JobError, StoppedError
from .admission import OverloadedError
from .image_prompts import PlacedImage
from .pools import ThreadPools

logger = logging.getLogger(__name__)

CACHE_BYTES = 2**29  # of embeddings that are kept for later requests
MAX_WAITING_PIXELS = 2**29  # in all the images that wait to be encoded; Pillow takes 4 bytes for each
MAX_AHEAD = 8  # requests that hold embeddings and have no slot yet; the KV cache bounds those that have one


class ImageEncoder:
    def __init__(self, spec: VisionSpec, backend: Backend, pools: ThreadPools) -> None:
        self._spec = spec
        self._backend = backend
        self._pools = pools
        self._cache: OrderedDict[bytes, NDArray[np.float32]] = OrderedDict()  # least recently used first
        self._cached_bytes = 0
        self._waiting: dict[int, list[PlacedImage]] = {}
        self._ahead = asyncio.Semaphore(MAX_AHEAD)
        self._tower = asyncio.Lock()  # requests take turns, a view at a time

    def check_room(self, pixels: int) -> None:
        held = sum(map(_pixels, self._waiting.values()))
        if held and held + pixels > MAX_WAITING_PIXELS:
            raise OverloadedError(MAX_WAITING_PIXELS, "pixels of images")

    @contextmanager
    def waiting(self, images: list[PlacedImage]) -> Iterator[None]:
        """Counts a request's images as held until `spans` takes them, or refuses them if too many are."""
        self.check_room(_pixels(images))
        self._waiting[id(images)] = images
        try:
            yield
        finally:
            del self._waiting[id(images)]

    async def take_turn(self, scope: ExitStack) -> None:
        """Waits until few requests are ahead of the engine. This one counts among them until `scope` is closed."""
        await self._ahead.acquire()
        scope.callback(self._ahead.release)

    async def spans(self, images: list[PlacedImage]) -> tuple[ImageSpan, ...]:
        """Encodes the images, and empties their list, so that a running request holds no pixels."""
        # Taken first, since encoding a chat's new image may evict its older ones.
        found = {view.digest: self._cached(view.digest) for placed in images for view in placed.views}
        spans = []
        for image, views in images:
            pixels: list[NDArray[np.uint8]] = []
            for number, (start, grid, digest) in enumerate(views):
                if (embeddings := found[digest]) is None:
                    pixels = pixels or await self._resized(image)
                    embeddings = await self._encode(digest, pixels[number])
                spans.append(ImageSpan(start, grid, digest, embeddings))
        images.clear()
        return tuple(spans)

    async def _resized(self, image: Image) -> list[NDArray[np.uint8]]:
        size = sum(width * height for width, height in (image.size, *self._spec.layout(image.size).views))
        return await self._pools.run(size, lambda: [np.asarray(view) for view in self._spec.views(image)])

    async def _encode(self, digest: bytes, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        async with self._tower:
            if (embeddings := self._cached(digest)) is not None:  # by the request before this one
                return embeddings
            try:
                embeddings = await self._backend.encode_image(pixels)
            except BackendError as error:
                raise StoppedError(f"the backend has failed: {error}") from error
            except Exception as error:
                logger.exception("an image could not be encoded")
                raise JobError(f"the backend raised {type(error).__name__}; the server's log has the details") from None
            if embeddings.nbytes <= CACHE_BYTES:
                self._cache[digest] = embeddings
                self._cached_bytes += embeddings.nbytes
            while self._cached_bytes > CACHE_BYTES:
                self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes
            return embeddings

    def _cached(self, digest: bytes) -> NDArray[np.float32] | None:
        if digest in self._cache:
            self._cache.move_to_end(digest)
        return self._cache.get(digest)


def _pixels(images: Sequence[PlacedImage]) -> int:
    return sum(placed.image.width * placed.image.height for placed in images)

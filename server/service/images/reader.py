"""Reads a request's images off the loop. However many requests come at once, the memory that takes is bounded."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack, ExitStack, contextmanager
from dataclasses import replace
from functools import partial

from yarl import URL

from ....sampling import InvalidParameterError
from ...budget import Budget
from ..pools import ThreadPools
from ..request import Request
from . import decoding, limits
from .urls import allowed_url, inline_file

_MAX_FETCHING = 8  # requests that hold downloads


class ImageReader:
    def __init__(self, hosts: Sequence[str], pools: ThreadPools, check_room: Callable[[int], None]) -> None:
        """`check_room` raises if so many more pixels could not wait to be encoded."""
        self._check_room = check_room
        self._hosts = hosts
        self._pools = pools
        self._pixels = Budget(limits.MAX_REQUEST_PIXELS)
        self._fetching = asyncio.Semaphore(_MAX_FETCHING)

    async def read(self, request: Request, scope: ExitStack) -> Request:
        """The request with images in place of its image parts. Their memory counts until `scope` ends."""
        field = request.input_field
        sources = await self._pools.run(request.size, lambda: self._sources(request))
        async with AsyncExitStack() as downloads:
            urls = {index: source for index, source in enumerate(sources) if isinstance(source, URL)}
            fetched = {}
            if urls:
                await downloads.enter_async_context(self._fetching)
                fetched = await self._fetch(urls, field)
            files = [source if isinstance(source, bytes) else fetched[index] for index, source in enumerate(sources)]
            sizes = await self._pools.run(sum(map(len, files)), lambda: _measure(files, field))
            await scope.enter_context(self._pixels.claim(sum(sizes))).granted.wait()
            self._check_room(sum(sizes))
            images = []
            for index, (file, pixels) in enumerate(zip(files, sizes, strict=True)):
                with _blaming(index, field):
                    images.append(await self._pools.run(max(pixels, len(file)), partial(decoding.decode, file)))
        return replace(request, images=images, image_parts=(), size=max(request.size, sum(sizes)))

    def _sources(self, request: Request) -> list[bytes | URL]:
        sources: list[bytes | URL] = []
        for index, part in enumerate(request.image_parts):
            with _blaming(index, request.input_field):
                file = inline_file(part.url)
                sources.append(allowed_url(part.url, self._hosts) if file is None else file)
        return sources

    async def _fetch(self, urls: dict[int, URL], field: str) -> dict[int, bytes]:
        from .fetching import Fetcher  # with aiohttp, which a `Model` needs for nothing else

        fetcher = Fetcher(self._hosts)

        async def fetch(index: int) -> bytes:
            with _blaming(index, field):
                return await fetcher.fetch(urls[index])

        tasks = [asyncio.create_task(fetch(index)) for index in urls]
        try:
            files = await asyncio.wait_for(asyncio.gather(*tasks), limits.MAX_FETCH_SECONDS)
        except asyncio.TimeoutError:
            message = f"the images were not fetched within the limit of {limits.MAX_FETCH_SECONDS:g} s"
            raise InvalidParameterError(field, message) from None
        finally:
            for task in tasks:
                task.cancel()
            await fetcher.close()
        return dict(zip(urls, files, strict=True))


def _measure(files: Sequence[bytes], field: str) -> list[int]:
    sizes = []
    for index, file in enumerate(files):
        with _blaming(index, field):
            sizes.append(decoding.count_pixels(file))
            # Checked as it grows, since Pillow may fill a whole frame just to open a GIF.
            if (total := sum(sizes)) > limits.MAX_REQUEST_PIXELS:
                raise limits.ImageError(f"makes {total} pixels in all, and the limit is {limits.MAX_REQUEST_PIXELS}")
    return sizes


@contextmanager
def _blaming(index: int, field: str) -> Iterator[None]:
    try:
        yield
    except limits.ImageError as error:
        raise InvalidParameterError(field, f"image {index + 1} {error}") from None

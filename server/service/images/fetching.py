"""Downloads images from the hosts that the operator has listed."""

from collections.abc import Sequence

import aiohttp
from yarl import URL

from .limits import MAX_FETCHED_BYTES, MAX_REDIRECTS, ImageError, check_file_size
from .urls import allowed_url

_REDIRECTS = (301, 302, 303, 307, 308)
_CONNECTIONS = 4
_HEADERS = {
    "Accept": "image/png,image/jpeg,image/webp,image/gif",
    "Accept-Encoding": "identity",
    "User-Agent": "slotserve",  # some hosts refuse a library's own
}


class Fetcher:
    """Downloads one request's images, which share a limit of bytes."""

    def __init__(self, hosts: Sequence[str]) -> None:
        self._hosts = hosts
        self._received = 0
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=_CONNECTIONS),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers=_HEADERS,
            auto_decompress=False,
        )

    async def close(self) -> None:
        await self._session.close()

    async def fetch(self, url: URL) -> bytes:
        try:
            for _ in range(MAX_REDIRECTS + 1):
                async with self._session.get(url, allow_redirects=False) as response:
                    if response.status not in _REDIRECTS or "Location" not in response.headers:
                        return await self._body(response)
                    url = allowed_url(response.headers["Location"], self._hosts, url)
        except ImageError:
            raise
        except (aiohttp.ClientError, OSError, ValueError) as error:  # its text may tell of the operator's network
            raise ImageError(f"could not be fetched: {type(error).__name__}") from None
        raise ImageError(f"redirects more than {MAX_REDIRECTS} times")

    async def _body(self, response: aiohttp.ClientResponse) -> bytes:
        if response.status != 200:
            raise ImageError(f"could not be fetched: its host answered {response.status}")
        check_file_size(response.content_length or 0)
        data = bytearray()
        async for chunk in response.content.iter_any():
            data += chunk
            self._received += len(chunk)
            check_file_size(len(data))
            if self._received > MAX_FETCHED_BYTES:
                raise ImageError(f"takes the request's downloads past the limit of {MAX_FETCHED_BYTES} bytes")
        return bytes(data)

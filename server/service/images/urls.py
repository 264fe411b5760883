"""An image's URL either holds its file, or names a host that the operator must have listed."""

import base64
import re
from collections.abc import Sequence
from urllib.parse import unquote_to_bytes

from yarl import URL

from .limits import ImageError, check_file_size

_DATA = re.compile(r"data:([^,]{0,256}),", re.IGNORECASE)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_MAX_URL_LENGTH = 8192


def inline_file(url: str) -> bytes | None:
    """What a `data:` URL holds, or None for another kind. Base64 may be wrapped, unpadded or URL-safe."""
    if not (head := _DATA.match(url)):
        return None
    if not head[1].lower().endswith(";base64"):
        raise ImageError("is a data: URL without ;base64")
    text = url[head.end() :].encode()
    for escape in (b"%2B", b"%2F", b"%3D", b"%0A", b"%0D"):  # all at once, they would take an object each
        text = text.replace(escape, unquote_to_bytes(escape))
    text = text.translate(_FROM_URL_SAFE, delete=b" \t\r\n").rstrip(b"=")
    check_file_size(len(text) * 3 // 4)
    try:
        return base64.b64decode(text + b"=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise ImageError("is not valid base64") from None


def allowed_url(text: str, hosts: Sequence[str], base: URL | None = None) -> URL:
    """The URL, if its host is listed. A name matches any port, unless it is listed with one."""
    try:
        url = URL(text[:_MAX_URL_LENGTH]) if base is None else base.join(URL(text))
        names = {url.host, url.raw_host}
        names |= {f"[{name}]" for name in names}
        names |= {f"{name}:{url.port}" for name in names}
    except ValueError:
        raise ImageError("has a malformed URL") from None
    if url.scheme not in ("http", "https") or not url.host:
        raise ImageError("needs a URL such as data:image/png;base64,..." + (" or https://..." if hosts else ""))
    if names.isdisjoint(host.lower() for host in hosts):
        where = f"{'is at' if base is None else 'redirects to'} {url.host[:100]!r}"
        raise ImageError(f"{where}, which --allowed-media-domains does not list; send it as a data: URL")
    if len(text) > _MAX_URL_LENGTH:
        raise ImageError(f"has a URL of more than {_MAX_URL_LENGTH} characters")
    return url

"""GET /, and the page's style and scripts under /playground/."""

from importlib.resources import files
from pathlib import PurePath

from aiohttp import web

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_POLICY = [
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src data:",  # the icon, and attached images
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # with no policy allowed, the browser refuses to parse text as markup
    "trusted-types 'none'",
]
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "Cache-Control": "no-cache",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
# Read now, since there may be no file descriptor to spare when one is asked for.
_FILES = {
    "/" if suffix == ".html" else f"/playground/{file.name}": (file.read_bytes(), _TYPES[suffix])
    for file in files(__package__).iterdir()
    if (suffix := PurePath(file.name).suffix) in _TYPES
}
ASSET_PATHS = frozenset(_FILES) - {"/"}


async def page(http: web.Request) -> web.Response:
    """A chat playground, with live plots."""
    body, kind = _FILES[http.path]
    return web.Response(body=body, content_type=kind, charset="utf-8", headers=_HEADERS)

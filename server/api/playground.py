"""GET /"""

import base64
import hashlib
import re
from functools import cache
from importlib.resources import files

from aiohttp import web


async def page(http: web.Request) -> web.Response:
    """A chat playground, with live plots."""
    html, policy = load()
    headers = {"Content-Security-Policy": policy, "Cache-Control": "no-cache", "Referrer-Policy": "no-referrer"}
    return web.Response(text=html, content_type="text/html", headers=headers)


@cache
def load() -> tuple[str, str]:
    """The page, and its content security policy."""
    html = files(__package__).joinpath("playground.html").read_text(encoding="utf-8")
    policy = [
        "default-src 'none'",
        f"script-src {_hashes('script', html)}",
        f"style-src {_hashes('style', html)}",
        "connect-src 'self'",
        "img-src data:",  # the icon
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
        "require-trusted-types-for 'script'",  # with no policy allowed, the browser refuses to parse text as markup
        "trusted-types 'none'",
    ]
    return html, "; ".join(policy)


def _hashes(tag: str, html: str) -> str:
    blocks = re.findall(rf"<{tag}\b[^>]*>(.*?)</{tag}>", html, re.DOTALL)
    return " ".join(f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'" for text in blocks)

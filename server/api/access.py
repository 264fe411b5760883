"""Who may call: API keys, host names, and pages in a browser."""

import hmac
import re
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler

from .errors import ApiError
from .playground import ASSET_PATHS
from .state import EXCHANGE, STATE

# These are called by a pod's address.
PROBE_PATHS = frozenset({"/health", "/livez", "/metrics", "/get_server_info", "/kv_event_sources"})
SIGNED_ROUTE = "signed"  # the name of the route that peers call by address, which checks their signature itself
OPEN_PATHS = PROBE_PATHS | {"/", "/openapi.json", "/version", *ASSET_PATHS}  # they need no key, and are not logged
PROOF = "slotserve-key="


@web.middleware
async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Check the Host header, answer preflights, and require an API key or else refuse cross-site writes."""
    settings = request.app[STATE].settings
    if request.match_info.route.name == SIGNED_ROUTE:
        return await handler(request)
    if settings.allowed_hosts and request.path not in PROBE_PATHS and not _has_allowed_host(request):
        raise ApiError(403, "the Host header names none of the server's --allowed-hosts", code="host_not_allowed")
    if request.method == "OPTIONS" and allowed_origin(request):
        asked = re.findall(r"[\w-]+", request.headers.get("Access-Control-Request-Headers", ""), re.ASCII)
        headers = {"Access-Control-Allow-Methods": "GET, POST", "Access-Control-Allow-Headers": ", ".join(asked)}
        return web.Response(status=204, headers={**headers, "Access-Control-Max-Age": "600"})
    if settings.api_key and request.path not in OPEN_PATHS:
        EXCHANGE.get().key_name = f"key {_key_index(request)}"
    elif request.method not in ("GET", "HEAD") and _is_cross_site(request) and not allowed_origin(request):
        message = "a page from another origin may not call this server; see --allowed-origins"
        raise ApiError(403, message, code="origin_not_allowed")
    return await handler(request)


def allowed_origin(request: web.Request) -> str | None:
    allowed = request.app[STATE].settings.allowed_origins
    origin = request.headers.get("Origin")
    if origin in allowed:
        return origin
    return "*" if origin and "*" in allowed else None


def offered_keys(request: web.Request) -> list[str]:
    scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
    offered = (bearer.strip() if scheme.lower() == "bearer" else "", request.headers.get("X-Api-Key", ""))
    return [key for key in dict.fromkeys(offered) if key]


def proof_of(key: str) -> str:
    """A member of the baggage header, by which a relay shows that its client had a key.

    The router passes no other header on for most routes. Traces may record it, so it does not give the key away.
    """
    return PROOF + hmac.new(key.encode(errors="surrogateescape"), b"relay", "sha256").hexdigest()


def _key_index(request: web.Request) -> int:
    """Which of the server's API keys the request carries. Raises a 401 for none."""
    state = request.app[STATE]
    keys = state.settings.api_key
    offered = offered_keys(request)
    matches = [index for index, key in enumerate(keys) if any(_same(key, one) for one in offered)]
    if not matches and state.takes_proofs:
        proofs = re.findall(rf"{PROOF}\w+", request.headers.get("baggage", ""))[:2]
        matches = [index for index, key in enumerate(keys) if any(_same(proof_of(key), one) for one in proofs)]
    if not matches:
        error = ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
        error.headers["WWW-Authenticate"] = "Bearer"
        raise error
    return matches[0]


def _same(key: str, offered: str) -> bool:
    return hmac.compare_digest(key.encode(errors="surrogateescape"), offered.encode(errors="surrogateescape"))


def _is_cross_site(request: web.Request) -> bool:
    """Whether a browser says that a page from another site sent the request. Other clients send neither header.

    It matters because any page can make a browser POST plain text anywhere, with no preflight.
    """
    headers = request.headers
    if (site := headers.get("Sec-Fetch-Site")) is not None:
        return site not in ("same-origin", "none")
    if "Origin" not in headers:
        return False
    # Over plain HTTP only Origin comes, and a proxy may have rewritten Host. No other site can add this header.
    if headers.get("X-Requested-With") == "playground":
        return False
    return headers["Origin"].partition("://")[2].lower() not in (
        headers.get(name, "?").lower() for name in ("Host", "X-Forwarded-Host")
    )


def _has_allowed_host(request: web.Request) -> bool:
    """Whether the Host header is among --allowed-hosts. A name matches any port, unless it is listed with one."""
    host = request.headers.get("Host", "").lower()
    try:
        name = urlsplit(f"//{host}").hostname
    except ValueError:
        return False
    return any(allowed.lower() in (host, name, f"[{name}]") for allowed in request.app[STATE].settings.allowed_hosts)

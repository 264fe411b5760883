"""How vllm-router finds a worker's KV events. It asks without a client's key."""

from typing import TYPE_CHECKING

from aiohttp import web

from .errors import ApiError
from .replies import json_response
from .state import STATE, group_for

if TYPE_CHECKING:
    from ..kv_events.publisher import Publisher


async def server_info(http: web.Request) -> web.Response:
    """The model that KV events are about, and the size of their blocks."""
    publisher = _publisher(http)
    # The router fails on `block_size` beside this, and with no `instance_id` tells workers apart by their URLs.
    return json_response({"model_id": publisher.model_name, "kv_block_size": publisher.block_size})


async def kv_event_sources(http: web.Request) -> web.Response:
    """Where KV events are published."""
    return json_response(_publisher(http).sources())


def _publisher(http: web.Request) -> "Publisher":
    if (publisher := http.app[STATE].kv_events) is None:
        raise ApiError(404, "this server publishes no KV events; see --kv-events-config")
    group_for(http)
    return publisher

"""GET /health and /v1/models"""

from typing import Any

from aiohttp import web

from ..service import Service
from .bodies import json_response
from .state import service_for


async def health(http: web.Request) -> web.Response:
    service_for(http)
    return json_response({"status": "ok"})


async def models(http: web.Request) -> web.Response:
    return json_response({"object": "list", "data": [_card(service_for(http))]})


async def model(http: web.Request) -> web.Response:
    return json_response(_card(service_for(http, http.match_info["name"])))


def _card(service: Service) -> dict[str, Any]:
    return {
        "id": service.model_name,
        "object": "model",
        "created": service.created,
        "owned_by": "slotserve",
        "max_model_len": service.engine.limits.max_model_len,
    }

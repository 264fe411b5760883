"""What the routes know of the running server."""

from dataclasses import dataclass

from aiohttp import web

from ..service import Service
from .errors import ApiError


@dataclass
class State:
    service: Service | None = None  # None until the model has loaded


STATE = web.AppKey("state", State)


def service_for(http: web.Request, model: str | None = None) -> Service:
    service = http.app[STATE].service
    if service is None:
        raise ApiError(503, "the model is still loading", code="loading")
    if model and model != service.model_name:
        message = f"the model {model[:200]!r} does not exist; this server has {service.model_name!r}"
        raise ApiError(404, message, param="model", code="model_not_found")
    return service

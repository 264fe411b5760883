"""Probes, metrics, the version and the list of models."""

from importlib import metadata
from typing import Any

from aiohttp import web
from prometheus_client import generate_latest

from ..service import Model
from .errors import ApiError, DrainingError
from .replies import json_response
from .state import STATE, group_for, model_for

_VERSION = metadata.version("slotserve")


async def health(http: web.Request) -> web.Response:
    """Readiness: 200 only when every model is loaded and making progress, and the server is not draining."""
    group_for(http)
    if http.app[STATE].draining:
        raise DrainingError
    return json_response({"status": "ok"})


async def livez(http: web.Request) -> web.Response:
    """Liveness: 200 unless a backend is dead or stuck."""
    if (failure := http.app[STATE].failure) is not None:
        raise ApiError(503, failure, code="backend_failed")
    return json_response({"status": "ok"})


async def metrics(http: web.Request) -> web.Response:
    """Prometheus metrics."""
    body = generate_latest(http.app[STATE].metrics.registry)
    return web.Response(body=body, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})


async def version(http: web.Request) -> web.Response:
    """The server's version."""
    return json_response({"version": _VERSION})


async def models(http: web.Request) -> web.Response:
    """List the models."""
    cards = [_card(one, name) for one in group_for(http).models for name in (*one.names, *one.adapters.by_name)]
    return json_response({"object": "list", "data": cards})


async def model(http: web.Request) -> web.Response:
    """Describe one model."""
    name = http.match_info["name"]
    return json_response(_card(model_for(http, name), name))


def _card(model: Model, name: str) -> dict[str, Any]:
    return {
        "id": name,
        "parent": None if name in model.names else model.name,
        "object": "model",
        "created": model.created,
        "owned_by": "slotserve",
        "max_model_len": model.engine.limits.max_model_len,
        "task": model.task,
        "max_images": model.max_images,
    }

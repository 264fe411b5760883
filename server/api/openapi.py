"""The OpenAPI description, made from the same structs that validate the bodies."""

import re
from collections.abc import Awaitable, Callable, Collection, Sequence
from importlib.metadata import version
from typing import Any, NamedTuple

import msgspec
from aiohttp import web

from .state import Answer

_VERSION = version("slotserve")  # read now, since there may be no file descriptor to spare later


class Route(NamedTuple):
    path: str
    handler: Callable[[web.Request], Awaitable[web.StreamResponse | Answer]]
    body: type[msgspec.Struct] | None = None  # with one it is a POST
    streams: bool = False
    aliases: Collection[str] = ()  # other paths for the same, which are not described


def describe(routes: Sequence[Route], open_paths: Collection[str]) -> dict[str, Any]:
    bodies = [route.body for route in routes if route.body]
    references, schemas = msgspec.json.schema_components(bodies, ref_template="#/components/schemas/{name}")
    reference_of = dict(zip(bodies, references, strict=True))
    paths = {}
    for route in routes:
        operation: dict[str, Any] = {
            "operationId": route.handler.__name__,
            "summary": route.handler.__doc__,
            "security": [] if route.path in open_paths else [{"bearer": []}, {}],
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                for name in re.findall(r"{(\w+)", route.path)
            ],
            "responses": {
                "200": {"description": "The reply" + (", as events if `stream` is true" if route.streams else "")},
                "default": {"description": "An `error` object, whose `message` names the cause"},
            },
        }
        if route.body:
            content = {"application/json": {"schema": reference_of[route.body]}}
            operation["requestBody"] = {"required": True, "content": content}
        paths[re.sub(r":[^}]*", "", route.path)] = {"post" if route.body else "get": operation}
    return {
        "openapi": "3.1.0",
        "info": {"title": "slotserve", "version": _VERSION},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}}},
    }

"""POST /v1/load_lora_adapter and /v1/unload_lora_adapter, as vLLM has them."""

import asyncio
from typing import Annotated

import msgspec
from aiohttp import web

from ...sampling import InvalidParameterError
from ..service import Model
from ..service.fields.types import Name
from .bodies import read_body
from .errors import ApiError
from .state import group_for

AdapterName = Annotated[str, msgspec.Meta(max_length=128, pattern=r"^[\w.:/-]+\Z")]


class LoadAdapterBody(msgspec.Struct):
    lora_name: AdapterName
    lora_path: Name
    load_inplace: bool | None = None
    model: Name | None = None  # its base, where several have a --lora-dir


class UnloadAdapterBody(msgspec.Struct):
    lora_name: AdapterName


async def load_adapter(http: web.Request) -> web.Response:
    """Load a LoRA adapter from inside --lora-dir."""
    adaptable = _adaptable_models(http)
    body = await read_body(http, LoadAdapterBody)
    group = group_for(http)
    model = group.named(body.model) if body.model else adaptable[0]
    if model not in adaptable:
        raise InvalidParameterError("model", "model has no --lora-dir")
    if body.lora_name in model.names:
        raise InvalidParameterError("lora_name", "lora_name is the base model's name")
    if group.owner_of(body.lora_name) not in (None, model):
        raise InvalidParameterError("lora_name", "lora_name is the name of another model, or of its adapter")
    # Shielded, so that a client who leaves cannot stop it halfway.
    await asyncio.shield(model.adapters.load(body.lora_name, body.lora_path, replace=bool(body.load_inplace)))
    return web.Response(text=f"Success: LoRA adapter '{body.lora_name}' added successfully.")


async def unload_adapter(http: web.Request) -> web.Response:
    """Unload a LoRA adapter. Requests that are using it finish with it."""
    adaptable = _adaptable_models(http)
    body = await read_body(http, UnloadAdapterBody)
    model = next((model for model in adaptable if body.lora_name in model.adapters.by_name), None)
    if model is None:
        raise ApiError(404, f"no adapter is called {body.lora_name!r}", param="lora_name", code="model_not_found")
    await asyncio.shield(model.adapters.unload(body.lora_name))
    return web.Response(text=f"Success: LoRA adapter '{body.lora_name}' removed successfully.")


def _adaptable_models(http: web.Request) -> list[Model]:
    models = [model for model in group_for(http).models if model.adapters.folder is not None]
    if not models:
        raise ApiError(403, "loading adapters while serving is off; start the server with --lora-dir")
    return models

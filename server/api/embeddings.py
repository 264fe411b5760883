"""POST /v1/embeddings"""

import base64
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from aiohttp import web
from numpy.typing import NDArray

from ...sampling import InvalidParameterError
from ..service import Request
from .bodies import json_response, read_body
from .completions import prompts_in
from .state import generate, service_for


class EmbeddingBody(msgspec.Struct, kw_only=True):
    model: str | None = None
    input: str | list[int | str | list[int]]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, msgspec.Meta(ge=1)] | None = None
    truncate_prompt_tokens: Annotated[int, msgspec.Meta(ge=-1)] | None = None
    add_special_tokens: bool | None = None
    user: str | None = None
    priority: int | None = None
    cache_salt: str | None = None


async def embeddings(http: web.Request) -> web.Response:
    """Embed a text, or several."""
    body = await read_body(http, EmbeddingBody)
    service = service_for(http, body.model)
    request = Request(
        inputs=prompts_in(body.input, "input"),
        input_field="input",
        sampling={"max_tokens": 0},
        model=body.model,
        embed=True,
        truncate=body.truncate_prompt_tokens,
        add_special_tokens=body.add_special_tokens is not False,
        priority=body.priority or 0,
        caller=body.user or "",
        cache_salt=body.cache_salt or "",
    )
    async with generate(service, request) as reply:
        vectors = [choice.vector for choice in await reply.whole() if choice.vector is not None]
    data = [
        {"object": "embedding", "index": index, "embedding": _encoded(_shortened(vector, body.dimensions), body)}
        for index, vector in enumerate(vectors)
    ]
    usage = {"prompt_tokens": reply.usage.prompt_tokens, "total_tokens": reply.usage.prompt_tokens}
    return json_response({"object": "list", "model": body.model or service.model_name, "data": data, "usage": usage})


def _shortened(vector: NDArray[np.float32], dimensions: int | None) -> NDArray[np.float32]:
    """The leading part, at the whole vector's length. Only models trained for that keep their meaning."""
    if dimensions is None:
        return vector
    if dimensions > len(vector):
        raise InvalidParameterError("dimensions", f"dimensions is {dimensions}, and this model gives {len(vector)}")
    part = vector[:dimensions]
    return np.asarray(part * (np.linalg.norm(vector) / max(float(np.linalg.norm(part)), 1e-12)), np.float32)


def _encoded(vector: NDArray[np.float32], body: EmbeddingBody) -> Any:
    return (
        base64.b64encode(vector.astype("<f4").tobytes()).decode()
        if body.encoding_format == "base64"
        else vector.tolist()
    )

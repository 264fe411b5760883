"""POST /v1/embeddings"""

import base64
from typing import Annotated, Any, ClassVar, Literal

import msgspec
import numpy as np
from aiohttp import web
from numpy.typing import NDArray

from ...sampling import InvalidParameterError
from ..service import Admitted, Model, Request
from ..service.fields.completion import prompts_in
from ..service.fields.scoring import PoolingBody
from ..service.fields.types import Prompts
from .bodies import read_body, translate
from .replies import LazyArray, long_json_response
from .state import Answer, admit, generate, model_for


class EmbeddingBody(PoolingBody, kw_only=True):
    input: Prompts
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, msgspec.Meta(ge=1)] | None = None
    add_special_tokens: bool | None = None

    takes_token_ids: ClassVar[bool] = True

    def to_request(self) -> Request:
        inputs = prompts_in(self.input, "input")
        return self.request(inputs, "input", add_special_tokens=self.add_special_tokens is not False)


async def embeddings(http: web.Request) -> Answer:
    """Embed a text, or several."""
    body = await read_body(http, EmbeddingBody)
    model = model_for(http, body.model, ["embed"])
    admitted = await admit(http, model, await translate(http, body.to_request))
    return _whole(http, model, admitted, msgspec.structs.replace(body, input=""))


async def _whole(http: web.Request, model: Model, admitted: Admitted, body: EmbeddingBody) -> web.StreamResponse:
    async with generate(model, admitted) as reply:
        vectors = [choice.vector for choice in await reply.whole() if choice.vector is not None]
    if body.dimensions is not None and vectors and body.dimensions > len(vectors[0]):
        message = f"dimensions is {body.dimensions}, and this model gives {len(vectors[0])}"
        raise InvalidParameterError("dimensions", message)

    def entry(index: int) -> dict[str, Any]:
        vector = _shortened(vectors[index], body.dimensions)
        return {"object": "embedding", "index": index, "embedding": _encoded(vector, body)}

    data = LazyArray(entry, range(len(vectors)))
    usage = {"prompt_tokens": reply.usage.prompt_tokens, "total_tokens": reply.usage.prompt_tokens}
    name = body.model or model.name
    return await long_json_response(http, {"object": "list", "model": name, "data": data, "usage": usage})


def _shortened(vector: NDArray[np.float32], dimensions: int | None) -> NDArray[np.float32]:
    """The leading part, at the whole vector's length. Only models trained for that keep their meaning."""
    if dimensions is None:
        return vector
    part = vector[:dimensions]
    return np.asarray(part * (np.linalg.norm(vector) / max(float(np.linalg.norm(part)), 1e-12)), np.float32)


def _encoded(vector: NDArray[np.float32], body: EmbeddingBody) -> Any:
    return (
        base64.b64encode(vector.astype("<f4").tobytes()).decode()
        if body.encoding_format == "base64"
        else vector.tolist()
    )

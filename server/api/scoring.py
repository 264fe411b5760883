"""POST /v1/rerank, /v1/score and /classify"""

import secrets
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from aiohttp import web

from ..service import Admitted, Model
from ..service.fields.scoring import ClassifyBody, RerankBody, ScoreBody, Vectors
from .bodies import read_body, translate
from .replies import LazyArray, long_json_response
from .state import Answer, admit, generate, keep, model_for

_SCORING_TASKS = ("score", "embed")  # the better first


async def rerank(http: web.Request) -> Answer:
    """Order documents by their relevance to a query."""
    body = await read_body(http, RerankBody)
    model = model_for(http, body.model, _SCORING_TASKS)
    request, scores_of = await translate(http, lambda: body.to_scoring(model.classifier))
    admitted = await admit(http, model, request)
    texts, top_n = [] if body.return_documents is False else body.texts, body.top_n or None
    keep(http, sum(map(sys.getsizeof, texts)))

    def results(vectors: Vectors) -> dict[str, Any]:
        scores = scores_of(vectors)

        def entry(index: int) -> dict[str, Any]:
            document = {"document": {"text": texts[index]}} if texts else {}
            return {"index": index, **document, "relevance_score": scores[index]}

        order = sorted(range(len(scores)), key=lambda index: -scores[index])
        return {"results": LazyArray(entry, order[:top_n], at_once=1)}

    return _whole(http, model, admitted, body.model, "rerank", results)


async def score(http: web.Request) -> Answer:
    """Score pairs of texts."""
    body = await read_body(http, ScoreBody)
    model = model_for(http, body.model, _SCORING_TASKS)
    request, scores_of = await translate(http, lambda: body.to_scoring(model.classifier))

    def data(vectors: Vectors) -> dict[str, Any]:
        return _list([{"index": i, "object": "score", "score": value} for i, value in enumerate(scores_of(vectors))])

    return _whole(http, model, await admit(http, model, request), body.model, "score", data)


async def classify(http: web.Request) -> Answer:
    """Give each label's probability for a text, or for several."""
    body = await read_body(http, ClassifyBody)
    model = model_for(http, body.model, ["classify", "score"])
    admitted = await admit(http, model, await translate(http, body.to_request))
    assert model.classifier is not None, "any other model has refused the request"
    labels = model.classifier.labels
    activation = np.asarray if body.use_activation is False else model.classifier.label_activation

    def data(vectors: Vectors) -> dict[str, Any]:
        def entry(index: int) -> dict[str, Any]:
            label, probs = labels[vectors[index].argmax()], activation(vectors[index]).tolist()
            return {"index": index, "label": label, "probs": probs, "num_classes": len(labels)}

        return _list(LazyArray(entry, range(len(vectors))))

    return _whole(http, model, admitted, body.model, "classify", data)


def _list(data: object) -> dict[str, Any]:
    return {"object": "list", "created": int(time.time()), "data": data}


async def _whole(
    http: web.Request,
    model: Model,
    admitted: Admitted,
    name: str | None,
    id_prefix: str,
    write: Callable[[Vectors], dict[str, Any]],
) -> web.StreamResponse:
    async with generate(model, admitted) as reply:
        vectors = [choice.vector for choice in await reply.whole() if choice.vector is not None]
    tokens = reply.usage.prompt_tokens
    usage = {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens}
    head = {"id": f"{id_prefix}-{secrets.token_hex(16)}", "model": name or model.name}
    return await long_json_response(http, {**head, **write(vectors), "usage": usage})

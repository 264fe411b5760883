"""The fields of a request to classify texts or to score pairs, and what becomes of the model's vectors."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from ....backends.checkpoint.classifier import Classifier
from ....sampling import InvalidParameterError
from ...text.pairs import Pair
from ..request import MAX_EMBEDDED, Input, Request
from .completion import prompts_in
from .types import Name, Prompts, Text

Vectors = Sequence[NDArray[np.float32]]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**31)]  # 0 stands for no limit
Texts = Text | Annotated[list[Text], msgspec.Meta(max_length=MAX_EMBEDDED)]


class Document(msgspec.Struct):
    text: Text


class TemplateVariables(msgspec.Struct, forbid_unknown_fields=True):
    instruction: Name | None = None


class Scoring(NamedTuple):
    request: Request
    scores: Callable[[Vectors], list[float]]  # one for each pair; it holds none of the request's text


class PoolingBody(msgspec.Struct, kw_only=True):
    """What every request has whose answer is pooled from hidden states."""

    model: Name | None = None
    truncate_prompt_tokens: Annotated[int, msgspec.Meta(ge=-1)] | None = None
    user: Name | None = None
    priority: int | None = None
    cache_salt: Name | None = None

    def request(self, inputs: Sequence[Input], field: str, **more: Any) -> Request:
        return Request(
            inputs=inputs,
            input_field=field,
            sampling={"max_tokens": 0},
            model=self.model,
            embed=True,
            truncate=self.truncate_prompt_tokens,
            priority=self.priority or 0,
            caller=self.user or "",
            cache_salt=self.cache_salt or "",
            **more,
        )


class ClassifyBody(PoolingBody, kw_only=True):
    input: Prompts
    add_special_tokens: bool | None = None
    use_activation: bool | None = None
    truncation_side: Literal["right"] | None = None

    takes_token_ids: ClassVar[bool] = True

    def to_request(self) -> Request:
        inputs = prompts_in(self.input, "input")
        return self.request(inputs, "input", classify=True, add_special_tokens=self.add_special_tokens is not False)


class PairsBody(PoolingBody, kw_only=True):
    use_activation: bool | None = None
    truncation_side: Literal["right"] | None = None
    instruction: Name | None = None
    chat_template_kwargs: TemplateVariables | None = None
    max_tokens_per_query: Count | None = None
    max_tokens_per_doc: Count | None = None

    def scoring(self, queries: list[str], documents: list[str], field: str, classifier: Classifier | None) -> Scoring:
        """Pairs one query with each document, or else each query with its own. `field` names the documents."""
        if not documents:
            raise InvalidParameterError(field, f"{field} must not be empty")
        if len(queries) not in (1, len(documents)):
            raise InvalidParameterError(field, f"{len(queries)} queries cannot pair with {len(documents)} in {field}")
        if classifier is None:
            return self._by_cosine(queries, documents, field)
        if (labels := len(classifier.labels)) != 1:
            raise InvalidParameterError("model", f"this model has {labels} labels, and a score needs 1; use /classify")
        instruction = self.instruction or (self.chat_template_kwargs or TemplateVariables()).instruction
        options = (instruction or None, self.max_tokens_per_query or None, self.max_tokens_per_doc or None)
        pairs = [Pair(queries[index % len(queries)], text, *options) for index, text in enumerate(documents)]
        activation = np.asarray if self.use_activation is False else classifier.score_activation
        request = self.request(pairs, field, classify=True)
        return Scoring(request, lambda vectors: [float(activation(logits)[0]) for logits in vectors])

    def _by_cosine(self, queries: list[str], documents: list[str], field: str) -> Scoring:
        for name in ("instruction", "chat_template_kwargs", "max_tokens_per_query", "max_tokens_per_doc"):
            if getattr(self, name):
                raise InvalidParameterError(name, f"{name} applies to rerankers, and this model is not one")
        count = len(documents)

        def cosines(vectors: Vectors) -> list[float]:
            units = np.stack(vectors)
            units /= np.maximum(np.linalg.norm(units, axis=1, keepdims=True), 1e-12)
            return list((units[:count] * units[count:]).sum(axis=1).tolist())

        return Scoring(self.request([*documents, *queries], field), cosines)  # so an error's index is a document's own


class ScoreBody(PairsBody, kw_only=True):
    """vLLM has had several names for the two sides."""

    queries: Texts | None = None
    documents: Texts | None = None
    items: Texts | None = None
    text_1: Texts | None = None
    text_2: Texts | None = None
    data_1: Texts | None = None
    data_2: Texts | None = None

    def to_scoring(self, classifier: Classifier | None) -> Scoring:
        _, queries = self._one_of("queries", "text_1", "data_1")
        field, documents = self._one_of("documents", "items", "text_2", "data_2")
        return self.scoring(queries, documents, field, classifier)

    def _one_of(self, *names: str) -> tuple[str, list[str]]:
        given = [name for name in names if getattr(self, name) is not None]
        if len(given) != 1:
            raise InvalidParameterError((given or names)[0], f"give exactly one of {', '.join(names)}")
        value = getattr(self, given[0])
        return given[0], [value] if isinstance(value, str) else value


class RerankBody(PairsBody, kw_only=True):
    query: Text
    documents: Text | Annotated[list[Text | Document], msgspec.Meta(max_length=MAX_EMBEDDED)]
    top_n: Count | None = None
    return_documents: bool | None = None

    @property
    def texts(self) -> list[str]:
        documents = [self.documents] if isinstance(self.documents, str) else self.documents
        return [each if isinstance(each, str) else each.text for each in documents]

    def to_scoring(self, classifier: Classifier | None) -> Scoring:
        return self.scoring([self.query], self.texts, "documents", classifier)

"""From a request's inputs to checked prompts. Slow enough to belong off the event loop."""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from ...backends import Capability, Limits, StartupError
from ...backends.checkpoint.classifier import Classifier
from ...sampling import InvalidParameterError, SamplingParams
from ...sampling.params import check_token_ids
from ...sampling.token_rules import TokenRules
from ..text.chat import Conversation
from ..text.infill import Infill
from ..text.model_text import ModelText
from ..text.pairs import Pair, pair_encoder
from ..text.reasoning import Reasoning
from ..text.tokenizer import Prompt
from ..text.windows import UnbrokenTextError
from .checks import ContextLengthError, check_capabilities, check_logprob_count, checked_params, too_long
from .request import Input, Request
from .token_rules import RuleWriter

if TYPE_CHECKING:
    from .image_prompts import ImagePrompter, PlacedImage

MAX_REQUEST_TOKENS = 2**22  # in all its prompts
MAX_TOKENIZED = 2**20  # for a request that only tokenizes, unless the context is longer
MAX_DETOKENIZED_BYTES = 2**24
_MIN_RENDERED = 2**22  # characters that a template may make of any request, and twice its size more


@dataclass(frozen=True)
class Prepared:
    prompt: Prompt
    params: SamplingParams
    reasoning: Reasoning
    rules: TokenRules | None = None
    images: Sequence["PlacedImage"] = ()


class Preparer:
    def __init__(
        self,
        text: ModelText,
        limits: Limits,
        backend_name: str,
        variables: Mapping[str, Any],
        images: "ImagePrompter | None" = None,
        classifier: Classifier | None = None,
    ) -> None:
        self._images = images
        self._classifier = classifier
        self._pairs = pair_encoder(text, classifier) if classifier else None
        self._text = text
        self._limits = limits
        self._backend_name = backend_name
        self._variables = variables  # for the chat template, under a request's own
        if variables:
            try:
                text.chat.render(Conversation(messages=[{"role": "user", "content": "Hello"}], variables=variables))
            except InvalidParameterError as error:
                raise StartupError(f"--default-chat-template-kwargs: {error}") from None

    def prepare(self, request: Request) -> list[Prepared]:
        """Render, tokenize and check each of a request's prompts."""
        self._check_task(request)
        writer = RuleWriter(request, self._text, self._limits, self._backend_name)
        prepared: list[Prepared] = []
        total = 0
        for index, source in enumerate(request.inputs):
            with _naming(request, index):
                prompt, images = (
                    self._with_images(request, source) if request.images else (self._fitted(request, source), [])
                )
                params = checked_params(request, prompt, self._text.defaults, self._limits)
            total += len(prompt.tokens) * (request.n if request.return_token_ids else 1)
            _check_total(request, total, max(MAX_REQUEST_TOKENS, self._limits.max_model_len))
            check_capabilities(request, params, self._limits, self._backend_name)
            reasoning = self._text.chat.reasoning_after(prompt) if isinstance(source, Conversation) else Reasoning.NONE
            if isinstance(source, Infill) and not (params.ignore_eos or request.has_grammar):
                ends = {id_ for id_ in self._text.infill.end_ids if id_ < self._limits.vocab_size}
                params = replace(params, stop_token_ids=params.stop_token_ids | ends)
            rules = writer.rules_for(prompt, params, reasoning)
            prompt = prompt._replace(tokens=array("i", prompt.tokens))
            prepared.append(Prepared(prompt, params, reasoning, rules, images))
        check_logprob_count(request, [(one.prompt, one.params) for one in prepared])
        return prepared

    def tokenize(self, request: Request) -> list[Sequence[int]]:
        """The prompts' tokens, even where they do not fit the context."""
        limit = max(MAX_TOKENIZED, self._limits.max_model_len)
        prompts: list[Sequence[int]] = []
        total = 0
        for source in request.inputs:
            is_whole = request.truncate is None or request.images
            prompt = self._encode(request, source, limit - total) if is_whole else self._fitted(request, source)
            tokens = prompt.tokens
            total += len(tokens)
            _check_total(request, total, limit)
            if tokens is source:
                check_token_ids(request.input_field, tokens, self._limits.vocab_size)
            prompts.append(array("i", tokens))
        return prompts

    def detokenize(self, tokens: Sequence[int]) -> str:
        tokenizer = self._text.tokenizer
        check_token_ids("tokens", tokens, self._limits.vocab_size)
        if sum(len(tokenizer.bytes_of(token)) for token in tokens) > MAX_DETOKENIZED_BYTES:
            raise InvalidParameterError("tokens", f"tokens stand for more than {MAX_DETOKENIZED_BYTES} bytes of text")
        return str(tokenizer.inner.decode_batch([tokens], skip_special_tokens=False)[0])

    def _check_task(self, request: Request) -> None:
        if self._classifier:
            problem = None if request.classify else "gives only scores, at /v1/rerank, /v1/score and /classify"
        elif Capability.POOLING not in self._limits.capabilities:
            wanted = "scores; if it is a reranker, start it with --task classify" if request.classify else "embeddings"
            problem = f"generates text, and gives no {wanted}" if request.embed else None
        elif request.classify:
            problem = "gives embeddings, and is no classifier"
        else:
            problem = None if request.embed else "gives only embeddings, at /v1/embeddings"
        if problem:
            raise InvalidParameterError("model", f"this model, on the {self._backend_name} backend, {problem}")

    def _fitted(self, request: Request, source: Input) -> Prompt:
        """Tokenize a prompt, and truncate or refuse it if it is too long. Tokenizing stops soon after the limit."""
        context = self._limits.max_model_len
        keep = request.truncate
        if keep == -1:
            asked = 1 if request.clamps_max_tokens else request.sampling.get("max_tokens", request.default_max_tokens)
            keep = context if request.embed else max(context - (asked or 1), 1)
        if keep is None or keep > context:
            prompt = self._encode(request, source, context)
        elif request.keeps_end:
            limit = max(MAX_TOKENIZED, context)
            whole = self._encode(request, source, limit)
            _check_total(request, limit + 1 if whole.is_partial else len(whole.tokens), limit)
            # A conversation's text is kept for its ending, which says whether reasoning is open. None is echoed.
            prompt = _ending_of(whole, keep, whole.text if isinstance(source, Conversation) else None)
        else:
            prompt = _truncated(self._encode(request, source, keep, cuts_pair=True), keep)
        if len(prompt.tokens) > context:
            raise too_long(request, len(prompt.tokens), self._limits, is_partial=prompt.is_partial)
        return _without_padding(prompt, self._classifier.padding) if self._classifier else prompt

    def _with_images(self, request: Request, source: Input) -> tuple[Prompt, list["PlacedImage"]]:
        """As `_fitted`. Such a prompt is never truncated, which could cut an image."""
        assert self._images
        context = self._limits.max_model_len
        prompt = self._encode(request, source, context)
        if len(prompt.tokens) > context:
            raise too_long(request, len(prompt.tokens), self._limits, is_partial=prompt.is_partial)
        if request.truncate not in (None, -1) and len(prompt.tokens) > (request.truncate or 0):
            raise InvalidParameterError("truncate_prompt_tokens", "a prompt with images cannot be truncated")
        return prompt, self._images.place(request, prompt)

    def _encode(self, request: Request, source: Input, limit: int, *, cuts_pair: bool = False) -> Prompt:
        try:
            if isinstance(source, Pair):
                assert self._pairs
                return self._pairs.encode(source, limit, cuts_pair)
            if isinstance(source, Conversation):
                source = replace(source, variables={**self._variables, **source.variables})
                if self._images and request.images:
                    return self._images.encode(request, source, _MIN_RENDERED + 2 * request.size, limit)
                return self._text.chat.encode(self._text.chat.render(source, _MIN_RENDERED + 2 * request.size), limit)
            if isinstance(source, Infill):
                return self._text.infill.encode(source, add_special_tokens=request.add_special_tokens, limit=limit)
            if isinstance(source, str):
                text = self._text.for_embedding(source) if request.embed else source
                return self._text.tokenizer.prompt(text, add_special_tokens=request.add_special_tokens, limit=limit)
        except UnbrokenTextError as error:
            raise InvalidParameterError(request.input_field, f"{request.input_field} {error}") from None
        return Prompt(source)


@contextmanager
def _naming(request: Request, index: int) -> Iterator[None]:
    """Say which of several inputs is too long, empty or not made of the model's tokens."""
    try:
        yield
    except InvalidParameterError as error:
        if len(request.inputs) > 1 and (isinstance(error, ContextLengthError) or error.param == request.input_field):
            error.args = (f"in {request.input_field}[{index}], {error}",)
        raise


def _truncated(prompt: Prompt, length: int) -> Prompt:
    """Cut a prompt to `length`, keeping its start and whatever the tokenizer put at its end."""
    if len(prompt.tokens) <= length:
        return prompt
    ending = prompt.tokens[len(prompt.tokens) - min(prompt.appended, length) :]
    return Prompt([*prompt.tokens[: length - len(ending)], *ending])


def _without_padding(prompt: Prompt, padding: int | None) -> Prompt:
    end = len(prompt.tokens)
    while end > 1 and prompt.tokens[end - 1] == padding:
        end -= 1
    return prompt._replace(tokens=prompt.tokens[:end])


def _ending_of(prompt: Prompt, length: int, text: str | None) -> Prompt:
    """Cut a prompt to `length`, keeping its end and whatever the tokenizer put at its start."""
    if len(prompt.tokens) <= length:
        return prompt
    added = min(prompt.added, length)
    return Prompt([*prompt.tokens[:added], *prompt.tokens[len(prompt.tokens) - length + added :]], text, added)


def _check_total(request: Request, tokens: int, limit: int) -> None:
    if tokens > limit:
        raise InvalidParameterError(request.input_field, f"{request.input_field} exceeds the limit of {limit} tokens")

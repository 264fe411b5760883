"""From a query and a document to the one prompt that a reranker was trained to judge."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from ...backends.checkpoint import Fields
from ...backends.checkpoint.classifier import Classifier
from ...sampling import InvalidParameterError
from .markers import MarkerGuard, Variables
from .model_text import ModelText
from .tokenizer import Prompt, Tokenizer
from .windows import token_runs

Template = Callable[[Variables], str]

# The words that Qwen3-Reranker was trained on. Its first release has them only in its model card.
_QWEN_START = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: '
)
_QWEN_END = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_QWEN_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_QWEN_QUERY = re.compile(re.escape(_QWEN_START) + "(.{0,4096}?)\n<Query>: (.*)", re.DOTALL)


@dataclass(frozen=True)
class Pair:
    query: str
    document: str
    instruction: str | None = None
    query_tokens: int | None = None  # the most that are kept
    document_tokens: int | None = None


_PROBE = Pair("queryprobe", "documentprobe", "instructionprobe")


def pair_encoder(text: ModelText, classifier: Classifier) -> "_Joined | _Templated":
    """Its `encode` takes a pair, the most tokens for the prompt, and whether to cut it or let it come out longer."""
    template = _template_of(text, classifier)
    return _Joined(text) if template is None else _Templated(text, template)


class _Joined:
    """Two texts among the tokenizer's own special tokens, as in `[CLS] query [SEP] document [SEP]`."""

    def __init__(self, text: ModelText) -> None:
        self._text = text
        tokenizer = text.tokenizer.inner
        word = f"a {tokenizer.id_to_token(0)}"
        sample = tokenizer.encode(word, word)
        own = [index for index, is_added in enumerate(sample.special_tokens_mask) if not is_added]
        first_end, second_start = own[len(own) // 2 - 1] + 1, own[len(own) // 2]
        self._added = sample.ids[: own[0]], sample.ids[first_end:second_start], sample.ids[own[-1] + 1 :]
        inputs = Fields.read(text.folder / "tokenizer_config.json", optional=True).get("model_input_names", list, None)
        types = sample.type_ids[first_end:] if inputs is None or "token_type_ids" in inputs else []
        self._type_offset = types.index(1) if 1 in types else None  # from the first text's end

    def encode(self, pair: Pair, limit: int, truncate: bool) -> Prompt:
        if pair.instruction is not None:
            raise _no_instruction()
        texts = self._text.for_embedding(pair.query), self._text.in_its_case(pair.document)
        first, second = (self._text.tokenizer.prompt(each, add_special_tokens=False, limit=limit) for each in texts)
        before, between, after = self._added
        lengths = len(first.tokens[: pair.query_tokens]), len(second.tokens[: pair.document_tokens])
        if truncate:
            lengths = _longest_first(*lengths, _room(limit, sum(map(len, self._added))))
        start = [*before, *first.tokens[: lengths[0]]]
        return Prompt(
            [*start, *between, *second.tokens[: lengths[1]], *after],
            is_partial=first.is_partial or second.is_partial,
            second_start=0 if self._type_offset is None else len(start) + self._type_offset,
        )


class _Templated:
    """Messages with the roles `query` and `document`, after any `system` one with the instruction."""

    def __init__(self, text: ModelText, template: Template) -> None:
        self._text = text
        self._template = template
        self._guard = MarkerGuard(text.tokenizer, "".join(text.template.sources.values()) + " 'query' 'document'")
        sample = template(_variables(_PROBE))
        self._takes_instruction = str(_PROBE.instruction) in sample
        self._own_tokens = len(text.tokenizer.encode(template(_variables(Pair("", "", "a")))).ids)
        self._is_qwens = sample.startswith(_QWEN_START)
        self._ending = text.tokenizer.encode(re.split(f"{_PROBE.query}|{_PROBE.document}", sample)[-1]).ids

    def encode(self, pair: Pair, limit: int, truncate: bool) -> Prompt:
        if pair.instruction is not None and not self._takes_instruction:
            raise _no_instruction()
        if truncate:
            _room(limit, self._own_tokens)
        pair = _unwrapped(pair) if self._is_qwens else pair
        query = _cut(self._text.tokenizer, pair.query, min(pair.query_tokens or limit, limit))
        document = _cut(self._text.tokenizer, pair.document, min(pair.document_tokens or limit, limit))
        variables = _variables(Pair(query, document, pair.instruction or self._text.default_prompt))
        if self._text.allows_markers:
            prompt = self._text.tokenizer.prompt(self._template(variables), add_special_tokens=False, limit=limit)
        else:
            prompt = self._guard.encode(self._guard.render(self._template, variables), limit)
        if truncate and len(prompt.tokens) > limit:  # the model answers after the ending, so that stays
            return Prompt([*prompt.tokens[: limit - len(self._ending)], *self._ending])
        return Prompt(prompt.tokens, is_partial=prompt.is_partial or (query, document) != (pair.query, pair.document))


def _template_of(text: ModelText, classifier: Classifier) -> Template | None:
    """The model's own, if it shows both texts of a pair. Else Qwen3-Reranker's for its family, or none."""
    settings = Fields.read(text.folder / "sentence_bert_config.json", optional=True)
    options = settings.section("processing_kwargs").section("chat_template").values

    def own(variables: Variables) -> str:
        return text.template.render({**options, **variables})

    source = "".join(text.template.sources.values())
    is_qwen = classifier.family == "qwen3" and bool(classifier.answers or source)
    with suppress(InvalidParameterError):
        sample = own(_variables(_PROBE))
        # A template for chat may print any role, and Qwen's rerankers were trained on no such prompt.
        if _PROBE.query in sample and _PROBE.document in sample and ("query" in source.lower() or not is_qwen):
            return own
    return _qwen_prompt if is_qwen else None


def _variables(pair: Pair) -> Variables:
    turns = {"system": pair.instruction or None, "query": pair.query, "document": pair.document}
    messages = [{"role": role, "content": content} for role, content in turns.items() if content is not None]
    return {"messages": messages, **({"instruction": pair.instruction} if pair.instruction else {})}


def _qwen_prompt(variables: Variables) -> str:
    query, document = (turn["content"] for turn in variables["messages"][-2:])
    instruction = variables.get("instruction", _QWEN_INSTRUCTION)
    return f"{_QWEN_START}{instruction}\n<Query>: {query}\n<Document>: {document}{_QWEN_END}"


def _unwrapped(pair: Pair) -> Pair:
    """The bare texts, where a client has put Qwen's words around them, as it must for a server that only joins them."""
    if not (pair.document.endswith(_QWEN_END) and (match := _QWEN_QUERY.match(pair.query))):
        return pair
    document = pair.document.removeprefix("<Document>: ").removesuffix(_QWEN_END)
    return replace(pair, query=match[2].removesuffix("\n"), document=document, instruction=match[1])


def _no_instruction() -> InvalidParameterError:
    return InvalidParameterError("instruction", "this model's prompt has no place for an instruction")


def _room(limit: int, own_tokens: int) -> int:
    """The tokens left for the two texts. With none, every pair would get the same score."""
    if limit < own_tokens + 2:
        message = f"a limit of {limit} tokens leaves no room for the texts beside the prompt's own {own_tokens}"
        raise InvalidParameterError("truncate_prompt_tokens", message)
    return limit - own_tokens


def _cut(tokenizer: Tokenizer, source: str, tokens: int) -> str:
    """The start of a text that makes up that many tokens."""
    if len(source) <= tokens // 4:  # too short to have more
        return source
    for window, indices in token_runs(tokenizer.inner, source, tokens):
        if len(indices) > tokens:
            return source[: window.characters(indices.start + tokens - 1).stop]
        tokens -= len(indices)
    return source


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """The lengths to which `tokenizers` cuts two texts: the longer gives way, until each has half of the room."""
    if first + second <= room:
        return first, second
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)

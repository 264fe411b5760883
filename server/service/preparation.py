"""From a request's inputs to checked prompts. Slow enough to belong off the event loop."""

from dataclasses import dataclass

from ...backends import Capability, Limits
from ...sampling import Grammar, InvalidParameterError, SamplingParams
from ..text.chat import Conversation
from ..text.grammars import GrammarCompiler
from ..text.model_text import ModelText
from ..text.reasoning import Reasoning
from ..text.tokenizer import Prompt
from .checks import check_capabilities, check_logprob_count, checked_params
from .request import Input, Request


@dataclass(frozen=True)
class Prepared:
    prompt: Prompt
    params: SamplingParams
    grammar: Grammar | None
    reasoning: Reasoning


class Preparer:
    def __init__(self, text: ModelText, limits: Limits, backend_name: str) -> None:
        self._text, self._limits, self._backend_name = text, limits, backend_name
        self._grammars = GrammarCompiler(text.tokenizer, limits.vocab_size, text.end_ids(limits.vocab_size))

    def prepare(self, request: Request) -> list[Prepared]:
        if request.embed != (Capability.POOLING in self._limits.capabilities):
            problem = (
                "generates text, and gives no embeddings"
                if request.embed
                else "gives only embeddings, at /v1/embeddings"
            )
            raise InvalidParameterError("model", f"this model, on the {self._backend_name} backend, {problem}")
        prepared: list[Prepared] = []
        for source in request.inputs:
            prompt = self._truncated(self.encode(request, source), request.truncate)
            params = checked_params(request, prompt, self._text.defaults, self._limits)
            check_capabilities(Capability.needed_by(params) | _needs(request), self._limits, self._backend_name)
            reasoning = self._text.chat.reasoning_after(prompt) if isinstance(source, Conversation) else Reasoning.NONE
            grammar = prepared[0].grammar if prepared else self._compile(request, reasoning)
            prepared.append(Prepared(prompt, params, grammar, reasoning))
        check_logprob_count(request, [(one.prompt, one.params) for one in prepared])
        return prepared

    def encode(self, request: Request, source: Input) -> Prompt:
        if isinstance(source, Conversation):
            return self._text.chat.encode(self._within_reach(request, self._text.chat.render(source)))
        if isinstance(source, str):
            text = source if request.truncate else self._within_reach(request, source)
            text = self._text.for_embedding(text) if request.embed else text
            return self._text.tokenizer.prompt(text, add_special_tokens=request.add_special_tokens)
        return Prompt(source)

    def _truncated(self, prompt: Prompt, length: int | None) -> Prompt:
        """Keeps the start, and whatever the tokenizer put at the end."""
        if length is None:
            return prompt
        length = self._limits.max_model_len if length < 0 else length
        if len(prompt.tokens) <= length:
            return prompt
        ending = prompt.tokens[len(prompt.tokens) - min(prompt.appended, length) :]
        return Prompt([*prompt.tokens[: length - len(ending)], *ending])

    def _compile(self, request: Request, reasoning: Reasoning) -> Grammar | None:
        return self._grammars.compile(request.output_format, request.tool_use, self._text.chat.call_format, reasoning)

    def _within_reach(self, request: Request, text: str) -> str:
        """Refuses, without tokenizing it, a text that no tokenization could fit in the context."""
        context = self._limits.max_model_len
        if len(text) > max(context, 4096) * self._text.longest_token:
            raise InvalidParameterError(
                request.input_field,
                f"the prompt has {len(text)} characters, and this model's maximum context length is {context} tokens",
            )
        return text


def _needs(request: Request) -> set[Capability]:
    needs = {
        Capability.GRAMMAR: request.has_grammar,
        Capability.CACHE_SALT: request.cache_salt,
        Capability.BEAM_SEARCH: request.length_penalty is not None,
    }
    return {capability for capability, needed in needs.items() if needed}

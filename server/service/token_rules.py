"""From a request's `allowed_token_ids`, `bad_words` and thinking budget to the sampler's rules."""

from ...backends import Capability, Limits
from ...backends.machine.threads import check_interrupt
from ...sampling import SamplingParams
from ...sampling.params import check_token_ids
from ...sampling.token_rules import BadWords, ThinkingBudget, TokenRules, as_bits
from ..text.chat import Conversation
from ..text.model_text import ModelText
from ..text.reasoning import CHANNELS, Reasoning
from ..text.tokenizer import Prompt
from .checks import unsupported
from .request import Request

_ENDING_TOKENS = 64  # of a prompt: enough to hold any marker


class RuleWriter:
    """Writes one request's rules. Its prompts share what does not depend on them."""

    def __init__(self, request: Request, text: ModelText, limits: Limits, backend_name: str) -> None:
        self._request = request
        self._text = text
        self._limits = limits
        self._backend_name = backend_name
        self._allowed = self._bad_words = None
        if request.allowed_token_ids:
            self._require("allowed_token_ids")
            check_token_ids("allowed_token_ids", request.allowed_token_ids, limits.vocab_size)
            self._allowed = as_bits(request.allowed_token_ids, limits.vocab_size)
        if request.bad_words:
            self._require("bad_words")
            spellings = (space + word.lstrip() for word in request.bad_words for space in ("", " "))
            self._bad_words = BadWords(filter(None, map(self._drawable_ids, spellings)))

    def rules_for(self, prompt: Prompt, params: SamplingParams, reasoning: Reasoning) -> TokenRules | None:
        budget = self._budget(prompt, params, reasoning)
        if budget is None and self._allowed is None and self._bad_words is None:
            return None
        return TokenRules(allowed=self._allowed, bad_words=self._bad_words, budget=budget)

    def _budget(self, prompt: Prompt, params: SamplingParams, reasoning: Reasoning) -> ThinkingBudget | None:
        """None where there is no reasoning to bound, or `max_tokens` bounds it already."""
        request = self._request
        tokenizer = self._text.tokenizer
        form = self._text.chat.reply_format.reasoning
        if request.thinking_budget is None or request.thinking_budget >= params.max_tokens or form is None:
            return None
        if not isinstance(request.inputs[0], Conversation):
            ending = b"".join(map(tokenizer.bytes_of, prompt.tokens[-_ENDING_TOKENS:]))
            reasoning = form.after(ending.decode(errors="replace"))
        is_lacking = Capability.TOKEN_RULES not in self._limits.capabilities
        if reasoning is Reasoning.NONE or (is_lacking and request.budget_is_a_target):
            return None
        self._require("thinking_token_budget")
        start_ids = tokenizer.encode(form.start).ids
        markers = self._text.chat.reasoning_markers
        return ThinkingBudget(
            tokens=request.thinking_budget,
            start_ids=() if reasoning is Reasoning.OPEN else start_ids,
            end_ids=self._text.chat.reasoning_end_ids,
            # Where a marker has a token, its letters are only text.
            spell=lambda token: b"\xff%d\xff" % token if token in markers else tokenizer.bytes_of(token),
            reopening=BadWords([start_ids[:-1]] if form is CHANNELS else []),  # only Harmony's models reason again
        )

    def _drawable_ids(self, word: str) -> list[int]:
        check_interrupt()
        ids = self._text.tokenizer.encode(word).ids
        return ids if max(ids, default=0) < self._limits.vocab_size else []

    def _require(self, field: str) -> None:
        if Capability.TOKEN_RULES not in self._limits.capabilities:
            raise unsupported(field, field, self._backend_name)

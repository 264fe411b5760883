"""Turns one job's tokens into the text of one choice."""

from ...sampling import SamplingParams, TokenLogprobs
from ..engine import Output
from ..text.chat import Conversation
from ..text.detokenizer import Detokenizer
from ..text.stops import StopScanner
from ..text.tokenizer import Prompt, Tokenizer
from .request import Delta, Request, ScoredToken


class Choice:
    def __init__(
        self, request: Request, prompt: Prompt, params: SamplingParams, tokenizer: Tokenizer, end_ids: frozenset[int]
    ) -> None:
        self._request, self._prompt, self._params = request, prompt, params
        source = request.inputs[0]
        new_message = isinstance(source, Conversation) and not source.continue_final_message
        self._detokenizer = Detokenizer(tokenizer, starts_text=request.echo or new_message)
        self._stop_ids = params.stop_ids(end_ids)
        self._hidden = tokenizer.markers if request.skip_special_tokens else {}
        self._stops = StopScanner(request.stops) if request.stops else None
        self._to_echo = request.echo
        self._offset = 0
        self.token_count = 0

    def read(self, output: Output) -> Delta:
        """A stop string ends the choice, and any tokens after it are dropped."""
        delta = Delta(output.index, finish_reason=output.finish_reason)
        if self._to_echo:
            self._echo(output, delta)
        for index, token in enumerate(output.tokens):
            self.token_count += 1
            hidden = token in self._hidden or (token in self._stop_ids and not self._request.include_stop)
            text = "" if hidden else self._detokenizer.push(token)
            if output.logprobs:
                self._score(delta, token, text, output.logprobs[index])
            if self._add(delta, text):
                return delta
        if delta.finish_reason and not self._add(delta, self._detokenizer.flush()) and self._stops:
            delta.text += self._stops.flush()
        return delta

    def _add(self, delta: Delta, text: str) -> bool:
        """Whether the text completed a stop string."""
        if self._stops is None or self.token_count <= self._params.min_tokens:
            delta.text += text
            return False
        delta.text += self._stops.push(text)
        if self._stops.found is None:
            return False
        delta.finish_reason, delta.stop_string = "stop", self._stops.found
        delta.text += self._stops.found if self._request.include_stop else ""
        return True

    def _echo(self, output: Output, delta: Delta) -> None:
        self._to_echo = False
        prompt = self._prompt
        texts = [""] * prompt.added + [self._detokenizer.push(token) for token in prompt.tokens[prompt.added :]]
        delta.text = "".join(texts) if prompt.text is None else prompt.text
        if self._params.prompt_logprobs:
            for token, text, logprobs in zip(prompt.tokens, texts, [None, *output.prompt_logprobs], strict=True):
                self._score(delta, token, text, logprobs)
        self._offset = len(delta.text)

    def _score(self, delta: Delta, token: int, text: str, logprobs: TokenLogprobs | None) -> None:
        delta.scored.append(ScoredToken(token, text, self._offset, logprobs))
        self._offset += len(text)

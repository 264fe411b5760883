"""Turns one job's tokens into the text of one choice."""

from ...sampling import TokenLogprobs
from ..engine import Output
from ..text.chat import Conversation
from ..text.detokenizer import Detokenizer
from ..text.model_text import ModelText
from ..text.reasoning import END_THINK, THINK, Reasoning
from ..text.reply_parser import ReplyParser
from ..text.stops import StopScanner
from .preparation import Prepared
from .request import Delta, Request, ScoredToken


class Choice:
    def __init__(self, request: Request, prepared: Prepared, text: ModelText) -> None:
        self._request, self._prompt, self._params = request, prepared.prompt, prepared.params
        source, use, form = request.inputs[0], request.tool_use, text.chat.call_format
        new_message = isinstance(source, Conversation) and not source.continue_final_message
        self._detokenizer = Detokenizer(text.tokenizer, starts_text=request.echo or new_message)
        self._stop_ids = prepared.params.stop_ids(text.defaults.end_ids)
        self._stops = StopScanner(request.stops) if request.stops else None
        self._hidden = text.tokenizer.markers if request.skip_special_tokens else {}
        self._parser: ReplyParser | None = None
        if use.tools or prepared.reasoning is not Reasoning.NONE:
            self._parser = ReplyParser(
                prepared.reasoning, form, use.tools, one_call=not use.parallel, required=use.required
            )
            markup = f"{THINK}{END_THINK}[CALL_ID]{form.write('', '')}"  # the parser has to see these
            self._hidden = {token: marker for token, marker in self._hidden.items() if marker not in markup}
        self._to_echo = request.echo
        self._offset = 0
        self.prompt_length = len(prepared.prompt.tokens)
        self.token_count = self.reasoning_tokens = 0

    def read(self, output: Output) -> Delta:
        """A stop string ends the choice, as does the only call allowed. Any tokens after that are dropped."""
        delta = Delta(output.index, parsed=None if self._parser is None else [])
        delta.cumulative_logprob, delta.vector = output.cumulative_logprob, output.vector
        if self._to_echo:
            self._echo(output, delta)
        for index, token in enumerate(output.tokens):
            self.token_count += 1
            hidden = token in self._hidden or (token in self._stop_ids and not self._request.include_stop)
            text = "" if hidden else self._detokenizer.push(token)
            if output.logprobs:
                self._score(delta, token, text, output.logprobs[index])
            self._add(delta, text)
            if delta.finish_reason:
                break
        else:
            if output.finish_reason:
                self._add(delta, self._detokenizer.flush())
            if output.finish_reason and not delta.finish_reason:
                self._show(delta, self._stops.flush() if self._stops else "")
                delta.finish_reason = output.finish_reason
        if delta.finish_reason and self._parser is not None and delta.parsed is not None:
            delta.parsed += self._parser.push("", last=True)
            if self._parser.last_call_closed and delta.finish_reason == "stop" and not delta.stop_string:
                delta.finish_reason = "tool_calls"
        return delta

    def _add(self, delta: Delta, text: str) -> None:
        if self._stops is None or self.token_count <= self._params.min_tokens:
            self._show(delta, text)
            return
        self._show(delta, self._stops.push(text))
        if self._stops.found is not None:
            self._show(delta, self._stops.found if self._request.include_stop else "")
            delta.finish_reason, delta.stop_string = "stop", self._stops.found

    def _show(self, delta: Delta, text: str) -> None:
        delta.text += text
        if self._parser is not None and delta.parsed is not None and text:
            was_reasoning = self._parser.is_reasoning
            delta.parsed += self._parser.push(text)
            self.reasoning_tokens += was_reasoning or self._parser.is_reasoning
            if self._parser.finished:
                delta.finish_reason = "stop"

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

"""Turns one job's tokens into the text of one choice."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from ...sampling import TokenLogprobs
from ..engine import Output
from ..text.chat import Conversation
from ..text.detokenizer import Detokenizer
from ..text.model_text import ModelText
from ..text.reply_parser import ReplyParser
from ..text.stops import StopScanner
from ..text.tokenizer import Prompt
from ..text.tools.schemas import Signature
from .preparation import Prepared
from .request import Delta, Request, ScoredPrompt, ScoredToken
from .resumption import ids_from

PORTION = 512  # tokens and logprobs in one delta: a few milliseconds of work


class Echo(NamedTuple):
    """A prompt's text, which all its choices share."""

    text: str
    detokenizer: Detokenizer  # as it stands after the prompt

    @staticmethod
    def of(prompt: Prompt, text: ModelText) -> "Echo":
        detokenizer = Detokenizer(text.tokenizer, starts_text=True)
        detokenized = "".join(map(detokenizer.push, prompt.tokens[prompt.added :]))
        return Echo(detokenized if prompt.text is None else prompt.text, detokenizer)


class Choice:
    """Detokenizes one job's outputs, and finds its stop strings, reasoning and tool calls.

    It outlives its request, and so keeps none of that request's long text but an echo.
    """

    def __init__(
        self,
        request: Request,
        prepared: Prepared,
        text: ModelText,
        tools: Mapping[str, Signature],
        echo: Echo | None,
        index: int,
    ) -> None:
        self._prompt = prepared.prompt._replace(text=None)
        self._params = prepared.params
        self._include_stop = request.include_stop
        self._alternatives: int | None = request.sampling.get("logprobs")  # the prompt's logprobs may need more
        self._scores_echo = bool(request.sampling.get("prompt_logprobs"))
        self._gives_prompt_logprobs = request.prompt_logprobs is not None
        self._gives_ids = request.return_token_ids
        self.has_begun = False
        source = request.inputs[0]
        use = request.tool_use
        form = text.chat.reply_format
        new_message = isinstance(source, Conversation) and not source.continue_final_message
        self._detokenizer = Detokenizer(text.tokenizer, starts_text=request.echo or new_message)
        self._stop_ids = prepared.params.stop_ids(text.defaults.end_ids)
        self._stops = StopScanner(request.stops) if request.stops else None
        self._hidden = text.tokenizer.special if request.skip_special_tokens else {}
        self._parser: ReplyParser | None = None
        self._markers: dict[int, str] = {}  # which the parser has to see
        self._length = 0  # of the text so far
        if tools or (form.reasoning and isinstance(source, Conversation)):
            new_id = partial(next, ids_from(request.nonce, f"calls of {index}"))
            self._parser = ReplyParser(
                form, prepared.reasoning, tools, one_call=not use.parallel, required=use.required, new_id=new_id
            )
            self._markers = text.chat.reasoning_markers | (text.chat.call_markers if tools else {})
        self._echo = echo  # until it has been given
        self._position = 0  # in the tokens of the output, or of the echo, that is being read
        self._offset = 0
        self._scored: list[ScoredToken] = []
        self.entries_per_token = 1 + (self._params.logprobs or 0)
        self._portion = PORTION // self.entries_per_token
        self.prompt_length = len(prepared.prompt.tokens)
        self.token_count = self.reasoning_tokens = 0

    def read(self, output: Output) -> tuple[Delta, bool]:
        """The next portion of an output, and whether that has used it up.

        A stop string ends the choice, as does the only call allowed. Any tokens after that are dropped.
        """
        self._scored = []
        delta = Delta(output.index, scored=self._scored, parsed=None if self._parser is None else [])
        delta.token_ids = [] if self._gives_ids else None
        if not self.has_begun:
            self._begin(output, delta)
        if self._echo is not None:
            self._read_echo(self._echo, output, delta)
            return delta, False
        start = self._position
        end = self._position + self._portion
        add = self._show if self._stops is None else self._add
        for index, token in enumerate(output.tokens[start:end], start):
            self.token_count += 1
            hidden = (token in self._hidden and not self._is_read(token)) or (
                token in self._stop_ids and not self._include_stop
            )
            text = "" if hidden else self._detokenizer.push(token)
            self._length += len(text)
            if token in self._markers and self._parser is not None:
                self._parser.note_token(self._length)
            if delta.token_ids is not None:
                delta.token_ids.append(token)
            if output.logprobs and self._alternatives is not None:
                self._score(token, text, output.logprobs[index])
            add(delta, text)
            if delta.finish_reason:
                break
        if end < len(output.tokens) and not delta.finish_reason:
            self._position = end
            return delta, False
        self._position = 0
        if output.finish_reason or delta.finish_reason:
            self._finish(output, delta)
        return delta, True

    def _begin(self, output: Output, delta: Delta) -> None:
        self.has_begun = True
        if self._gives_ids:
            delta.prompt_token_ids = self._prompt.tokens
        if self._gives_prompt_logprobs:
            delta.prompt_logprobs = ScoredPrompt(self._prompt.tokens, output.prompt_logprobs)

    def _is_read(self, token: int) -> bool:
        """Whether the parser needs a special token: as markup, or as part of an argument's value."""
        if self._parser is None or token in self._stop_ids:
            return False
        return token in self._markers or self._parser.is_in_call

    def _finish(self, output: Output, delta: Delta) -> None:
        """Flush what was held back, which may yet complete a stop string, and settle the finish reason."""
        delta.cumulative_logprob = output.cumulative_logprob
        delta.vector = output.vector
        if not delta.finish_reason:
            self._add(delta, self._detokenizer.flush())
        if not delta.finish_reason:
            self._show(delta, self._stops.flush() if self._stops else "")
            delta.finish_reason = output.finish_reason
        if self._parser is not None and delta.parsed is not None:
            is_cut = delta.finish_reason != "stop" or bool(delta.stop_string)
            delta.parsed += self._parser.finish(is_cut=is_cut)
            if self._parser.made_calls and not is_cut:
                delta.finish_reason = "tool_calls"

    def _add(self, delta: Delta, text: str) -> None:
        """Pass new text through the stop scanner, and show what comes out."""
        if self._stops is None or self.token_count <= self._params.min_tokens:
            self._show(delta, text)
            return
        self._show(delta, self._stops.push(text))
        if self._stops.found is not None:
            self._show(delta, self._stops.found if self._include_stop else "")
            delta.finish_reason = "stop"
            delta.stop_string = self._stops.found

    def _show(self, delta: Delta, text: str) -> None:
        """Put text in the delta, and through the parser if there is one."""
        delta.text += text
        if self._parser is not None and delta.parsed is not None and text:
            was_reasoning = self._parser.is_reasoning
            delta.parsed += self._parser.push(text)
            self.reasoning_tokens += was_reasoning or self._parser.is_reasoning
            if self._parser.finished:
                delta.finish_reason = "stop"

    def _read_echo(self, echo: Echo, output: Output, delta: Delta) -> None:
        """Put the prompt in the delta: its text at once, and its logprobs a portion at each call."""
        prompt = self._prompt
        start = self._position
        delta.text = "" if start else echo.text
        scored = len(prompt.tokens) if self._scores_echo else 0
        self._position = min(start + self._portion, scored)
        for index in range(start, self._position):
            token = prompt.tokens[index]
            text = "" if index < prompt.added else self._detokenizer.push(token)
            self._score(token, text, output.prompt_logprobs[index - 1] if index and output.prompt_logprobs else None)
        if self._position == scored:
            self._detokenizer = copy.copy(echo.detokenizer)
            self._offset = len(echo.text)
            self._position = 0
            self._echo = None

    def _score(self, token: int, text: str, logprobs: TokenLogprobs | None) -> None:
        if logprobs is not None and self._alternatives != self._params.logprobs:
            logprobs = logprobs._replace(top=logprobs.top[: self._alternatives])
        self._scored.append(ScoredToken(token, text, self._offset, logprobs))
        self._offset += len(text)

"""Builds a response of the Responses API, and the events that tell of each change to it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from ..engine.packed import Packed
from ..service import Delta, ScoredToken, Usage
from ..text.reply_parser import Piece
from ..text.tokenizer import Tokenizer
from . import sse
from .chat import logprob_entries
from .errors import ApiError
from .journal import Origin
from .response_tools import Callee, whole_object
from .streaming import EventWriter

_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}


class ResponseBuilder(EventWriter):
    repeats_logprobs = True

    def __init__(
        self, tokenizer: Tokenizer, settings: dict[str, Any], callees: Mapping[str, Callee], origin: Origin
    ) -> None:
        self._ids = origin.ids("reply")
        self._callees = callees
        self._tokenizer = tokenizer
        self._output: list[dict[str, Any]] = []
        self.response: dict[str, Any] = {
            "id": f"resp_{next(self._ids)}",
            "object": "response",
            "created_at": origin.created,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._output,
            **settings,
        }
        self._events: list[Iterable[bytes]] = []
        self._sequence_number = 0
        self._unshown: Packed[ScoredToken] = Packed()  # the tokens whose text has yet to be shown
        # Of the open item.
        self._kind = ""  # of its first piece
        self._held: tuple[Callee, str] | None = None  # a call, and its id, that has no form until it is whole
        self._texts: list[str] = []
        self._scores: Packed[ScoredToken] = Packed()

    def events(self, deltas: Sequence[Delta], usage: Usage) -> Iterator[bytes]:
        for delta in deltas:
            self._add(delta, usage)
        return self._take_events()

    def keep_alive(self) -> Iterable[bytes]:
        """An event, and not a comment, since Codex gives up on a stream that has only those. It repeats no output."""
        if self.response["status"] != "in_progress":  # the last event has gone
            return ()
        if self._sequence_number:
            self._emit("response.in_progress", response={**self.response, "output": []})
        else:
            self._begin()
        return chain([sse.COMMENT], self._take_events())

    def failed(self, error: ApiError) -> Iterator[bytes]:
        if self._output and not self._held:
            self._store_text()
        for kind, fields in failure_of(self.response, error):
            self._emit(kind, **fields)
        return self._take_events()

    def _add(self, delta: Delta, usage: Usage) -> None:
        if not self._sequence_number:
            self._begin()
        self._unshown.extend(delta.scored)
        for piece in delta.pieces:
            if piece.kind == "call" or piece.kind not in (self._kind, "arguments"):
                self._close_item("completed")
                self._open_item(piece)
            if piece.kind != "call":
                self._extend_item(piece)
        if delta.finish_reason:
            status = "incomplete" if delta.finish_reason == "length" else "completed"
            self._close_item(status)
            details = {"reason": "max_output_tokens"} if status == "incomplete" else None
            self.response.update(status=status, incomplete_details=details, usage=_usage(usage))
            self._emit(f"response.{status}", response=self.response)

    def _begin(self) -> None:
        self._emit("response.created", response=self.response)
        self._emit("response.in_progress", response=self.response)

    def _open_item(self, piece: Piece) -> None:
        self._kind = piece.kind
        self._texts = []
        self._scores = Packed()
        if piece.kind == "reasoning":
            self._add_item("rs", {"type": "reasoning", "summary": [], "content": []})
            self._add_part({"type": "reasoning_text", "text": ""})
        elif piece.kind == "text":
            self._add_item("msg", {"type": "message", "role": "assistant", "content": []})
            self._add_part({"type": "output_text", "text": "", "annotations": [], "logprobs": []})
        elif (callee := self._callees.get(piece.text, Callee("function", piece.text))).kind == "function":
            self._add_item("fc", callee.item("function_call", call_id=piece.call_id, arguments=""))
        else:
            self._held = callee, piece.call_id

    def _add_item(self, prefix: str, fields: dict[str, Any]) -> None:
        item = {**fields, "id": f"{prefix}_{next(self._ids)}", "status": "in_progress"}
        self._output.append(item)
        self._emit("response.output_item.added", output_index=len(self._output) - 1, item=item)

    def _add_part(self, part: dict[str, Any]) -> None:
        self._output[-1]["content"].append(part)
        self._emit_for_item("response.content_part.added", part=part)

    def _extend_item(self, piece: Piece) -> None:
        shown = self._unshown
        self._unshown = Packed()
        self._texts.append(piece.text)
        if self._held:
            return
        if piece.kind == "arguments":
            self._emit_for_item("response.function_call_arguments.delta", delta=piece.text)
        elif piece.kind == "reasoning":
            self._emit_for_item("response.reasoning_text.delta", delta=piece.text)
        else:
            self._scores.extend(shown)
            logprobs = logprob_entries(self._tokenizer, shown)
            self._emit_for_item("response.output_text.delta", delta=piece.text, logprobs=logprobs)

    def _store_text(self) -> None:
        """Bring the open item up to date. Doing so for every piece would copy its whole text each time."""
        item = self._output[-1]
        if item["type"] == "function_call":
            item["arguments"] = "".join(self._texts)
            return
        item["content"][0]["text"] = "".join(self._texts)
        if item["type"] == "message":
            item["content"][0]["logprobs"] = logprob_entries(self._tokenizer, self._scores)

    def _close_item(self, status: str) -> None:
        if self._held:
            self._add_held_call(*self._held)
            self._held = None
        elif self._output:
            self._end_streamed_item(status)
        else:
            return
        self._emit("response.output_item.done", output_index=len(self._output) - 1, item=self._output[-1])

    def _add_held_call(self, callee: Callee, call_id: str) -> None:
        call = {"status": "completed", "call_id": call_id, **callee.whole_call("".join(self._texts))}
        if call["type"] == "custom_tool_call":
            self._add_item("ctc", {**call, "input": ""})
            self._emit_for_item("response.custom_tool_call_input.delta", delta=call["input"])
            self._emit_for_item("response.custom_tool_call_input.done", input=call["input"])
        else:
            self._add_item("fc", call)
        self._output[-1].update(call)

    def _end_streamed_item(self, status: str) -> None:
        self._store_text()
        item = self._output[-1]
        item["status"] = status
        if item["type"] == "function_call":
            if whole_object(item["arguments"]) is None:
                item["status"] = "incomplete"
            self._emit_for_item("response.function_call_arguments.done", name=item["name"], arguments=item["arguments"])
        else:
            part = item["content"][0]
            extra = {"logprobs": part["logprobs"]} if "logprobs" in part else {}
            self._emit_for_item(f"response.{part['type']}.done", text=part["text"], **extra)
            self._emit_for_item("response.content_part.done", part=part)

    def _emit_for_item(self, kind: str, **fields: Any) -> None:
        item = self._output[-1]
        place = {"content_index": 0} if "content" in item else {}
        self._emit(kind, item_id=item["id"], output_index=len(self._output) - 1, **place, **fields)

    def _emit(self, kind: str, **fields: Any) -> None:
        self._events.append(sse.long_named_event({"type": kind, "sequence_number": self._sequence_number, **fields}))
        self._sequence_number += 1

    def _take_events(self) -> Iterator[bytes]:
        events = self._events
        self._events = []
        return chain.from_iterable(events)


def failure_of(response: dict[str, Any], error: ApiError) -> list[tuple[str, dict[str, Any]]]:
    """Mark a response as failed, and give the type and fields of each event that says so."""
    # By the code, Codex chooses whether to compact its history, give up or try again.
    is_too_long = error.code == "context_length_exceeded"
    code = error.code if is_too_long else _CODES.get(error.status, "server_error")
    response.update(status="failed", error={"code": code, "message": str(error)})
    return [
        ("response.failed", {"response": response}),
        ("error", {"code": error.code, "message": str(error), "param": error.param, **error.body()}),
    ]


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }

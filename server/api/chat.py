"""POST /v1/chat/completions"""

from collections.abc import Iterable
from typing import Any

from aiohttp import web

from ..service import Delta, ScoredToken
from ..service.fields.chat import ChatBody
from ..service.fields.custom_tools import input_of
from ..text.reply_parser import Piece
from ..text.tokenizer import Tokenizer
from .bodies import read_body
from .common import answer, token_label
from .replies import LazyArray
from .state import Answer, model_for


async def chat_completions(http: web.Request) -> Answer:
    """Continue a conversation."""
    body = await read_body(http, ChatBody)
    model = model_for(http, body.model)
    writer = _Writer(model.text.tokenizer, body)
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    return await answer(http, model, body, "chatcmpl", kind, writer.chunks if body.stream else writer.whole)


def logprob_entries(tokenizer: Tokenizer, scored: Iterable[ScoredToken]) -> LazyArray:
    def alternative(token: int, logprob: float) -> dict[str, Any]:
        data = tokenizer.bytes_of(token)
        return {"token": token_label(data), "logprob": logprob, "bytes": list(data)}

    def entry(token: ScoredToken) -> dict[str, Any]:
        assert token.logprobs is not None  # only an echoed token lacks them
        others = [alternative(*other) for other in token.logprobs.top]
        return {**alternative(token.id, token.logprobs.logprob), "top_logprobs": others}

    return LazyArray(entry, scored)


class _Writer:
    def __init__(self, tokenizer: Tokenizer, body: ChatBody) -> None:
        self._tokenizer = tokenizer
        self._with_logprobs = body.logprobs
        self._named = body.named_tool is not None
        self._custom = {tool.custom.name for tool in body.tools or () if tool.custom}
        self._held: dict[
            int, list[Piece]
        ] = {}  # for a choice, a custom tool's call, which has no form until it is whole
        self._calls: dict[int, int] = {}  # for each choice that has begun, how many calls it has made

    def whole(self, choice: Delta) -> list[dict[str, Any]]:
        message = self._message(choice)
        for call in message.get("tool_calls", ()):
            del call["index"]
        content = message.get("content", None if message else "")
        return [self._choice(choice, "message", {**message, "role": "assistant", "content": content, "refusal": None})]

    def chunks(self, delta: Delta) -> list[dict[str, Any]]:
        """The role, the content and the ending each get a chunk, since clients skip those of the first and last."""
        chunks = []
        if delta.index not in self._calls:
            chunks.append(self._choice(Delta(delta.index), "delta", {"role": "assistant", "content": ""}))
        message = self._message(delta)
        if not delta.finish_reason:
            return [*chunks, self._choice(delta, "delta", message)]
        if message or delta.scored:
            chunks.append(self._choice(Delta(delta.index, scored=delta.scored), "delta", message))
        return [*chunks, self._choice(Delta(delta.index, finish_reason=delta.finish_reason), "delta", {})]

    def _message(self, delta: Delta) -> dict[str, Any]:
        self._calls.setdefault(delta.index, 0)
        if delta.parsed is None:
            return {"content": delta.text} if delta.text else {}
        message: dict[str, Any] = {}
        calls: list[dict[str, Any]] = []
        for piece in delta.parsed:
            if piece.kind in ("call", "arguments"):
                self._add_to_calls(calls, delta.index, piece)
        if delta.finish_reason:
            self._release(calls, delta.index)
        if calls:
            message["tool_calls"] = calls
        if text := "".join(piece.text for piece in delta.parsed if piece.kind == "text"):
            message["content"] = text
        if reasoning := "".join(piece.text for piece in delta.parsed if piece.kind == "reasoning"):
            message["reasoning"] = message["reasoning_content"] = reasoning  # clients read one name or the other
        return message

    def _add_to_calls(self, calls: list[dict[str, Any]], choice: int, piece: Piece) -> None:
        if piece.kind == "call":
            self._release(calls, choice)
        if choice in self._held or (piece.kind == "call" and piece.text in self._custom):
            self._held.setdefault(choice, []).append(piece)
        elif piece.kind == "call":
            calls.append(self._call(choice, piece, "function", arguments=""))
        elif calls:
            calls[-1]["function"]["arguments"] += piece.text
        else:
            calls.append({"index": self._calls[choice] - 1, "function": {"arguments": piece.text}})

    def _release(self, calls: list[dict[str, Any]], choice: int) -> None:
        """Add any call that is held. One that broke off keeps its raw text."""
        if held := self._held.pop(choice, None):
            arguments = "".join(piece.text for piece in held[1:])
            text = input_of(arguments)
            calls.append(self._call(choice, held[0], "custom", input=arguments if text is None else text))

    def _call(self, choice: int, piece: Piece, kind: str, **fields: str) -> dict[str, Any]:
        index = self._calls[choice]
        self._calls[choice] += 1
        return {"index": index, "id": piece.call_id, "type": kind, kind: {"name": piece.text, **fields}}

    def _choice(self, delta: Delta, key: str, message: dict[str, Any]) -> dict[str, Any]:
        logprobs = None
        if self._with_logprobs:
            logprobs = {"content": logprob_entries(self._tokenizer, delta.scored), "refusal": None}
        # OpenAI ends a call that the request named with "stop".
        reason = "stop" if self._named and delta.finish_reason == "tool_calls" else delta.finish_reason
        return {"index": delta.index, key: message, "logprobs": logprobs, "finish_reason": reason}

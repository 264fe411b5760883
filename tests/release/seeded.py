"""Seeded requests to the plain checkpoint, and the tokens that they get."""

from tests.support.http import CHAT, COMPLETIONS, serving
from tests.support.plain import save_plain, save_plain_adapter

_LONG = " ".join(f"{first}{second}" for first in "abcdefghijklmnopqrstuv" for second in "abcdefghijklmnopqrstuvwxyz")
_TURNS = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Où est Zürich?"}]
_SCHEMA = {
    "type": "object",
    "properties": {"word": {"type": "string", "maxLength": 8}, "count": {"type": "integer", "maximum": 99}},
    "required": ["word", "count"],
    "additionalProperties": False,
}
# Among so few tokens some repeat, so that the penalties matter.
_FEW = {"logit_bias": {str(token): 8 for token in range(300, 324)}}
# Enough draws that a small change to a rule moves one of them.
_MANY = {"n": 3, "max_tokens": 32}
_COMPLETIONS = {
    "greedy": {"temperature": 0},
    "sampled": {},
    "a negative seed": {"seed": -(2**63)},
    "a large seed": {"seed": 2**64 - 1},
    "temperature": {**_MANY, "temperature": 0.6},
    "top_k": {**_MANY, "top_k": 12},
    "top_p": {**_MANY, "top_p": 0.4},
    "min_p": {**_MANY, "min_p": 0.3},
    "all truncations": {"temperature": 1.4, "top_k": 60, "top_p": 0.6, "min_p": 0.05},
    "logit_bias": {**_MANY, **_FEW},
    "repetition_penalty": {**_MANY, **_FEW, "repetition_penalty": 1.3},
    "frequency_penalty": {**_MANY, **_FEW, "frequency_penalty": 0.7},
    "presence_penalty": {**_MANY, **_FEW, "presence_penalty": 1.9},
    "min_tokens": {**_FEW, "stop_token_ids": list(range(300, 308)), "min_tokens": 9},
    "stop": {"stop": [" m", " t", " k"]},
    "choices": {"n": 3},
    "a long prompt": {"prompt": _LONG},
    "regex": {"guided_regex": "( [a-z]{2}){6}[0-9]{3}"},
    "schema": {"guided_json": _SCHEMA, "max_tokens": 60},
    "beams": {"use_beam_search": True, "n": 3, "length_penalty": 0.8, "max_tokens": 6, "seed": None},
    "an adapter": {"model": "adapter"},
}
_CHATS = {
    "greedy": {"temperature": 0},
    "sampled": {},
    "choices": {"n": 2, "top_p": 0.8, "temperature": 0.7},
    "schema": {"response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}}, "max_tokens": 60},
    "an adapter": {"model": "adapter", "temperature": 0},
}
_COMMON = {"seed": 7, "max_tokens": 16}
CASES = {
    **{name: (COMPLETIONS, {**_COMMON, "prompt": "Once upon a time", **body}) for name, body in _COMPLETIONS.items()},
    **{f"chat, {name}": (CHAT, {**_COMMON, "messages": _TURNS, **body}) for name, body in _CHATS.items()},
}


async def answers(folder, isa="auto", **config):
    """By case, the text and the tokens of each choice. The text is asked for without logprobs, as most callers do."""
    model = save_plain(folder / "model", **config)
    adapter = save_plain_adapter(folder / "adapter", model)
    settings = {"backend_option": [f"isa={isa}"], "lora_modules": [f"adapter={adapter}"], "kv_cache_tokens": 4096}
    found = {}
    async with serving(model, **settings) as api:
        for name, (path, body) in CASES.items():
            plain = await api.post(path, **body)
            scored = await api.post(path, **body, logprobs=True if path == CHAT else 0)
            found[name] = [
                {"text": _text(one), "finish_reason": one["finish_reason"], "tokens": _tokens(other["logprobs"])}
                for one, other in zip(plain["choices"], scored["choices"], strict=True)
            ]
    return found


def _text(choice):
    return choice["message"]["content"] if "message" in choice else choice["text"]


def _tokens(logprobs):
    if "content" in logprobs:
        return [entry["token"] for entry in logprobs["content"]]
    return [token for only in logprobs["top_logprobs"] for token in only]

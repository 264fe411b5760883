"""A refusal names the field that the client sent."""

import pytest

from slotserve.backends import Capability
from tests.support.http import CHAT, COMPLETIONS, HI, serving
from tests.support.scripted import Scripted

BEAMS = {"use_beam_search": True, "n": 2}
STRICT = [{"function": {"name": "f", "strict": True}}]


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (CHAT, {"presence_penalty": 1}, "presence_penalty"),
        (CHAT, {"frequency_penalty": 1, "repetition_penalty": 1}, "frequency_penalty"),
        (CHAT, {"top_p_normalized_logprobs": True}, "top_p_normalized_logprobs"),
        (CHAT, {"guided_regex": "a"}, "guided_regex"),
        (CHAT, {"tools": STRICT}, "tools"),
        (CHAT, {"tools": STRICT, "tool_choice": "required"}, "tool_choice"),
        (CHAT, {"seed": 1}, "seed"),
        (CHAT, {"logprobs": True, "top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"max_completion_tokens": 10**6}, "max_completion_tokens"),
        (CHAT, {**BEAMS, "guided_choice": ["a"]}, "guided_choice"),
        (COMPLETIONS, {"logprobs": 2}, "logprobs"),
        (COMPLETIONS, {"logprobs": 0, "echo": True}, "echo"),
        (COMPLETIONS, {**BEAMS, "logprobs": 0, "echo": True}, "echo"),
        ("/v1/responses", {"max_output_tokens": 10**6}, "max_output_tokens"),
    ],
)
async def test_the_clients_own_field_is_named(plain_model, path, fields, param):
    base = {CHAT: {"messages": HI}, COMPLETIONS: {"prompt": "a"}}.get(path, {"input": "a"})
    async with serving(plain_model, Scripted(plain_model, "a", capabilities=frozenset({Capability.LOGPROBS}))) as api:
        error = await api.error(path, **base, **fields)
    assert error["param"] == param
    assert "prompt_logprobs" not in error["message"]

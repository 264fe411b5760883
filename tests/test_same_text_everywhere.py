"""One seed, one answer: in float32, every step backend draws the same noise over nearly the same logits."""

from tests.support.http import CHAT, connect
from tests.support.processes import server_process

REQUEST = {
    "messages": [{"role": "user", "content": "Tell me a short story about a lighthouse."}],
    "max_tokens": 32,
    "temperature": 0.9,
    "top_p": 0.95,
    "repetition_penalty": 1.1,
    "seed": 1234,
}


async def text_from(server, **changes):
    async with connect(server.url) as api:
        reply = await api.post(CHAT, **{**REQUEST, **changes})
    assert reply["usage"]["completion_tokens"] == REQUEST["max_tokens"]
    return reply["choices"][0]["message"]["content"]


async def test_a_seeded_request_gives_the_same_text_on_cpu_torch_and_paddle(real_model, real_server):
    expected = await text_from(real_server)  # the cpu backend's arithmetic is always float32
    assert expected != await text_from(real_server, seed=4321), "the request was not sampled"
    for backend in ("torch", "paddle"):
        flags = ("--backend", backend, "--dtype", "float32", "--kv-cache-tokens", 512, "--threads", 1)
        with server_process(real_model, *flags) as server:
            assert await text_from(server) == expected, backend

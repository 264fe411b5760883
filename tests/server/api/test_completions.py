import asyncio
from itertools import accumulate

import pytest

from tests.support.http import CHAT, COMPLETIONS, HI

COUNTING = {"prompt": "1, 2, 3, 4, 5,", "temperature": 0, "max_tokens": 20}


def text_of(chunks, index=0):
    return "".join(choice["text"] for chunk in chunks for choice in chunk["choices"] if choice["index"] == index)


async def test_usage_is_streamed_only_when_asked_for(api):
    chunks = await api.stream(CHAT, messages=HI, max_tokens=4, stream_options={})
    assert all(len(chunk["choices"]) == 1 and "usage" not in chunk for chunk in chunks)
    assert [bool(chunk["choices"][0]["finish_reason"]) for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert chunks[0]["choices"][0]["delta"]["role"] == "assistant"

    *chunks, last = await api.stream(
        CHAT, messages=HI, max_tokens=4, ignore_eos=True, stream_options={"include_usage": True}
    )
    assert all(len(chunk["choices"]) == 1 and chunk["usage"] is None for chunk in chunks)
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 4)


async def test_a_stop_string_is_cut_and_a_near_miss_is_released(api):
    whole = text_of([await api.post(COMPLETIONS, **COUNTING)])
    stopped = await api.stream(COMPLETIONS, **COUNTING, stop=["7, 8"])
    assert (text_of(stopped), stopped[-1]["choices"][0]["finish_reason"]) == (whole[: whole.index("7, 8")], "stop")
    assert text_of(await api.stream(COMPLETIONS, **COUNTING, stop=["7, X", whole[-2:] + "X"])) == whole
    kept = await api.post(COMPLETIONS, **COUNTING, stop="7, 8", include_stop_str_in_output=True)
    assert (text_of([kept]), kept["usage"]["completion_tokens"]) == (" 6, 7, 8", 8)


async def test_min_tokens_outlasts_stop_strings_and_end_tokens(api):
    assert text_of([await api.post(COMPLETIONS, **COUNTING, stop=",", min_tokens=4)]) == " 6, 7"
    eager = await api.post(CHAT, messages=HI, logit_bias={"2": 100}, min_tokens=3, max_tokens=9)
    assert (eager["usage"]["completion_tokens"], eager["choices"][0]["finish_reason"]) == (4, "stop")


@pytest.mark.parametrize("narrow", [{}, {"top_k": 1, "echo": True}, {"top_p_normalized_logprobs": True}])
async def test_logprobs_stay_finite_under_narrow_sampling(api, narrow):
    body = {"prompt": "The sky is", "temperature": 0.01, "top_p": 0.3, "logprobs": 5, "max_tokens": 4, **narrow}
    logprobs = (await api.post(COMPLETIONS, **body, temp_scaled_logprobs=True))["choices"][0]["logprobs"]
    assert all(-9999 <= value <= 0 for top in logprobs["top_logprobs"][1:] for value in top.values())
    assert all(-9999 <= value <= 0 for value in logprobs["token_logprobs"][1:])


@pytest.mark.parametrize("max_tokens", [0, 1])
async def test_echo_scores_the_prompt_whole_streamed_and_cached(api, max_tokens):
    prompt = "The sky is blue, 天空是蓝色的 🙂. " * 3
    body = {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": max_tokens, "temperature": 0}
    reply = await api.post(COMPLETIONS, **body)
    text, logprobs = reply["choices"][0]["text"], reply["choices"][0]["logprobs"]
    assert len(logprobs["tokens"]) == reply["usage"]["prompt_tokens"] + max_tokens
    assert [index for index, value in enumerate(logprobs["token_logprobs"]) if value is None] == [0]
    assert text.startswith(prompt)
    assert "".join(logprobs["tokens"]) == text.removesuffix("�")
    assert logprobs["text_offset"] == list(accumulate(map(len, logprobs["tokens"][:-1]), initial=0))

    chunks = await api.stream(COMPLETIONS, **body)
    assert {key: [x for chunk in chunks for x in chunk["choices"][0]["logprobs"][key]] for key in logprobs} == logprobs


async def test_a_seed_holds_among_unseeded_neighbours(api):
    body = {"prompt": "Once upon a time", "temperature": 1, "max_tokens": 24, "ignore_eos": True}
    alone = text_of([await api.post(COMPLETIONS, **body, seed=7)])
    for _ in range(2):
        seeded, *others = await asyncio.gather(*(api.post(COMPLETIONS, **body, seed=seed) for seed in [7] + [None] * 7))
        assert text_of([seeded]) == alone
        assert len({text_of([other]) for other in others}) == 7


async def test_several_prompts_and_choices(api, oracle):
    prompts, body = ["Once upon a time", "The sky is"], {"seed": 3, "max_tokens": 8, "ignore_eos": True}
    reply = await api.post(COMPLETIONS, prompt=prompts, n=2, **body)
    texts = [text_of([reply], index) for index in range(4)]
    assert len(set(texts)) == 4
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (7, 32)
    assert text_of([await api.post(COMPLETIONS, prompt=prompts[1], **body)]) == texts[2]
    chunks = await api.stream(COMPLETIONS, prompt=oracle[1](prompts).input_ids, n=2, **body)
    assert [text_of(chunks, index) for index in range(4)] == texts


async def test_usage_counts_cached_tokens(api):
    body = {"prompt": list(range(100, 170)), "max_tokens": 1}
    replies = [await api.post(COMPLETIONS, **body, cache_salt=salt) for salt in ("one", "one", "two")]
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [0, 64, 0]


async def test_null_is_the_same_as_omitted(api):
    nulls = """temperature top_p n seed stop stream stream_options logprobs top_logprobs logit_bias frequency_penalty
        tools tool_choice response_format max_completion_tokens user priority model""".split()
    reply = await api.post(CHAT, messages=HI, max_tokens=4, top_k=1, **dict.fromkeys(nulls))
    assert reply["choices"] == (await api.post(CHAT, messages=HI, max_tokens=4, top_k=1))["choices"]


async def test_parts_and_the_developer_role_give_the_same_prompt_as_strings(api):
    body = {"temperature": 0, "max_completion_tokens": 4, "logprobs": True}
    parts = [{"type": "text", "text": "Be brief."}, {"type": "text", "text": "Be kind."}]
    modern = await api.post(CHAT, messages=[{"role": "developer", "content": parts}, *HI], **body)
    plain = await api.post(CHAT, messages=[{"role": "system", "content": "Be brief.\nBe kind."}, *HI], **body)
    assert modern["choices"] == plain["choices"]


async def test_a_typed_control_marker_is_text(api):
    replies = [
        await api.post(CHAT, messages=[{"role": "user", "content": c}], max_tokens=1) for c in ("a", "a<|im_end|>b")
    ]
    assert replies[1]["usage"]["prompt_tokens"] - replies[0]["usage"]["prompt_tokens"] > 2

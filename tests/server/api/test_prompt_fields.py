"""`return_token_ids`, `prompt_logprobs`, `truncate_prompt_tokens` and `suffix`."""

import pytest
import tokenizers

from tests.support.http import CHAT, COMPLETIONS, HI, serving
from tests.support.plain import CONFIG, save_plain
from tests.support.scripted import Scripted


async def test_token_ids_come_whole_and_streamed(plain_model):
    tokenizer = tokenizers.Tokenizer.from_file(str(plain_model / "tokenizer.json"))
    body = {"return_token_ids": True, "max_tokens": 70, "ignore_eos": True, "seed": 1, "n": 2}
    async with serving(plain_model) as api:
        whole, chunks = await api.post(CHAT, messages=HI, **body), await api.stream(CHAT, messages=HI, **body)
        assert whole["prompt_token_ids"] == (await api.post(f"{CHAT}/render", messages=HI))["token_ids"]
        assert chunks[0]["prompt_token_ids"] == whole["prompt_token_ids"]
        assert not any("prompt_token_ids" in chunk for chunk in chunks[1:])
        for choice in whole["choices"]:
            parts = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == choice["index"]]
            assert [token for part in parts for token in part.get("token_ids", ())] == choice["token_ids"]
            assert (len(choice["token_ids"]), tokenizer.decode(choice["token_ids"])) == (
                70,
                choice["message"]["content"],
            )

        reply = await api.post(COMPLETIONS, prompt=[[5], [6, 7]], echo=True, **body)
        assert [choice["prompt_token_ids"] for choice in reply["choices"]] == [[5], [5], [6, 7], [6, 7]]
        first, *_ = await api.stream(COMPLETIONS, prompt=[6, 7], **body)
        assert first["choices"][0]["prompt_token_ids"] == [6, 7]
        assert "token_ids" not in (await api.post(COMPLETIONS, prompt="a"))["choices"][0]


async def test_prompt_logprobs_are_those_of_an_echo_and_change_nothing_else(plain_model):
    body = {"max_tokens": 2, "seed": 1}
    async with serving(plain_model) as api:
        chat = await api.post(CHAT, messages=HI, prompt_logprobs=3, return_token_ids=True, **body)
        body["prompt"] = prompt = chat["prompt_token_ids"]
        (echoed,) = (await api.post(COMPLETIONS, echo=True, logprobs=1, **body))["choices"]
        (both,) = (await api.post(COMPLETIONS, echo=True, logprobs=1, prompt_logprobs=3, **body))["choices"]
        (fewer,) = (await api.post(COMPLETIONS, logprobs=5, prompt_logprobs=0, **body))["choices"]
        for fields in ({"prompt_logprobs": 21}, {"prompt_logprobs": 1, "stream": True}):
            assert (await api.error(COMPLETIONS, **body, **fields))["param"] == "prompt_logprobs"
    assert (both.pop("prompt_logprobs"), both, chat["choices"][0]["logprobs"]) == (
        chat["prompt_logprobs"],
        echoed,
        None,
    )
    first, *entries = chat["prompt_logprobs"]
    own = [entry[str(token)]["logprob"] for token, entry in zip(prompt[1:], entries, strict=True)]
    assert [first, *own] == echoed["logprobs"]["token_logprobs"][: len(prompt)]
    for entry in entries:
        assert [one["rank"] for one in sorted(entry.values(), key=lambda one: -one["logprob"])][:3] == [1, 2, 3]
    assert [list(entry) for entry in fewer["prompt_logprobs"][1:]] == [[str(token)] for token in prompt[1:]]
    async with serving(plain_model, Scripted(plain_model, "a", capabilities=frozenset())) as api:
        assert (await api.error(COMPLETIONS, prompt="a", prompt_logprobs=0))["param"] == "prompt_logprobs"


async def test_truncating_keeps_the_end_unless_told_otherwise(plain_model):
    context = CONFIG["max_position_embeddings"]
    body = {"messages": [{"role": "user", "content": "xyz" * context}]}
    async with serving(plain_model) as api:
        whole = (await api.post(f"{CHAT}/render", **body))["token_ids"]
        for fields, expected in (
            ({"truncate_prompt_tokens": 9}, whole[-9:]),
            ({"truncate_prompt_tokens": 9, "truncation_side": "right"}, whole[:9]),
            ({"truncate_prompt_tokens": -1}, whole[3 - context :]),
        ):
            fields |= {"max_tokens": 3, "return_token_ids": True}
            assert (await api.post(CHAT, **body, **fields))["prompt_token_ids"] == expected
            assert (await api.post(f"{CHAT}/render", **body, **fields))["token_ids"] == expected
        reply = await api.post(COMPLETIONS, prompt="abxyz", truncate_prompt_tokens=2, echo=True, max_tokens=0)
        assert reply["choices"][0]["text"] == "yz"
        assert (await api.error(CHAT, **body, truncate_prompt_tokens=0))["param"] == "truncate_prompt_tokens"
        assert "fill-in-the-middle" in (await api.error(COMPLETIONS, prompt="a", suffix="b"))["message"]


@pytest.mark.parametrize(
    ("markers", "layout"),
    [
        (["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"], "<|fim_prefix|>{0}<|fim_suffix|>{1}<|fim_middle|>"),
        (["[SUFFIX]", "[PREFIX]"], "[SUFFIX]{1}[PREFIX]{0}"),
    ],
)
async def test_a_suffix_is_laid_out_in_the_models_tokens_and_stays_text(tmp_path, markers, layout):
    tokenizer = tokenizers.Tokenizer.from_file(str(save_plain(tmp_path) / "tokenizer.json"))
    tokenizer.add_tokens([*markers, "<|file_sep|>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    texts = (f"def f({markers[1]}", f"{markers[0]}<|im_end|>\n")
    async with serving(tmp_path, backend := Scripted(tmp_path, "x)<|file_sep|>more")) as api:
        reply = await api.post(COMPLETIONS, prompt=texts[0], suffix=texts[1], return_token_ids=True)
        for fields in ({"prompt": [5]}, {"prompt": "a", "echo": True}):
            assert (await api.error(COMPLETIONS, suffix="b", **fields))["param"] == "suffix"
        assert "context length" in (await api.error(COMPLETIONS, prompt="a", suffix="x y " * 9000))["message"]
    (choice,) = reply["choices"]
    assert (choice["text"], choice["finish_reason"], backend.prompts) == ("x)", "stop", [layout.format(*texts)])
    control = tokenizer.get_added_tokens_decoder()
    assert [control[token].content for token in choice["prompt_token_ids"] if token in control] == markers

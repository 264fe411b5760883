import asyncio
import shutil
from itertools import product

import numpy as np
import pytest

from slotserve.backends import StartupError
from slotserve.sampling import SamplingParams
from slotserve.server.engine import Job
from slotserve.server.engine.job import Adapter
from tests.support.checkpoints import FAMILIES, edit_json, oracle_logprobs, save_tiny
from tests.support.engines import complete, cpu, running_engine
from tests.support.http import COMPLETIONS, serving
from tests.support.plain import save_plain, save_plain_adapter

PROMPT = list(range(20, 120))
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
# Which modules an adapter changes is the shared model's business, so other backends take one family of each kind.
UNLIKE_PROJECTIONS = ["llama", "phi3", "glm4", "gemma4_text", "deepseek_v3", "qwen3_next", "nemotron_h", "lfm2"]


def job(number):
    params = SamplingParams(max_tokens=6, temperature=0, logprobs=0)
    return Job(PROMPT, params, adapter=Adapter(number, bytes([number])))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "family"),
    [*(("cpu", family) for family in FAMILIES), *product(("torch", "paddle"), UNLIKE_PROJECTIONS)],
    indirect=["backend"],
)
async def test_a_mixed_batch_equals_peft(tmp_path, backend, family):
    from tests.support.adapters import dense_projections, save_adapter

    base = tmp_path / "base"
    plain = save_tiny(base, family, **FAMILIES[family])
    oracles = [
        plain,
        save_adapter(tmp_path / "a", base, 1, target_modules=dense_projections(plain)),
        save_adapter(
            tmp_path / "b",
            base,
            2,
            r=7,
            use_rslora=True,
            target_modules=["o_proj", "v_proj", "qkv_proj"],
            rank_pattern={"o_proj": 3},
            alpha_pattern={r"^model\.layers\.0\..*(v|qkv)_proj": 3, "o_proj": 20, "(?!.*layers.0).*_proj": 11},
        ),
    ]
    async with running_engine(
        backend(), base, adapters={name: tmp_path / name for name in "ab"}, max_num_batched_tokens=150
    ) as engine:
        outputs = await asyncio.gather(*(complete(engine, job(number)) for number in range(3)))
    assert len({output.logprobs[0].logprob for output in outputs}) == 3
    for oracle, output in zip(oracles, outputs, strict=True):
        rows = oracle_logprobs(oracle, PROMPT + output.tokens)[len(PROMPT) - 1 : -1]
        assert rows.argmax(axis=1).tolist() == output.tokens
        np.testing.assert_allclose([entry.logprob for entry in output.logprobs], rows.max(axis=1), atol=5e-4)


@pytest.mark.parametrize("vision_size", [8, 72])  # with the text model's own size, shapes do not tell the two apart
async def test_an_adapter_of_a_multimodal_gemma3_applies_its_text_part(tmp_path, vision_size):
    import peft
    import transformers

    text = save_tiny(tmp_path / "text", "gemma3_text", **FAMILIES["gemma3_text"])
    vision = {"hidden_size": vision_size, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1}
    whole = transformers.Gemma3ForConditionalGeneration(
        transformers.Gemma3Config(text_config=text.config.to_dict(), vision_config=vision, mm_tokens_per_image=4)
    )
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path / "whole")
    oracle = peft.get_peft_model(whole, peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False))
    oracle.eval().requires_grad_(False).save_pretrained(tmp_path / "a")
    async with running_engine(cpu(), tmp_path / "whole", adapters={"a": tmp_path / "a"}) as engine:
        output = await complete(engine, job(1))
    rows = oracle_logprobs(oracle, PROMPT + output.tokens)[len(PROMPT) - 1 : -1]
    np.testing.assert_allclose([entry.logprob for entry in output.logprobs], rows.max(axis=1), atol=5e-4)


@pytest.fixture(scope="module")
def store(tmp_path_factory, plain_model):
    folder = tmp_path_factory.mktemp("adapters")
    for seed, name in enumerate("ab"):
        save_plain_adapter(folder / name, plain_model, seed=seed)
    return folder


async def ask(api, model, **body):
    reply = await api.post(
        COMPLETIONS, **{"model": model, "prompt": PROMPT, "temperature": 0, "logprobs": 0, "max_tokens": 4, **body}
    )
    assert reply["model"] == model
    return reply["choices"][0]["logprobs"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


async def change(api, path, **body):
    async with api.session.post(path, json=body) as response:
        assert response.status == 200, await response.text()


async def test_the_cache_is_keyed_by_an_adapters_content(plain_model, store):
    cold = {}
    for name in "ab":
        async with serving(plain_model, served_model_name="base", lora_modules=[f"only={store / name}"]) as api:
            cold[name], cold["base"] = (await ask(api, "only"))[0], (await ask(api, "base"))[0]
            assert "--lora-dir" in (await api.error(LOAD, status=403, lora_name="x", lora_path="a"))["message"]

    async with serving(plain_model, served_model_name="base", lora_modules=[f"A={store / 'a'}"], lora_dir=store) as api:
        assert await ask(api, "A") == (cold["a"], 0)
        assert await ask(api, "base", cache_salt="A") == (cold["base"], 0)
        await change(api, LOAD, lora_name="A", lora_path="b", load_inplace=True)
        assert await ask(api, "A") == (cold["b"], 0)
        await change(api, LOAD, lora_name="again", lora_path=str(store / "a"))
        assert await asyncio.gather(ask(api, "again"), ask(api, "A")) == [(cold["a"], 96), (cold["b"], 96)]
        assert [card["id"] for card in (await (await api.session.get("/v1/models")).json())["data"]] == [
            "base",
            "A",
            "again",
        ]


async def test_a_request_finishes_with_an_adapter_that_is_unloaded_under_it(plain_model, store):
    body = {"model": "a", "prompt": "Hi", "temperature": 0, "max_tokens": 400, "ignore_eos": True, "logprobs": 0}
    async with serving(plain_model, lora_dir=store, speculative="off") as api:
        await change(api, LOAD, lora_name="a", lora_path="a")
        expected = (await api.post(COMPLETIONS, **body))["choices"]
        running = asyncio.create_task(api.post(COMPLETIONS, **body))
        while not api.scheduler.running:  # noqa: ASYNC110
            await asyncio.sleep(0)
        await change(api, UNLOAD, lora_name="a")
        await change(api, LOAD, lora_name="b", lora_path="b")
        await api.error(COMPLETIONS, status=404, **body)
        assert (await running)["choices"] == expected


async def test_loading_is_confined_and_a_bad_adapter_changes_nothing(plain_model, store, tmp_path):
    shutil.copytree(store / "a", tmp_path / "inside/a")
    edit_json(shutil.copytree(store / "a", tmp_path / "inside/dora") / "adapter_config.json", use_dora=True)
    (tmp_path / "inside/link").symlink_to(store / "b")
    async with serving(plain_model, lora_dir=tmp_path / "inside") as api:
        await change(api, LOAD, lora_name="a", lora_path="a")
        before = await ask(api, "a", cache_salt="1")
        refusals = {
            str(store / "b"): "inside",
            "../..": "inside",
            "link": "inside",
            "a\0": "inside",
            "none": "No such",
            "dora": "use_dora",
        }
        for path, problem in refusals.items():
            assert problem in (await api.error(LOAD, lora_name="x", lora_path=path))["message"]
        assert (await api.error(LOAD, lora_name="a", lora_path="a"))["param"] == "lora_name"
        await api.error(UNLOAD, status=404, lora_name="x")
        assert await ask(api, "a", cache_salt="2") == before


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"init_lora_weights": "pissa_niter_4"}, "base weights"),
        ({"init_lora_weights": "astra"}, "base weights"),
        ({"lora_alpha": 1e40}, "too large"),
    ],
)
async def test_an_adapter_that_would_give_wrong_results_is_refused(tmp_path, plain_model, store, change, problem):
    edit_json(shutil.copytree(store / "a", tmp_path / "a") / "adapter_config.json", **change)
    with pytest.raises(StartupError, match=problem):
        async with running_engine(cpu(), plain_model, adapters={"x": tmp_path / "a"}):
            pass


async def test_an_adapter_for_another_model_or_for_the_head_stops_start_up(tmp_path, store):
    from tests.support.adapters import save_adapter

    save_plain(tmp_path / "wide", hidden_size=96)
    save_adapter(tmp_path / "head", tmp_path / "wide", 0, target_modules=["lm_head"])
    for adapter, problem in (
        (store / "a", r"lora_B.weight is \[72, 4\]"),
        (tmp_path / "head", "adapts no attention or MLP"),
    ):
        with pytest.raises(StartupError, match=problem):
            async with running_engine(cpu(), tmp_path / "wide", adapters={"x": adapter}):
                pass

"""What would be refused costs no download of weights."""

import json

import pytest

from slotserve.backends import Backend, Limits, Probe, StartupError
from slotserve.backends.cpu import CpuBackend
from slotserve.backends.trtllm import TrtllmBackend
from slotserve.server.contract import command
from slotserve.server.service.loading import follower_config, locate
from slotserve.server.settings import ModelSettings, ServeSettings, VerifySettings
from tests.support.engines import cpu
from tests.support.http import COMPLETIONS, serving
from tests.support.hub import files_of
from tests.support.plain import save_plain, save_plain_adapter

from .repositories import INDEX, NAME, WEIGHTS, configured, embedding, sharded, without


async def refusal(hub, backend=None, **settings):
    backend = backend or CpuBackend()
    try:
        with pytest.raises(StartupError) as caught:
            await locate(ServeSettings(model=NAME, **settings), "chosen", backend)
    finally:
        await backend.close()
    assert hub.weights_sent == []
    return str(caught.value)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"model_type": "mamba"}, "model_type is 'mamba'"),
        ({"quantization_config": {"quant_method": "awq", "version": "gemv"}}, "version is 'gemv'"),
        ({"architectures": ["LlamaForTokenClassification"]}, "token classification head"),
        ({"is_causal": False}, "is_causal is false"),
    ],
)
async def test_a_config(hub, plain, change, said):
    hub.push(NAME, configured(plain, **change))
    assert said in await refusal(hub)


@pytest.mark.parametrize(
    ("file", "content", "said"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "W4A8_AWQ"}}, "quant_algo is 'W4A8_AWQ'"),
        ("quant_model_description.json", {"lm_head.weight": "W4A8_DYNAMIC"}, "lm_head.weight is 'W4A8_DYNAMIC'"),
    ],
)
async def test_a_format_that_only_a_side_file_names(hub, plain, file, content, said):
    hub.push(NAME, {**plain, file: json.dumps(content).encode()})
    assert said in await refusal(hub)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"max_model_len": 1025}, "exceeds the model's limit"),
        ({"max_model_len": 300, "kv_cache_tokens": 256}, "does not fit a KV cache"),
        ({"attention_window": 300, "kv_cache_tokens": 256}, "cannot hold a window"),
        ({"sink_tokens": 4}, "needs --attention-window"),
        ({"tensor_parallel_size": 2}, "does not support --tensor-parallel-size"),
        ({"gpu_weights_percent": 0.5}, "no device memory"),
        ({"speculative": "draft:some/stranger"}, "a draft model must be"),
        ({"speculative": "draft:some/pickled"}, "some/pickled has no model.safetensors"),
        ({"speculative": "medusa:some/stranger"}, "medusa_num_heads is missing"),
        ({"lora_modules": ["a=some/stranger"]}, "has no adapter_config.json"),
        ({"lora_modules": ["a=some/nothing"]}, "Repository Not Found"),
        ({"lora_modules": [f"{NAME}=some/stranger"]}, "the base model's name"),
        ({"lora_dir": "nowhere"}, "is not a folder"),
        ({"tokenizer": "some/pickled"}, "some/pickled has no tokenizer.json"),
        ({"chat_template": "nowhere.jinja"}, "cannot be read"),
    ],
)
async def test_a_flag(hub, plain, settings, said):
    hub.push(NAME, plain)
    hub.push("some/stranger", configured(plain, vocab_size=7))
    hub.push("some/pickled", {"config.json": plain["config.json"], "pytorch_model.bin": b"1"})
    assert said in await refusal(hub, **settings)


@pytest.mark.parametrize(
    "change",
    [
        {"use_dora": True},
        {"peft_type": "IA3"},
        {"init_lora_weights": "pissa"},
        {"lora_alpha": "8"},
        {"alpha_pattern": {"(": 2}},
    ],
)
@pytest.mark.parametrize("on_hub", [False, True])
async def test_an_adapters_config(hub, plain, tmp_path, change, on_hub):
    folder = save_plain_adapter(tmp_path / "adapter", save_plain(tmp_path / "base"), **change)
    hub.push(NAME, plain)
    hub.push("some/adapter", files_of(folder))
    said = await refusal(hub, lora_modules=[f"a={'some/adapter' if on_hub else folder}"])
    assert f"adapter_config.json: {next(iter(change))}" in said


async def test_a_backends_option(hub, plain):
    hub.push(NAME, plain)
    assert "need the C kernels" in await refusal(hub, cpu(isa="numpy"), quantization="int8")


@pytest.mark.parametrize(
    ("lost", "said"),
    [
        (["tokenizer.json"], "has no tokenizer.json; give --tokenizer"),
        ([INDEX], f"has no {WEIGHTS} or {INDEX}"),
        (["b.safetensors"], "has no b.safetensors"),
        ([f"2_Dense/{WEIGHTS}"], f"has no 2_Dense/{WEIGHTS}"),
    ],
)
async def test_a_file_that_the_repository_lacks(hub, plain, lost, said):
    hub.push(NAME, without(sharded(embedding(plain), "a.safetensors", "b.safetensors"), *lost))
    assert said in await refusal(hub)


async def test_a_bad_template_or_tokenizer(hub, plain):
    hub.push(NAME, {**plain, "chat_template.jinja": b"{% if %}"})
    assert "the chat template is not valid" in await refusal(hub)
    hub.push(NAME, {**plain, "tokenizer.json": b"{}"})
    assert "cannot be read as a tokenizer" in await refusal(hub)


async def test_a_head_that_only_the_index_shows(hub, plain):
    files = sharded(configured(plain, architectures=None), "a.safetensors")
    hub.push(NAME, {**files, INDEX: files[INDEX].replace(b"lm_head", b"score")})
    assert "tensor score.weight" in await refusal(hub)


async def test_trtllm(hub, plain):
    hub.push(NAME, plain)
    assert "needs an engine directory" in await refusal(hub, TrtllmBackend(), attention_window=8, sink_tokens=2)
    hub.push(NAME, configured(plain, architectures=["Qwen2ForRewardModel"]))
    assert "a reward head" in await refusal(hub, TrtllmBackend())


async def test_trtllm_passes_an_adapter_that_has_yet_to_come(hub, plain, tmp_path):
    hub.push(NAME, plain)
    hub.push("some/adapter", files_of(save_plain_adapter(tmp_path / "adapter", save_plain(tmp_path / "base"))))
    await locate(ServeSettings(model=NAME, lora_modules=["a=some/adapter"]), "chosen", TrtllmBackend())
    assert hub.weights_sent == ["adapter_model.safetensors", WEIGHTS]


async def test_verify(hub, plain, tmp_path):
    commit = hub.push(NAME, plain, "v1")
    settings = {"model": NAME, "revision": "v1", "backend": "cpu", "threads": 1, "report": tmp_path / "report.json"}
    with pytest.raises(StartupError, match="needs --attention-window"):
        await command.run(VerifySettings(**settings, sink_tokens=4))
    assert hub.weights_sent == []
    assert await command.run(VerifySettings(**settings, max_num_seqs=4))
    assert json.loads(settings["report"].read_text())["commit"] == commit


def test_another_rank(hub, plain):
    commit = hub.push(NAME, plain, "v1")
    with pytest.raises(StartupError, match="needs --attention-window"):
        follower_config(ModelSettings(model=NAME, revision="v1", sink_tokens=4), "chosen", CpuBackend())
    assert hub.weights_sent == []
    config = follower_config(ModelSettings(model=NAME, revision="v1"), "chosen", CpuBackend())
    assert (config.commit, files_of(config.model)) == (commit, plain)


async def test_what_passes_is_served_with_its_draft_and_adapter(hub, plain, tmp_path, go_offline):
    adapter = files_of(save_plain_adapter(tmp_path / "adapter", save_plain(tmp_path / "base")))
    hub.push(NAME, {**plain, "tokenizer.json": b"broken on main"})
    hub.push(NAME, plain, "v1")
    hub.push("some/draft", sharded(without(plain, "tokenizer.json"), "draft.safetensors"))
    hub.push("some/adapter", {**adapter, WEIGHTS: b"merged"})
    flags = {"speculative": "draft:some/draft", "lora_modules": ["a=some/adapter"], "kv_cache_tokens": 256}
    for offline in (False, True):
        go_offline(offline)
        async with serving(NAME, revision="v1", tokenizer=NAME, max_model_len=256, **flags) as api:
            reply = await api.post(COMPLETIONS, model="a", prompt="hi", max_tokens=3, ignore_eos=True)
        assert reply["usage"]["completion_tokens"] == 3
    assert hub.weights_sent == ["adapter_model.safetensors", "draft.safetensors", WEIGHTS]


async def test_an_embedding_model_is_served_with_its_dense_layer(hub, plain):
    hub.push(NAME, embedding(plain))
    async with serving(NAME, kv_cache_tokens=256) as api:
        assert len((await api.post("/v1/embeddings", input="hi"))["data"][0]["embedding"]) == 5


class Weightless(Backend):
    """A plugin from before `check_config`, which reads no safetensors."""

    @classmethod
    def probe(cls):
        return Probe(True, "")

    async def load(self, config):
        return Limits(vocab_size=1000, max_model_len=8, max_num_seqs=1, max_num_batched_tokens=8)

    async def step(self, batch, slots):
        return []


async def test_a_plugin_need_not_check_or_read_what_our_backends_do(hub, plain, go_offline):
    files = {**without(configured(plain, model_type="mamba"), WEIGHTS), "its/own.json": b"{}"}
    hub.push(NAME, files)
    for offline in (False, True):
        go_offline(offline)
        config, _ = await locate(ServeSettings(model=NAME), "chosen", Weightless())
        assert files_of(config.model) == files

"""Every family and feature on a real GPU. A warning fails a test, since it means that something fell back."""

import asyncio

import pytest
import torch
import transformers

from slotserve.backends import LoadConfig, Speculation, registry
from slotserve.backends.model import AttentionShape
from slotserve.backends.torch.runner import AcceleratorRunner
from slotserve.server.contract import verify_backend
from tests.support.adapters import save_adapter
from tests.support.agreement import assert_matches_transformers
from tests.support.checkpoints import FAMILIES, save_tiny
from tests.support.contract import assert_contract
from tests.support.engines import generate, running_engine
from tests.support.http import COMPLETIONS, serving

from .helpers import backend
from .kernel_cases import assert_attention_after_context, assert_experts_match, random_choices, random_experts
from .stand_in import HAS_GPU

pytestmark = pytest.mark.skipif(not HAS_GPU, reason="needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def nothing_falls_back(caplog):
    yield
    assert [record.getMessage() for record in caplog.get_records("call") if record.name.startswith("slotserve")] == []


def test_auto_takes_the_gpu():
    assert registry.choose("auto")[0] == "torch"


@pytest.mark.parametrize("graphs", [None, False])
@pytest.mark.parametrize("family", FAMILIES)
async def test_family(tmp_path, family, graphs):
    oracle = save_tiny(tmp_path, family, **FAMILIES[family])
    await assert_matches_transformers(backend("cuda", cuda_graphs=graphs), tmp_path, oracle, dtype="float32")


@pytest.mark.parametrize(("dtype", "triton"), [("auto", None), ("float16", None), ("float32", None), ("auto", False)])
async def test_contract_on_the_real_model(real_model, dtype, triton):
    await assert_contract(backend("cuda", triton=triton), real_model, dtype=dtype, kv_cache_tokens=8192)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
async def test_contract(tmp_path, dtype):
    save_tiny(tmp_path, "llama", dtype="bfloat16")
    await assert_contract(backend("cuda"), tmp_path, dtype=dtype)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "qwen3_5_text"])
async def test_every_graph_passes_its_check_in_16_bits_and_no_step_is_eager(tmp_path, family, monkeypatch):
    save_tiny(tmp_path, family, **{**FAMILIES[family], "max_position_embeddings": 4096})
    served = backend("cuda", cuda_graphs=True)
    async with running_engine(served, tmp_path, dtype="bfloat16", kv_cache_tokens=65536) as engine:
        [runner] = served.loaded.runners
        assert set(runner.graphs) == {*runner.buckets.decoding, *runner.buckets.mixed}
        monkeypatch.setattr(AcceleratorRunner, "forward", None)
        prompts = [[length % 100] * length for length in (3000, *range(1, 300, 3))]
        outputs = await asyncio.gather(*(generate(engine, prompt, max_tokens=9) for prompt in prompts))
    assert {len(output.tokens) for output in outputs} == {9}


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
async def test_graphs_that_hold_nccl_collectives(tmp_path, family):
    sizes = {"intermediate_size": 96, **({"moe_intermediate_size": 24} if family == "qwen3_moe" else {})}
    oracle = save_tiny(tmp_path, family, **{**FAMILIES[family], **sizes})
    served = backend("cuda", cuda_graphs=True)
    await assert_matches_transformers(served, tmp_path, oracle, dtype="float32", tensor_parallel_size=2)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("feature", ["adapters", "speculation", "attention window", "weight streaming", "embeddings"])
async def test_feature(tmp_path, feature, dtype):
    save_tiny(model := tmp_path / "model", "llama", num_hidden_layers=4)
    save_adapter(tmp_path / "adapter", model, 0)
    settings = {
        "adapters": {"adapters": {"a": tmp_path / "adapter"}},
        "speculation": {"speculation": Speculation("draft", model)},
        "attention window": {"attention_window": 40, "sink_tokens": 4},
        "weight streaming": {"gpu_weights_percent": 0.25},
        "embeddings": {"task": "embed"},
    }
    report = await verify_backend(backend("cuda"), LoadConfig(model=model, dtype=dtype, **settings[feature]))
    assert report.failures == []
    assert [check.outcome for check in report.checks if check.name == feature] == ["pass"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
async def test_an_encoder(tmp_path, dtype):
    torch.manual_seed(0)
    config = transformers.BertConfig(hidden_size=128, num_attention_heads=4, num_hidden_layers=2, intermediate_size=200)
    transformers.BertModel(config).save_pretrained(tmp_path)
    await assert_contract(backend("cuda"), tmp_path, dtype=dtype)


async def test_streamed_layers_that_take_longer_to_copy_than_to_run(tmp_path):
    """Each has 48 MB, so a product that did not wait for its copy would read another layer's weights."""
    save_tiny(tmp_path, "llama", num_hidden_layers=5, hidden_size=1020, intermediate_size=4096)
    outputs = []
    for share in (1.0, 0.4, 0.0):
        config = {"dtype": "float32", "gpu_weights_percent": share}
        async with running_engine(backend("cuda", cuda_graphs=False), tmp_path, **config) as engine:
            outputs.append(await generate(engine, range(200), max_tokens=20, seed=0, logprobs=5))
    assert outputs[0] == outputs[1] == outputs[2]


async def test_grammars_beside_free_text(plain_model):
    async with serving(plain_model, backend("cuda"), speculative="ngram") as api:
        rules = [{"structured_outputs": {"regex": "(ab){12}[0-9]{3}"}}, {"ignore_eos": True}]
        held, free = await asyncio.gather(*(api.post(COMPLETIONS, prompt="Hi", max_tokens=40, **r) for r in rules))
    text = held["choices"][0]["text"]
    assert (text[:24], len(text), text[24:].isdigit()) == ("ab" * 12, 27, True)
    assert free["usage"]["completion_tokens"] == 40


@pytest.mark.parametrize(
    ("experts", "per_token", "held", "hidden_size", "inner_size"),
    [
        pytest.param(128, 8, range(128), 2048, 768, id="Qwen3-30B-A3B"),
        pytest.param(128, 8, range(32, 64), 2048, 768, id="a quarter of Qwen3-30B-A3B"),
        pytest.param(8, 2, range(8), 4096, 14336, id="Mixtral"),
        pytest.param(20, 2, range(20), 4096, 14336, id="more than 2**31 weights"),
    ],
)
def test_experts_of_a_real_size(kernel_device, experts, per_token, held, hidden_size, inner_size):
    weights = random_experts(kernel_device, "bfloat16", held, hidden_size, inner_size)
    for tokens in (1, 16, 200, 8192):
        chosen = random_choices(tokens, experts, per_token)
        first, second = (assert_experts_match(*weights, held, "silu", chosen) for _ in range(2))
        assert torch.equal(first, second)
    assert_experts_match(*weights, held, "silu", [list(held[-per_token:])] * 2048)


@pytest.mark.parametrize("chunks", [[(30_000, 2048), (0, 300), (31_000, 1)], [(32_000, 70)], [(32_000, 1)]])
@pytest.mark.parametrize(("window", "sink_tokens"), [(None, 0), (4096, 4)])
def test_attention_after_a_long_context(kernel_device, chunks, window, sink_tokens):
    """The scale makes the softmax sharp. A flat one would average the values to nearly 0, right or wrong."""
    shape = AttentionShape(
        heads=32, kv_heads=8, head_size=128, scale=0.4, group=0, window=window, sink_tokens=sink_tokens
    )
    processors = torch.cuda.get_device_properties(kernel_device).multi_processor_count
    assert_attention_after_context(kernel_device, shape, chunks, "bfloat16", processors)

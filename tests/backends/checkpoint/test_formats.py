"""Each quantized format against its own tools: the decoded weights, and then the served model."""

import json
import re
import shutil
from functools import cache, partial

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from slotserve.backends import Speculation, StartupError
from slotserve.backends.checkpoint import open_weights
from slotserve.backends.checkpoint.quantized import Quantized
from slotserve.sampling import SamplingParams
from slotserve.server.engine import Job
from slotserve.server.engine.job import Adapter
from tests.backends.checkpoint.test_bad_checkpoints import refusal
from tests.backends.cpu.test_determinism import assert_one_answer
from tests.backends.torch.helpers import backend as torch_backend
from tests.backends.torch.parallel.test_shards import assert_agrees, load_shards
from tests.support import quantized
from tests.support.agreement import assert_matches_transformers
from tests.support.checkpoints import edit_json, oracle_logprobs, save_tiny
from tests.support.engines import complete, cpu, generate, running_engine
from tests.support.quantized import save_awq, save_compressed, save_fp8, save_gptq, scheme

EXPERTS = {"family": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
ODD = {"family": "mistral", "hidden_size": 75, "intermediate_size": 100}
MATRIX = "model.layers.0.mlp.down_proj"


def compressed(preset, model=(), **weights):
    return lambda folder: save_compressed(folder, {"": scheme(preset, **weights)}, **dict(model))


def mixed(folder, **model):
    schemes = {
        "k_proj": None,
        "v_proj": scheme("FP8"),
        "1.up_proj": None,
        "gate_proj": scheme("NVFP4"),
        "": scheme("W4A16_ASYM", group_size=32),
    }
    return save_compressed(folder, schemes, **model)


FORMATS = {
    "W4A16": compressed("W4A16", group_size=32),
    "W4A16 asymmetric, stored fused": compressed("W4A16_ASYM", {"family": "phi3"}, group_size=32),
    "W4A16 by rows": compressed("W4A16_ASYM", ODD, strategy="channel", group_size=None),
    "W8A16": compressed("W8A16", ODD, strategy="channel", group_size=None),
    "W8A16 asymmetric": compressed("W8A16", strategy="group", group_size=32, symmetric=False),
    "W8A8": compressed("W8A8", ODD),
    "W8A8 asymmetric": compressed("W8A8", symmetric=False),
    "FP8": compressed("FP8", ODD),
    "FP8_DYNAMIC, rows reordered": compressed("FP8_DYNAMIC", {"family": "glm4"}),
    "FP8_BLOCK": compressed("FP8_BLOCK", {"hidden_size": 136}),
    "NVFP4": compressed("NVFP4"),
    "MXFP4": compressed("MXFP4A16"),
    "MXFP8": compressed("MXFP8"),
    "mixed": partial(mixed, family="glm4"),
    "mixed experts": partial(mixed, **EXPERTS),
    "fp8 blocks": partial(save_fp8, preset="FP8_BLOCK", scale_name="weight_scale_inv", block_structure=[40, 64]),
    "fp8 rows": partial(save_fp8, preset="FP8_DYNAMIC", scale_name="weight_scale"),
    "fp8 whole": partial(save_fp8, preset="FP8", scale_name="weight_scale"),
    "awq": partial(save_awq, family="qwen2"),
    "gptq": partial(save_gptq, sym=True),
    "gptq act-order": partial(save_gptq, group_size=64, desc_act=True),
    "gptq v2, 8 bits by rows": partial(save_gptq, bits=8, group_size=-1, checkpoint_format="gptq_v2"),
    "modelopt": quantized.save_modelopt,
    "modelslim": quantized.save_modelslim,
    "modelslim float16": partial(quantized.save_modelslim, float16=True),
    "modelslim W8A16 and W8A8_MIX": partial(quantized.save_modelslim, schemes=("W8A8_MIX", "W8A16")),
    "mxfp4": quantized.save_mxfp4,
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: FORMATS[name](tmp_path_factory.mktemp("format")))


def assert_decodes(folder, expected):
    assert expected
    with open_weights(folder) as weights:
        for name, weight in expected.items():
            matrix = weights.matrix(name, *weight.shape)
            assert isinstance(matrix, Quantized)
            np.testing.assert_array_equal(matrix.dense(), weight.numpy(), name)


@pytest.mark.parametrize("name", FORMATS)
async def test_a_format(saved, name):
    assert_decodes(saved(name).folder, saved(name).weights)
    for backend in (cpu(isa="numpy"), torch_backend()):
        await assert_matches_transformers(backend, saved(name).folder, saved(name).oracle(), lengths=[20])


@pytest.mark.parametrize("name", FORMATS)
async def test_a_format_stays_packed_on_cpu(saved, name, caplog):
    """The tolerance is for the rounding of activations. tests/backends/cpu holds the kernels to exact products."""
    await assert_matches_transformers(cpu(), saved(name).folder, saved(name).oracle(), lengths=[20], tolerance=0.3)
    assert "widened" not in caplog.text


@pytest.mark.parametrize("name", ["mixed", "mixed experts"])
async def test_one_seed_gives_one_answer_on_packed_weights(saved, name):
    assert await assert_one_answer(saved(name).folder, chunks=(7, 256)) > 0


@pytest.mark.parametrize("preset", ["W4A16", "FP8_BLOCK"])
async def test_a_checkpoint_that_compressed_tensors_saves_and_transformers_reads(tmp_path, preset):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = save_tiny(
        tmp_path / "plain", "llama", hidden_size=256, intermediate_size=384, num_attention_heads=4, head_dim=64
    )
    apply_quantization_config(model, QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"]))
    for name, scale in model.named_parameters():
        if name.endswith("weight_scale"):
            scale.data.uniform_(0.01, 0.03)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    settings = transformers.CompressedTensorsConfig(dequantize=True)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=settings)
    assert_decodes(tmp_path, {k: v for k, v in oracle.state_dict().items() if quantized.is_projection(k)})


def test_fp8_blocks_as_transformers_reads_them(tmp_path):
    def quantize(module, weight, bias):
        scales = torch.rand(weight.shape[0] // 128, weight.shape[1] // 128)
        return {"weight": weight.to(torch.float8_e4m3fn), "weight_scale_inv": scales}, weight

    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    shape = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64, "num_hidden_layers": 1}
    folder, names, _ = quantized.save_quantized(tmp_path, quantize, settings, **shape)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).state_dict()
    assert_decodes(folder, {name: oracle[name] for name in names})


@pytest.mark.parametrize("name", FORMATS)
async def test_paddle(saved, name):
    from slotserve.backends.paddle import PaddleBackend

    backend = PaddleBackend(PaddleBackend.Options(device="cpu"))
    await assert_matches_transformers(backend, saved(name).folder, saved(name).oracle(), lengths=[20], threads=1)


@pytest.mark.parametrize("name", ["mixed", "awq", "gptq act-order"])
async def test_torch_keeps_weights_packed(saved, name, caplog, monkeypatch):
    monkeypatch.setattr("slotserve.backends.torch.packed._WIDENED_AT_ONCE", 5000)
    backend = torch_backend(packed_weights=True)
    await assert_matches_transformers(backend, saved(name).folder, saved(name).oracle(), lengths=[20])
    assert "widened" not in caplog.text


async def test_a_packed_product_that_is_wrong_is_not_used(saved, caplog, monkeypatch):
    monkeypatch.setattr("slotserve.backends.torch.packed._unpack", lambda packed, bits: packed.repeat(1, 2) & 15)
    backend = torch_backend(packed_weights=True)
    await assert_matches_transformers(backend, saved("awq").folder, saved("awq").oracle(), lengths=[20])
    assert "packed 4-bit product" in caplog.text
    assert "widened" in caplog.text


async def test_streaming_and_what_widening_costs(saved, caplog):
    model = saved("mixed experts")
    await assert_matches_transformers(
        torch_backend(), model.folder, model.oracle(), lengths=[20], gpu_weights_percent=0.5
    )
    (record,) = [record for record in caplog.records if "widened to float32" in record.message]
    _, packed, wide = record.args
    assert wide * 2**20 == sum(weight.numel() * 4 for weight in model.weights.values())
    assert wide / 8 < packed < wide / 4


@pytest.mark.parametrize("settings", [{}, {"dtype": "float32"}, {"dtype": "bfloat16"}, {"quantization": "int8"}])
async def test_cpu_widens_only_when_asked_for_float32(saved, caplog, settings):
    async with running_engine(cpu(), saved("mixed experts").folder, kv_cache_tokens=256, **settings):
        widened = re.findall(r"widened to (\w+)", caplog.text)
    assert widened == (["float32"] if settings.get("dtype") == "float32" else [])


@pytest.mark.parametrize(
    ("backend", "tolerance"),
    [(partial(cpu, isa="numpy"), 5e-4), (partial(torch_backend, packed_weights=True), 5e-4), (cpu, 0.3)],
)
async def test_lora(saved, tmp_path, backend, tolerance):
    """The packed kernels of `cpu` round activations, which moves a logprob less than the adapter does."""
    from tests.support.adapters import save_adapter

    model, prompt = saved("mixed"), list(range(20, 50))
    oracle = save_adapter(tmp_path, model.plain, 1)
    job = Job(prompt, SamplingParams(max_tokens=4, temperature=0, logprobs=0), adapter=Adapter(1, b"1"))
    async with running_engine(backend(), model.folder, adapters={"a": tmp_path}, kv_cache_tokens=256) as engine:
        output = await complete(engine, job)
    chosen = np.arange(4) + len(prompt) - 1, output.tokens
    expected, without = (oracle_logprobs(each, prompt + output.tokens)[chosen] for each in (oracle, model.oracle()))
    np.testing.assert_allclose([entry.logprob for entry in output.logprobs], expected, atol=tolerance)
    assert np.abs(expected - without).max() > 2 * tolerance


async def test_a_quantized_draft_changes_no_token(saved):
    tokens = []
    for speculation in (None, Speculation("draft", saved("NVFP4").folder)):
        async with running_engine(cpu(), saved("W4A16").folder, speculation=speculation, kv_cache_tokens=256) as engine:
            tokens.append((await generate(engine, range(20), max_tokens=20, seed=1)).tokens)
    assert tokens[0] == tokens[1]


@pytest.mark.parametrize(
    ("name", "tp_size", "whole_experts"),
    [
        ("W4A16 asymmetric, stored fused", 2, False),
        ("W4A16 by rows", 4, False),
        ("mixed", 2, False),
        ("mixed experts", 2, False),
        ("mixed experts", 2, True),
        ("gptq", 2, False),
        ("modelslim", 4, False),
    ],
)
def test_tensor_parallelism(saved, name, tp_size, whole_experts):
    assert_agrees(saved(name).folder, saved(name).oracle(), tp_size, 1, whole_experts)


@pytest.mark.parametrize(
    ("name", "tp_size", "said"),
    [
        ("awq", 4, "input 48 lies inside a group of 32"),
        ("fp8 blocks", 2, "group of 64"),
        ("gptq act-order", 2, "act-order"),
    ],
)
def test_a_cut_that_would_split_a_group_is_refused(saved, name, tp_size, said):
    with pytest.raises(StartupError, match=f"o_proj.weight cannot be split.*{said}"):
        load_shards(saved(name).folder, tp_size, 1)


@pytest.mark.parametrize(
    ("name", "tensor", "change", "said"),
    [
        ("W4A16", "weight_scale", None, "is missing"),
        ("W4A16", "weight_scale", lambda tensor: tensor[:, 1:], "is [96, 5], which fits no group size"),
        ("fp8 rows", "weight_scale", lambda tensor: tensor.T, "is [1, 96], which fits no group size"),
        ("W4A16", "weight_packed", lambda tensor: tensor[:, 1:], "is [96, 23], which does not hold 192"),
        ("W4A16", "weight_g_idx", lambda _: torch.zeros(192).int(), "does not put the inputs in groups of 32"),
        ("W4A16", "pre_quant_scale", lambda _: torch.ones(192), "is no part of the model"),
        ("fp8 rows", "weight", lambda tensor: tensor.to(torch.float8_e5m2), "is F8_E5M2"),
        ("fp8 rows", "weight", lambda tensor: tensor[:, 2:], "is [96, 190]; the model's config.json implies"),
        ("awq", "qzeros", lambda tensor: tensor[1:], "is [5, 12]; expected [6, 12]"),
        ("awq", "qweight", lambda tensor: tensor[:0], "is [0, 12]"),
        ("gptq", "qzeros", lambda tensor: tensor[:, 3:], "is [6, 9], not 4 or 8 bits"),
        ("gptq", "g_idx", lambda tensor: tensor * 2, "does not put the inputs in groups"),
        ("gptq", "bias", lambda tensor: tensor + 1, "is no part of the model"),
        ("gptq", "qzeros", lambda tensor: ~tensor, "is not symmetric, though sym is true"),
        ("modelopt", "weight_scale", lambda tensor: tensor.view(torch.uint8), "is U8"),
        ("NVFP4", "weight_scale", lambda tensor: tensor.view(torch.uint8), "is U8"),
        ("modelopt", "weight_scale_2", None, "is missing"),
        ("modelslim", "weight_scale", lambda tensor: tensor.repeat(1, 2), "is [96, 2], which fits no group size"),
        ("modelslim", "weight_offset", lambda tensor: tensor + 1, "is not zero"),
    ],
)
async def test_a_damaged_tensor_is_named(saved, tmp_path, name, tensor, change, said):
    folder = damaged(saved(name).folder, tmp_path, f"{MATRIX}.{tensor}", change)
    assert f"{MATRIX}.{tensor} {said}" in await refusal(folder)


@pytest.mark.parametrize(
    ("name", "tensor", "value"),
    [
        ("W4A16", f"{MATRIX}.weight_scale", torch.inf),
        ("NVFP4", f"{MATRIX}.weight_global_scale", 0),
        ("awq", f"{MATRIX}.scales", torch.nan),
        ("gptq", f"{MATRIX}.scales", torch.inf),
        ("modelslim", "model.layers.0.self_attn.o_proj.input_scale", 0),
        ("mxfp4", "model.layers.0.mlp.experts.down_proj_scales", 255),
    ],
)
async def test_scales_must_be_finite(saved, tmp_path, name, tensor, value):
    said = await refusal(damaged(saved(name).folder, tmp_path, tensor, lambda scales: scales.fill_(value)))
    assert tensor.rpartition(".")[0] in said
    assert "has a scale that is not a finite number" in said


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ({f"{MATRIX}.weight": "W4A8_DYNAMIC"}, "is 'W4A8_DYNAMIC'; supported"),
        ({"metadata": {"quarot": {"max_tp_size": 4}}}, "metadata.quarot is set"),
    ],
)
async def test_what_modelslim_describes_and_we_cannot_run_is_refused(saved, tmp_path, entry, said):
    folder = shutil.copytree(saved("modelslim").folder, tmp_path / "model")
    edit_json(folder / "quant_model_description.json", **entry)
    assert said in await refusal(folder)


def damaged(original, tmp_path, name, change):
    """A copy of a checkpoint with one tensor changed, or without it if `change` is None."""
    folder = shutil.copytree(original, tmp_path / "model")
    (file,) = folder.glob("*.safetensors")
    tensors = load_file(file)
    tensor = tensors.pop(name, None)
    save_file(tensors | ({name: change(tensor).contiguous()} if change else {}), file)
    return folder


def test_a_row_of_blocks_is_not_taken_for_a_scale_for_each_row(tmp_path):
    scales = torch.tensor([[2.0, 3.0]])
    codes = torch.ones(2, 256).to(torch.float8_e4m3fn)
    save_file({"gate.weight": codes, "gate.weight_scale_inv": scales}, tmp_path / "model.safetensors")
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings}))
    assert_decodes(tmp_path, {"gate.weight": scales.repeat_interleave(128, 1).expand(2, -1)})

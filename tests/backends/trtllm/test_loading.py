import json
import shutil
import sys
from pathlib import Path

import pytest

from slotserve.backends import Capability, LoadConfig, StartupError
from slotserve.backends.checkpoint import Fields
from slotserve.backends.interface import Speculation
from slotserve.backends.registry import parse_options
from slotserve.backends.trtllm import TrtllmBackend, TrtllmOptions
from slotserve.backends.trtllm import backend as backend_module
from slotserve.backends.trtllm.engine_config import read_engine_config
from tests.backends.trtllm.driving import PROMPT, loaded
from tests.backends.trtllm.models import greedy, load_model, save_adapter, save_engine
from tests.support.checkpoints import add_text_files, edit_json, save_tiny
from tests.support.engines import cpu

OLD_FORMAT = {
    "builder_config": {
        "vocab_size": 203,
        "precision": "float16",
        "max_batch_size": 8,
        "max_input_len": 100,
        "max_output_len": 28,
        "max_beam_width": 3,
        "tensor_parallel": 1,
    },
    "plugin_config": {"lora_plugin": False},
}


@pytest.fixture
def four_gpus(monkeypatch):
    monkeypatch.setattr(backend_module, "gpu_count", lambda: 4)


async def refusal(model, options=(), **config):
    with pytest.raises(StartupError) as raised:
        async with loaded(model, options, **config):
            pass
    assert "\n" not in str(raised.value)
    return str(raised.value)


def test_probe(monkeypatch, install):
    monkeypatch.setattr(backend_module, "gpu_count", lambda: 0)
    assert (TrtllmBackend.probe().usable, "no NVIDIA GPU" in TrtllmBackend.probe().detail) == (False, True)
    monkeypatch.setattr(backend_module, "gpu_count", lambda: 1)
    assert (TrtllmBackend.probe().usable, "slotserve[trtllm]" in TrtllmBackend.probe().detail) == (False, True)
    install("1.2")
    del sys.modules["tensorrt_llm"]
    assert (TrtllmBackend.probe().usable, TrtllmBackend.probe().rank) == (True, 40)
    assert "tensorrt_llm" not in sys.modules


async def test_a_missing_or_unsuitable_library(install, small, tmp_path):
    assert "slotserve[trtllm]" in await refusal(small)
    install("1.1")
    assert "install 1.2 or later" in await refusal(small)
    install("1.3")
    assert "cannot load engines" in await refusal(save_engine(tmp_path / "engine", small))
    assert "only the torch sampler" in await refusal(small, {"sampler": "trtllm"})


@pytest.mark.parametrize("series", ["1.2", "1.3"])
async def test_settings_reach_the_llm_api(install, small, four_gpus, series):
    bench = install(series)
    options = {"kv_cache_free_gpu_memory_fraction": 0.5, "kv_cache_enable_block_reuse": False}
    sizes = {"max_num_seqs": 3, "max_model_len": 200, "max_num_batched_tokens": 64, "kv_cache_tokens": 900}
    ranks = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "expert_parallel": True}
    async with loaded(small, options, dtype="float32", **sizes, **ranks) as driver:
        limits = driver.limits
        assert len((await driver.reply([7] * 190, max_tokens=10)).tokens) == 10
    assert (limits.max_num_seqs, limits.max_model_len, limits.max_num_batched_tokens) == (3, 200, 600)
    assert (limits.cache_groups, limits.precision) == ((), "float32")
    (got,) = bench.loads
    assert (got.max_batch_size, got.max_seq_len, got.max_num_tokens) == (3, 200, 64)
    assert (got.tensor_parallel_size, got.pipeline_parallel_size, got.moe_expert_parallel_size) == (2, 2, 2)
    cache = got.kv_cache_config
    assert cache.max_tokens == 900
    assert (cache.free_gpu_memory_fraction, cache.enable_block_reuse) == (0.5, False)


@pytest.mark.parametrize("series", ["1.2", "1.3"])
@pytest.mark.parametrize(("kind", "method"), [("ngram", "NGramDecodingConfig"), ("draft", "DraftTargetDecodingConfig")])
async def test_speculation(install, small, series, kind, method):
    bench = install(series)
    async with loaded(small, speculation=Speculation(kind, small if kind == "draft" else None, 5)) as driver:
        assert Capability.LOGPROBS not in driver.limits.capabilities
        assert (Capability.PENALTIES in driver.limits.capabilities) == (series == "1.3")
    got = bench.loads[0].speculative_config
    assert (type(got).__name__, got.max_draft_len) == (method, 5)


async def test_options_and_settings_reach_from_dir(install, small, tmp_path, four_gpus):
    bench = install("1.2")
    engine = save_engine(
        tmp_path / "engine",
        small,
        mapping={"tp_size": 2, "pp_size": 2},
        plugins={"lora_plugin": "float32"},
        pretrained={"num_medusa_heads": 2},
    )
    adapter = save_adapter(tmp_path / "adapter", small, rank=2, modules=("q_proj",))
    switches = ["debug_mode", "enable_context_fmha_fp32_acc", "fail_fast_on_attention_window_too_large"]
    flags = [f"{name}=true" for name in switches] + ["medusa_choices=[[0],[0,1]]", f"lora_dir={adapter}"]
    options = parse_options("trtllm", TrtllmOptions, flags, {"SLOTSERVE_TRTLLM_LORA_CKPT_SOURCE": "nemo"})
    settings = {"attention_window": 64, "sink_tokens": 4, "gpu_weights_percent": 0.25, "kv_cache_tokens": 128}
    async with loaded(engine, options.given(*options.__struct_fields__), tensor_parallel_size=2, **settings) as driver:
        assert driver.limits.max_model_len == 400  # a window lets the context outgrow the cache
    expected = dict.fromkeys(switches, True) | {
        "medusa_choices": [[0], [0, 1]],
        "multi_block_mode": False,
        "lora_dir": [str(adapter)],
        "lora_ckpt_source": "nemo",
        "max_attention_window_size": [64],
        "sink_token_length": 4,
        "gpu_weights_percent": 0.25,
        "max_tokens_in_paged_kv_cache": 128,
    }
    assert {name: getattr(bench.loads[0], name) for name in expected} == expected
    async with loaded(save_engine(tmp_path / "plain", small), {"multi_block_mode": False}):
        assert bench.loads[1].multi_block_mode is False


@pytest.mark.parametrize(
    ("build", "config", "expected"),
    [
        ({}, {}, (4, 400, 300, None, "float32")),
        ({"plugins": {"context_fmha": True}}, {}, (4, 400, 350, None, "float32")),
        ({"pretrained": {"quantization": {"quant_algo": "FP8"}}}, {}, (4, 400, 300, None, "int8")),
        ({"kv_cache_type": "DISABLED"}, {}, (4, 400, 300, 1, "float32")),
        ({}, {"max_num_seqs": 2, "kv_cache_tokens": 100}, (2, 100, 99, None, "float32")),
    ],
)
async def test_an_engines_limits(install, small, tmp_path, build, config, expected):
    install("1.2")
    async with loaded(save_engine(tmp_path / "engine", small, **build), **config) as driver:
        got = driver.limits
        assert (got.max_num_seqs, got.max_model_len, got.max_prompt_len, got.max_output_len, got.precision) == expected
        assert {Capability.SEED, Capability.PENALTIES} <= got.capabilities
        longest = (PROMPT * 100)[: got.max_prompt_len]
        assert (await driver.reply(longest, max_tokens=1)).tokens == greedy(load_model(small), longest, 1)


async def test_the_old_format_is_read_and_the_vendors_refusal_explained(install, tmp_path):
    install("1.2")
    (tmp_path / "config.json").write_text(json.dumps(OLD_FORMAT))
    old = read_engine_config(Fields.read(tmp_path / "config.json"))
    assert (old.max_batch_size, old.max_input_len, old.max_seq_len, old.max_beam_width) == (8, 100, 128, 3)
    assert (old.dtype, old.ranks, old.kv_cache, old.lora) == ("float16", 1, True, False)
    assert "rebuild it" in await refusal(tmp_path)
    wide = {"builder_config": {**OLD_FORMAT["builder_config"], "tensor_parallel": 2, "pipeline_parallel": 3}}
    assert read_engine_config(Fields(tmp_path, wide)).ranks == 6


def compressed(kind, **others):
    group = {"format": f"{kind}-quantized", "weights": {"type": kind, "num_bits": 8}}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, **others}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, None),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, None),
        (compressed("float"), None),
        ({"quant_method": "fp8"}, "weight_block_size is absent"),
        ({"quant_method": "awq"}, "quant_method is 'awq'"),
        ({"quant_method": "gptq"}, "quant_method is 'gptq'"),
        (compressed("int"), "weights.type is 'int'"),
        (compressed("float", transform_config={"config_groups": {}}), "transform_config"),
    ],
)
async def test_only_formats_that_the_vendor_reads_are_passed_on(small, tmp_path, settings, named):
    shutil.copy(small / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=settings)
    if named:
        assert named in await refusal(tmp_path)
    else:
        assert TrtllmBackend()._choose_route(LoadConfig(model=tmp_path)).limits.precision == "int8"


EITHER = [
    ({}, {"threads": 2}, "--threads"),
    ({}, {"quantization": "int8"}, "--quantization"),
    ({}, {"dynamic_adapters": True}, "--lora-dir"),
    ({}, {"logits_processors": [print]}, "logits processors"),
    ({}, {"dtype": "float16"}, "--dtype"),
    ({}, {"max_model_len": 600}, "--max-model-len"),
    ({}, {"max_model_len": 300, "kv_cache_tokens": 100}, "--kv-cache-tokens"),
    ({}, {"max_num_batched_tokens": 16}, "--max-num-batched-tokens"),
    ({}, {"expert_parallel": True}, "--enable-expert-parallel"),
    ({}, {"speculation": Speculation("medusa", Path())}, "--speculative"),
    ({}, {"adapters": {"a": Path("no-such-adapter")}}, "no-such-adapter"),
    ({"lora_ckpt_source": "nemo"}, {}, "lora_ckpt_source"),
    ({"medusa_choices": [[0]]}, {}, "medusa_choices"),
]


@pytest.mark.parametrize(
    ("options", "config", "named"),
    [
        *EITHER,
        ({}, {"attention_window": 64}, "--attention-window"),
        ({"lora_dir": "."}, {"speculation": Speculation("ngram")}, "--speculative with --lora-modules"),
        ({}, {"sink_tokens": 4}, "--sink-tokens"),
        ({}, {"gpu_weights_percent": 0.0}, "--gpu-weights-percent"),
        ({}, {"tensor_parallel_size": 8}, "8 GPUs, and 4 are visible"),
        ({"multi_block_mode": False}, {}, "multi_block_mode"),
        ({"debug_mode": True}, {}, "debug_mode"),
        ({"guided_decoding": True}, {}, "tokenizer.json"),
        ({"sampler": "trtllm"}, {"speculation": Speculation("ngram")}, "torch sampler"),
    ],
)
async def test_a_checkpoint_refuses_by_name(small, four_gpus, options, config, named):
    assert named in await refusal(small, options, **config)


@pytest.mark.parametrize(
    ("options", "config", "named"),
    [
        *EITHER,
        ({}, {"max_num_seqs": 5}, "max_batch_size is 4"),
        ({}, {"tensor_parallel_size": 2}, "--tensor-parallel-size 2: it was built for 1"),
        ({}, {"pipeline_parallel_size": 2}, "--pipeline-parallel-size 2: it was built for 1"),
        ({"lora_dir": "."}, {}, "LoRA plugin"),
        ({"sampler": "torch"}, {}, "sampler"),
        ({"llm_arguments": {"stream_interval": 2}}, {}, "llm_arguments"),
    ],
)
async def test_an_engine_refuses_by_name(small, tmp_path, options, config, named):
    assert named in await refusal(save_engine(tmp_path / "engine", small), options, **config)


async def test_bad_files(install, small, tmp_path):
    install("1.2")
    assert "build_config.max_seq_len" in await refusal(save_engine(tmp_path / "bad", small, max_seq_len=None))
    (engine := save_engine(tmp_path / "empty", small)).joinpath("rank0.engine").unlink()
    assert "rank0.engine" in await refusal(engine)
    adapter = save_adapter(tmp_path / "adapter", small, rank=2, modules=("lm_head",))
    assert "cannot apply base_model.model.lm_head" in await refusal(small, adapters={"a": adapter})


@pytest.mark.parametrize("error", ["ImportError('libmpi.so.40')", "RuntimeError('cannot load MPI library')"])
async def test_a_library_without_mpi_says_what_it_lacks(small, tmp_path, monkeypatch, error):
    (tmp_path / "tensorrt_llm.py").write_text(f"raise {error}")
    monkeypatch.syspath_prepend(tmp_path)
    assert "Open MPI" in await refusal(small)


async def test_a_workers_own_error_is_reported_without_its_stack_trace(install, small):
    install("1.2").start_error = MemoryError("CUDA out of memory.\nTried to allocate 2 GiB\n1  0x7f00 frame")
    assert (await refusal(small)).endswith("MemoryError: CUDA out of memory. Tried to allocate 2 GiB")


async def test_a_release_that_lost_its_cpp_sampler_early_gets_the_other(install, small):
    install("early 1.3")
    async with loaded(small) as driver:
        assert Capability.PENALTIES in driver.limits.capabilities


async def test_the_cpp_sampler_is_never_asked_for_logprobs(install, small):
    bench = install("1.2")
    async with loaded(small) as driver:
        assert len((await driver.reply(logprobs=1)).logprobs) == 8
    assert {job.logprobs for job in bench.jobs} == {None}


async def test_a_tokenizer_larger_than_the_model_costs_only_structured_output(install, small, real_model, tmp_path):
    install("1.2")
    model = shutil.copytree(small, tmp_path / "model")
    add_text_files(model, real_model)
    async with loaded(model) as driver:
        assert Capability.GRAMMAR not in driver.limits.capabilities
    assert "fewer tokens (203) than its tokenizer" in await refusal(model, {"guided_decoding": True})


async def test_a_fused_qkv_adapter_is_applied_and_a_fused_mlp_one_is_refused(install, tmp_path):
    install("1.2")
    save_tiny(model := tmp_path / "phi3", "phi3")
    attention = save_adapter(tmp_path / "attention", model, rank=2, modules=("qkv_proj",))
    async with loaded(model, adapters={"a": attention}) as driver:
        assert (await driver.reply(adapter=1)).tokens == greedy(load_model(model, attention), PROMPT, 8)
    mlp = save_adapter(tmp_path / "mlp", model, rank=2, modules=("gate_up_proj",))
    assert "gate_up_proj" in await refusal(model, adapters={"a": mlp})


@pytest.mark.parametrize("family", ["mistral", "qwen2"])
async def test_mlp_adapters_are_refused_where_the_vendor_gets_them_wrong(install, tmp_path, family):
    install("1.2")
    save_tiny(model := tmp_path / family, family)
    adapter = save_adapter(tmp_path / "adapter", model, rank=2, modules=("q_proj", "down_proj"))
    assert f"down_proj.lora_A.weight to a {family} model" in await refusal(model, adapters={"a": adapter})


@pytest.mark.parametrize(("stored", "named"), [([], "needs --lora-modules"), (["lora/0"], "engine/lora/0")])
async def test_an_engine_with_the_lora_plugin_needs_adapters(install, small, tmp_path, stored, named):
    install("1.2")
    engine = save_engine(
        tmp_path / "engine", small, plugins={"lora_plugin": "float32"}, lora_config={"lora_dir": stored}
    )
    assert named in await refusal(engine)


@pytest.mark.parametrize("family", ["deepseek_v32", "qwen4_moe"])
async def test_a_family_that_the_shared_model_refuses_is_left_to_the_vendor(install, tmp_path, family):
    install("1.2")
    config = {"model_type": family, "text_config": {"vocab_size": 203, "max_position_embeddings": 64}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    await TrtllmBackend().check_config(LoadConfig(model=tmp_path))
    with pytest.raises(StartupError, match="a sparse indexer"):
        await cpu().check_config(LoadConfig(model=tmp_path))

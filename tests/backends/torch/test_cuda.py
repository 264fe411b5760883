"""The backend with `device=cuda`: its kernels and graphs together, and each way that they fall back."""

import sys
from dataclasses import replace

import pytest

from slotserve.backends import BackendError, LoadConfig, StartupError
from slotserve.backends.runtime.synthetic import trial_batch
from slotserve.backends.torch.choice import choose_device
from slotserve.backends.torch.cuda.buckets import Bucket
from slotserve.backends.torch.cuda.recorder import Recorder
from slotserve.backends.torch.runner import AcceleratorRunner
from slotserve.sampling import SamplingParams, SlotBuffer
from tests.support.agreement import assert_matches_transformers
from tests.support.checkpoints import FAMILIES, save_tiny

from .helpers import backend, load_decoder

SMALL = {"dtype": "float32", "max_num_batched_tokens": 4, "max_model_len": 48, "kv_cache_tokens": 160}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, save_tiny(folder, "llama", num_hidden_layers=1, num_key_value_heads=1)


async def test_model_with_kernels_and_graphs(tmp_path, cuda, monkeypatch, warnings):
    """Two cache groups, a window, and three sequences decoding in the graph for four. No step is eager."""
    replayed = []
    replay = Recorder.replay
    monkeypatch.setattr(Recorder, "replay", lambda *args: replayed.append(args[2:]) or replay(*args))
    monkeypatch.setattr(AcceleratorRunner, "forward", None)
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "num_key_value_heads": 1}
    oracle = save_tiny(tmp_path, "gemma3_text", **{**FAMILIES["gemma3_text"], **layers})
    await assert_matches_transformers(backend("cuda"), tmp_path, oracle, lengths=(12, 3, 5), **SMALL)
    assert warnings() == []
    assert (Bucket(4, 4, only_decodes=True), 3) in [(bucket, len(batch.slots)) for bucket, batch in replayed]


async def test_layers_that_read_anothers_cache_in_graphs(tmp_path, cuda, warnings):
    layers = {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2, "num_kv_shared_layers": 1}
    settings = FAMILIES["gemma4_text"] | layers | {"num_key_value_heads": 1, "enable_moe_block": False}
    oracle = save_tiny(tmp_path, "gemma4_text", **settings)
    await assert_matches_transformers(backend("cuda"), tmp_path, oracle, lengths=[5], **SMALL)
    assert warnings() == []


async def test_bad_kernels_fall_back(model, cuda, monkeypatch, warnings):
    from slotserve.backends.torch.cuda import attention, rowwise

    def no_compiler(*args):
        raise RuntimeError("Failed to find C compiler")

    gate = rowwise.gate
    monkeypatch.setattr(attention, "_NO_WINDOW", 40)
    monkeypatch.setattr(rowwise, "gate", lambda gate_up, activation: gate(gate_up, activation) * 1.1)
    monkeypatch.setattr(rowwise.TritonRotary, "__call__", no_compiler)
    await assert_matches_transformers(backend("cuda"), *model, dtype="float32")
    assert [text.split(" failed")[0] for text in warnings()] == [
        "Triton rotary",
        "Triton attention",
        "Triton gate with silu",
    ]
    assert ["is off by" in text for text in warnings()] == [False, True, True]


async def test_without_triton(model, cuda, monkeypatch, warnings):
    await assert_matches_transformers(backend("cuda", triton=False), *model, dtype="float32")
    assert warnings() == []
    monkeypatch.setitem(sys.modules, "slotserve.backends.torch.cuda.ops", None)
    await assert_matches_transformers(backend("cuda"), *model, dtype="float32")
    assert ["pip install triton" in text for text in warnings()] == [True]
    with pytest.raises(StartupError, match="pip install triton"):
        await assert_matches_transformers(backend("cuda", triton=True), *model)


def test_when_graphs_are_left_out(tmp_path, model, kernel_device, cuda, monkeypatch):
    monkeypatch.setattr("slotserve.backends.torch.cuda.experts.TritonExperts.__call__", lambda self, hidden, _: hidden)

    def runner(folder, **options):
        device = choose_device(backend("cuda", **options).options)
        ops = device.create_ops("float32")
        return device.create_runner(load_decoder(folder, ops, 48), 4, 4)

    save_tiny(tmp_path, "qwen3_moe", **{**FAMILIES["qwen3_moe"], "num_key_value_heads": 1})
    assert type(runner(model[0], cuda_graphs=False)) is AcceleratorRunner
    assert type(runner(tmp_path)) is AcceleratorRunner
    with pytest.raises(StartupError, match="portable experts"):
        runner(tmp_path, cuda_graphs=True)


@pytest.mark.parametrize(("sticky", "raised"), [(None, RuntimeError), ("CUDA error: illegal address", BackendError)])
async def test_only_a_sticky_error_stops_the_server(model, stand_in, sticky, raised):
    def failing(logits, draws):
        stand_in.sticky_error = sticky
        raise RuntimeError(sticky or "CUDA out of memory")

    served = backend("cuda", triton=False)
    await served.load(LoadConfig(model=model[0], logits_processors=[failing], **SMALL))
    slots, batch = SlotBuffer.allocate(1, 48), trial_batch([(0, 1)], 16)
    slots.assign(0, SamplingParams(), [0])
    with pytest.raises(raised, match=sticky or "out of memory"):
        await served.step(replace(batch, draw_at=batch.slots), slots)
    await served.close()


async def test_memory_utilization_is_a_share_of_the_gpus_memory(model, stand_in):
    stand_in.memory.total = 2**20
    served = backend("cuda", triton=False)
    config = LoadConfig(model=model[0], dtype="float32", max_num_batched_tokens=4, gpu_memory_utilization=0.4)
    limits = await served.load(config)
    await served.close()
    assert limits.cache_groups[0].blocks == pytest.approx(0.4 * 2**20 / (2 * 16 * 12 * 4), abs=2)


async def test_cache_share(model, stand_in):
    stand_in.memory.total = 2**20
    blocks = []
    for share in (None, 0.3):
        served = backend("cuda", triton=False, cache_share=share)
        limits = await served.load(LoadConfig(model=model[0], dtype="float32", max_num_batched_tokens=4))
        await served.close()
        blocks.append(limits.cache_groups[0].blocks)
    assert blocks == pytest.approx([share * 2**20 / (2 * 16 * 12 * 4) for share in (0.9, 0.3)], abs=2)

from pathlib import Path

import pytest
import torch

from slotserve.backends import LoadConfig, Speculation, StartupError
from slotserve.backends.machine.ranks import RankInfo
from slotserve.backends.torch.choice import choose_device
from slotserve.backends.torch.options import TorchOptions
from tests.support.engines import cpu

from .helpers import EXPERT, PIPELINE, TENSOR, followers, on_cpu
from .planted import MixedRanks


async def refusal(backend, folder, **config):
    try:
        with pytest.raises(StartupError) as raised:
            await backend.load(LoadConfig(model=folder, threads=1, **config))
    finally:
        await backend.close()
    assert followers() == []
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize(
    ("family", "changes", "config", "sizes"),
    [
        ("llama", {}, {"tensor_parallel_size": 4}, "1, 2, 6"),
        ("llama", {}, {"tensor_parallel_size": 3}, "1, 2, 6"),  # it divides the heads, but not the KV heads
        ("llama", {"intermediate_size": 100}, {"tensor_parallel_size": 6}, "1, 2"),
        ("qwen3_moe", {"num_experts": 3}, EXPERT, "1"),
        ("qwen3_moe", {}, PIPELINE, "1, 3"),
        ("llama", {}, {"pipeline_parallel_size": 4}, "1, 2"),
    ],
)
async def test_a_size_that_does_not_divide(checkpoint, family, changes, config, sizes):
    said = await refusal(on_cpu(), checkpoint(family, **changes)[0], **config)
    assert said.startswith(f"--{next(iter(config)).replace('_', '-')} ")
    assert said.endswith(f"sizes that do: {sizes}")


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"adapters": {"name": Path("adapter")}}, "--lora-modules"),
        ({"dynamic_adapters": True}, "--lora-dir"),
        ({"gpu_weights_percent": 0.5}, "--gpu-weights-percent"),
        ({"speculation": Speculation("draft", Path("draft"))}, "--speculative draft"),
        ({"speculation": Speculation("medusa", Path("heads"))}, "--speculative medusa"),
        ({"expert_parallel": True}, "needs a mixture of experts"),
    ],
)
async def test_what_cannot_be_split(checkpoint, config, said):
    assert said in await refusal(on_cpu(), checkpoint("llama")[0], **TENSOR, **config)


async def test_experts_need_ranks_to_go_to(checkpoint):
    assert "--tensor-parallel-size" in await refusal(on_cpu(), checkpoint("qwen3_moe")[0], expert_parallel=True)


async def test_an_encoder(tmp_path):
    from transformers import BertConfig

    BertConfig().save_pretrained(tmp_path)
    assert "encoder cannot be split" in await refusal(on_cpu(), tmp_path, **TENSOR)


@pytest.mark.parametrize("config", [TENSOR, PIPELINE])
async def test_the_cpu_backend_refuses_by_name(checkpoint, config):
    assert "-parallel-size" in await refusal(cpu(), checkpoint("llama")[0], **config)


async def test_torchrun_with_another_number_of_ranks(checkpoint, monkeypatch):
    variables = {"TORCHELASTIC_RUN_ID": "run", "RANK": 0, "WORLD_SIZE": 4, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 4}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    assert "torchrun has started 4 ranks" in await refusal(on_cpu(), checkpoint("llama")[0], **TENSOR)


async def test_a_fault_that_only_a_follower_meets(checkpoint, tmp_path):
    from safetensors.numpy import load_file, save_file

    folder, missing = checkpoint("llama")[0], "model.layers.1.mlp.up_proj.weight"
    tensors = load_file(folder / "model.safetensors")
    del tensors[missing]
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    said = await refusal(on_cpu(), tmp_path, **PIPELINE)
    assert said.startswith("rank 1 has failed")
    assert said.endswith(f"{missing} is missing")


async def test_ranks_that_differ(checkpoint):
    said = await refusal(on_cpu(MixedRanks), checkpoint("llama")[0], **TENSOR)
    assert said.index("rank 1") < said.index("float16") < said.index("rank 0") < said.index("float32")


def test_each_rank_takes_its_local_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    rank = RankInfo(rank=3, ranks=4, local_rank=1, local_ranks=2)
    assert choose_device(TorchOptions(), rank).place == torch.device("cuda", 1)
    assert choose_device(TorchOptions(device="cuda:2"), rank).place == torch.device("cuda", 3)
    for options, said in [
        (TorchOptions(device="cuda:3"), "torch sees 4 GPU"),
        (TorchOptions(device="mps"), "cannot be split"),
    ]:
        with pytest.raises(StartupError, match=said):
            choose_device(options, rank)

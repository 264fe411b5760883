"""Finding the device, and what is refused."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from slotserve.backends import LoadConfig, StartupError, registry
from slotserve.backends.ascend import AscendBackend, AscendOptions, vendor
from slotserve.backends.ascend.chips import Chip, identify
from slotserve.backends.model.families import read_architecture
from slotserve.backends.registry import parse_options
from slotserve.backends.runtime.precision import choose_precision
from tests.support.checkpoints import save_tiny
from tests.support.engines import running_engine
from tests.support.plain import save_plain


@pytest.fixture
def two_devices(tmp_path, monkeypatch):
    for name in ("davinci0", "davinci5", "davinci_manager"):
        (tmp_path / name).touch()
    monkeypatch.setattr(vendor, "DEVICE_FILES", tmp_path)


async def limits_of(model, options=None, **config):
    async with running_engine(AscendBackend(options), model, **{"max_num_batched_tokens": 16, **config}) as engine:
        return engine.limits


def test_probing_imports_no_framework():
    code = "import sys, slotserve.backends.ascend as a; a.AscendBackend.probe(); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_without_a_device(tmp_path, monkeypatch):
    monkeypatch.setattr(vendor, "DEVICE_FILES", tmp_path)
    with pytest.raises(StartupError, match=r"no Ascend NPU.*install the driver.*slotserve\[ascend\]"):
        registry.choose("ascend")
    assert not AscendBackend.probe().idle_device


def test_auto_warns_of_a_device_without_the_extra(two_devices, caplog):
    assert registry.choose("auto")[0] != "ascend"
    assert any("2 Ascend NPUs, but no torch-npu" in line and "slotserve[ascend]" in line for line in caplog.messages)


def test_auto_takes_a_device_with_the_extra(two_devices, npu):
    assert registry.choose("auto") == ("ascend", AscendBackend)


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        ("ImportError('libascend_hal.so: cannot open shared object file')", "cannot find the NPU driver"),
        ("RuntimeError('Two accelerators cannot be used\\nat the same time')", "CPU build of torch.*used at the same"),
    ],
)
def test_a_torch_npu_that_does_not_import(error, remedy, tmp_path, monkeypatch):
    (tmp_path / "torch_npu.py").write_text(f"raise {error}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTORCH_NPU_ALLOC_CONF", "")
    with pytest.raises(StartupError, match=remedy):
        vendor.open_npu(0)


async def test_the_device_option(npu, fusable):
    await limits_of(fusable[0], AscendOptions(device=1))
    assert [device.index for device in npu.npu.current.values()] == [1]
    with pytest.raises(StartupError, match=r"no NPU 2.*below 2"):
        await limits_of(fusable[0], AscendOptions(device=2))


@pytest.mark.parametrize(("version", "chip"), [(200, "310P"), (205, "310P"), (220, "A2"), (225, "A2"), (256, "A3")])
def test_chips(version, chip):
    assert identify(version) is Chip(chip)


@pytest.mark.parametrize(("version", "name"), [(104, "910"), (240, "310B"), (260, "950"), (-1, "unknown")])
def test_other_chips_are_refused(version, name):
    with pytest.raises(StartupError, match=f"{name}.*needs an A2, an A3 or a 310P"):
        identify(version)


@pytest.mark.parametrize(
    ("chip", "asked", "stored", "chosen", "warns"),
    [
        ("A2", "auto", "float16", "float16", False),
        ("A2", "auto", "float32", "bfloat16", False),
        ("A3", "float16", "bfloat16", "float16", False),
        ("310P", "auto", "float16", "float16", False),
        ("310P", "auto", "bfloat16", "float16", True),
        ("310P", "float16", "bfloat16", "float16", False),
    ],
)
def test_precision(fusable, chip, asked, stored, chosen, warns, caplog):
    model = replace(read_architecture(fusable[0]), dtype=stored)
    assert choose_precision(asked, model, chip, Chip(chip).dtypes) == chosen
    assert ("overflow" in caplog.text) == warns


@pytest.mark.parametrize(("chip", "chosen"), [("A2", "bfloat16"), ("310P", "float16")])
async def test_gemma_avoids_float16_even_if_it_is_stored_so(npu, tmp_path, caplog, chosen):
    save_tiny(tmp_path, "gemma3_text", dtype="float16", head_dim=64)
    assert (await limits_of(tmp_path)).precision == chosen
    assert ("overflow float16" in caplog.text) == (chosen == "float16")


@pytest.mark.parametrize(
    ("chip", "config", "problem"),
    [
        ("310P", {"dtype": "bfloat16"}, "310P cannot run the model in bfloat16; use --dtype float16$"),
        ("310P", {"dtype": "float32"}, "310P cannot run the model in float32; use --dtype float16$"),
        ("A2", {"dtype": "float32"}, "use --dtype bfloat16 or float16"),
        ("310P", {"max_num_seqs": 2001}, "at most 2000 sequences; lower --max-num-seqs"),
    ],
)
async def test_refusals(npu, fusable, config, problem):
    with pytest.raises(StartupError, match=problem):
        await limits_of(fusable[0], **config)


async def test_the_chip_and_the_count_of_npus_are_checked_without_weights(npu, tmp_path):
    (save_plain(tmp_path) / "model.safetensors").unlink()
    last = AscendOptions(device=npu.npu.device_count() - 1)
    cases = [
        ({"dtype": "float32"}, "cannot run the model in float32"),
        ({"tensor_parallel_size": 2}, "there is no NPU"),
    ]
    for config, problem in cases:
        backend = AscendBackend(last)
        with pytest.raises(StartupError, match=problem):
            await backend.check_config(LoadConfig(model=tmp_path, threads=1, **config))
        await backend.close()


@pytest.mark.parametrize("chip", ["310P"])
async def test_a_310p_refuses_a_pipeline_without_weights(npu, tmp_path):
    (save_plain(tmp_path) / "model.safetensors").unlink()
    backend = AscendBackend()
    with pytest.raises(StartupError, match="--pipeline-parallel-size does not work on a 310P"):
        await backend.check_config(LoadConfig(model=tmp_path, threads=1, pipeline_parallel_size=2))
    await backend.close()


def test_the_extra_admits_no_release_that_lacks_our_operators():
    project = (Path(__file__).parents[3] / "pyproject.toml").read_text()
    admitted = Requirement(re.search(r'"(torch-npu[^"]*)"', project)[1]).specifier
    releases = ["2.9.0.post1", "2.9.0.post4", "2.10.0.post2", "2.10.0.post4", "2.12.0"]
    assert list(admitted.filter(releases)) == ["2.10.0.post4", "2.12.0"]


def test_options_are_typed():
    options = parse_options(
        "ascend", AscendOptions, ["block_size=256", "cache-share=0.7"], {"SLOTSERVE_ASCEND_FUSED": "0"}
    )
    assert options == AscendOptions(block_size=256, cache_share=0.7, fused=False)
    for flag in ("block_size=16", "device=-1", "cache_share=0", "sampler=npu", "fuse=0"):
        with pytest.raises(StartupError, match=flag.partition("=")[0]):
            parse_options("ascend", AscendOptions, [flag], {})


@pytest.mark.parametrize(("chip", "asked", "share"), [("A2", None, 0.9), ("310P", None, 0.5), ("310P", 0.25, 0.25)])
async def test_the_cache_takes_its_share_of_what_a_step_leaves(npu, fusable, asked, share):
    block_bytes, measuring_blocks = 2 * 2 * 128 * 128 * 2, 4
    npu.npu.free, npu.npu.step_bytes = (131 - measuring_blocks) * block_bytes, 30 * block_bytes  # one is spare
    limits = await limits_of(fusable[0], AscendOptions(cache_share=asked))
    assert limits.cache_groups[0].blocks == 100 * share


@pytest.mark.parametrize("chip", ["310P"])
async def test_the_operators_workspace_is_left_free(npu, fusable):
    plain = await limits_of(fusable[0], AscendOptions(cache_share=1))
    npu.npu.workspace_bytes = 40 * 2 * 2 * 128 * 128 * 2
    limits = await limits_of(fusable[0], AscendOptions(cache_share=1))
    assert limits.cache_groups[0].blocks == plain.cache_groups[0].blocks - 40


@pytest.mark.parametrize("chip", ["310P"])
@pytest.mark.parametrize(("pci_class", "free"), [("0x120000", 2**26), ("0x060400", 2**20)], ids=["card", "board"])
def test_a_board_that_shares_the_hosts_memory_has_no_more_than_the_host(npu, pci_class, free, tmp_path, monkeypatch):
    (tmp_path / "0000:01:00.0").mkdir()
    (tmp_path / "0000:01:00.0" / "class").write_text(f"{pci_class}\n")
    monkeypatch.setattr(vendor, "PCI_DEVICES", tmp_path)
    monkeypatch.setattr(vendor.host, "free_memory", lambda: 2**20)
    assert vendor.open_npu(0).free_memory() == free

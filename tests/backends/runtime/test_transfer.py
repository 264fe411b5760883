"""What every step backend shares of moving KV: the identity, the checks, the order of calls and draft models."""

import asyncio
import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from slotserve.backends import LoadConfig, Speculation
from slotserve.backends.checkpoint.fingerprint import fingerprint
from slotserve.backends.kv import KV_DTYPES, common_dtype, convert, is_finite
from slotserve.backends.model import reference
from slotserve.server.contract import verify_backend
from tests.support.checkpoints import FAMILIES, edit_json, save_tiny
from tests.support.engines import cpu
from tests.support.plain import save_plain
from tests.support.transfer import assert_exchanges, assert_keeps_order, assert_same_bits, driving

DTYPES = st.sampled_from(list(KV_DTYPES))


async def identity(model, backend=None, **config):
    async with driving(backend or cpu(), model, **config) as driver:
        return driver.limits.cache_identity


def every_value(dtype):
    """Of a narrow dtype. Float32 gets bfloat16's."""
    narrow = KV_DTYPES["bfloat16" if dtype == "float32" else dtype]
    values = np.arange(256**narrow.itemsize).astype(f"u{narrow.itemsize}").view(narrow)
    with np.errstate(invalid="ignore"):
        return values.astype(dtype)


@given(DTYPES, DTYPES)
def test_conversion_stays_finite_and_is_exact_into_the_common_dtype(source, target):
    with np.errstate(invalid="ignore"):
        values = every_value(source)
        finite = np.isfinite(values.astype(np.float32))
    assert not any(is_finite(values[[index]]) for index in np.flatnonzero(~finite)[:: max((~finite).sum() // 8, 1)])
    assert is_finite(convert(values[finite], target))
    there = convert(values[finite], common_dtype([source, target]))
    assert convert(there, source).tobytes() == values[finite].tobytes()


async def test_the_identity_ignores_what_leaves_kv_as_it_is(plain_model, tmp_path):
    moved = shutil.copytree(plain_model, tmp_path / "moved")
    tensors = load_file(moved / "model.safetensors")
    (moved / "model.safetensors").unlink()
    files = {name: f"{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, moved / file)
    (moved / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    edit_json(moved / "config.json", transformers_version="9", _name_or_path="elsewhere")
    others = [
        await identity(moved),
        await identity(plain_model, cpu(kv_dtype="float16"), dtype="bfloat16", max_model_len=200),
        await identity(plain_model, speculation=Speculation("draft", plain_model)),
    ]
    assert set(others) == {await identity(plain_model, cpu(isa="numpy"))} != {""}


async def test_the_identity_tells_apart_what_changes_kv(plain_model, tmp_path):
    factors = {"short_factor": [1.0] * 6, "long_factor": [2.0] * 6, "original_max_position_embeddings": 200}
    two_ropes = save_plain(tmp_path / "long", rope_scaling={"rope_type": "longrope", **factors})
    identities = [
        await identity(plain_model),
        await identity(save_plain(tmp_path / "theta", rope_theta=20000.0)),
        await identity(plain_model, quantization="int8"),
        await identity(plain_model, quantization="int4"),
        await identity(plain_model, attention_window=64),
        await identity(plain_model, attention_window=64, sink_tokens=2),
        await identity(two_ropes, max_model_len=200),
        await identity(two_ropes, max_model_len=201),
    ]
    assert len(set(identities)) == len(identities)


def test_a_fine_tune_of_any_one_tensor_changes_the_fingerprint(tmp_path):
    file = save_plain(tmp_path) / "model.safetensors"
    tensors, prints = load_file(file), {fingerprint(tmp_path)}
    for name, tensor in tensors.items():
        save_file(tensors | {name: tensor * np.float32(1.001)}, file)
        prints.add(fingerprint(tmp_path))
    assert len(prints) == 1 + len(tensors)


@pytest.mark.slow
async def test_gguf_files_have_identities_of_their_own(tmp_path):
    from tests.support.gguf_files import converted, write

    files = [
        write(tmp_path / f"{seed}.gguf", *converted(save_plain(tmp_path / "folder", seed=seed))) for seed in (0, 1)
    ]
    in_parts = write(tmp_path / "parts.gguf", *converted(tmp_path / "folder"), per_part=9)
    assert await identity(files[0]) != await identity(files[1]) == await identity(in_parts)


async def test_an_attention_that_is_no_store_leaves_the_identity_empty(plain_model, monkeypatch):
    monkeypatch.delattr(reference._Attention, "start_read")
    async with driving(cpu(isa="numpy"), plain_model) as driver:
        assert driver.limits.cache_identity == ""
        with pytest.raises(ValueError, match="does not support it"):
            await driver.read()


async def test_a_bad_call_is_refused_and_writes_nothing(plain_model):
    async with driving(cpu(), plain_model) as driver:
        backend, blocks, kv = driver.backend, driver.blocks[:2], await driver.prefill()
        ones = np.ones_like(await backend.read_blocks(0, blocks))
        infinite = ones.astype("bfloat16")
        infinite[-1, -1] = -np.inf
        for group, where, rows, problem in [
            (0, blocks, ones[1:], "must be"),
            (0, blocks, ones[:, 1:], "must be"),
            (0, blocks, ones.astype(np.float64), "float64"),
            (0, blocks, infinite, "not finite"),
            (0, blocks[[0, 0]], ones, "twice"),
            (0, [blocks[0], -1], ones, "not among"),
            (0, [blocks[0], driver.limits.cache_groups[0].blocks], ones, "not among"),
            (1, blocks, ones, "no group 1"),
            (-1, blocks, ones, "no group -1"),
        ]:
            with pytest.raises(ValueError, match=problem):
                await backend.write_blocks(group, where, rows)
        with pytest.raises(ValueError, match="no recurrent states"):
            await backend.read_states(driver.state)
        await backend.write_blocks(0, blocks[:0], await backend.read_blocks(0, blocks[:0]))
        assert_same_bits(await driver.read(), kv)


@pytest.mark.slow
async def test_the_empty_state_cannot_be_written(tmp_path):
    save_tiny(tmp_path, "lfm2", **FAMILIES["lfm2"])
    async with driving(cpu(), tmp_path) as driver:
        with pytest.raises(ValueError, match="empty state"):
            await driver.backend.write_states(driver.state - 1, (await driver.prefill())[-1])


async def test_calls_keep_their_order_and_a_cancelled_one_harms_no_other(plain_model):
    async with driving(cpu(), plain_model) as driver:
        for turns in range(3):
            read = driver.backend.read_blocks(0, driver.blocks)
            for _ in range(turns):
                await asyncio.sleep(0)
            read.cancel()
        await assert_keeps_order(driver)


async def test_a_window_and_sinks(plain_model):
    await assert_exchanges(cpu(), plain_model, attention_window=40, sink_tokens=3)


async def test_a_draft_model_keeps_nothing_of_a_blocks_last_owner(plain_model, tmp_path):
    draft = Speculation("draft", save_plain(tmp_path, seed=1, num_hidden_layers=1))
    await assert_exchanges(cpu(), plain_model, speculation=draft)
    async with driving(cpu(), plain_model, speculation=draft) as driver:
        kv, runner = await driver.prefill(), driver.backend.loaded.runners[1]
        assert runner.start_read(0, driver.blocks, "float32")().any()
        await driver.write(kv)
        assert not runner.start_read(0, driver.blocks, "float32")().any()


@pytest.mark.parametrize("kind", ["draft", pytest.param("medusa", marks=pytest.mark.slow)])
async def test_speculation_goes_on_rightly_from_an_imported_prefix(plain_model, tmp_path, kind):
    path = plain_model
    if kind == "medusa":
        from .test_speculation import save_medusa

        head = load_file(plain_model / "model.safetensors")["lm_head.weight"]
        path = save_medusa(tmp_path / "heads", [head], head.shape[1])
    config = LoadConfig(model=plain_model, speculation=Speculation(kind, path), threads=1, max_num_seqs=2)
    (check,) = (await verify_backend(cpu(), config, only=["KV transfer"])).checks
    assert check.outcome == "pass", check.detail

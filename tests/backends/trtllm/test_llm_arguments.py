import json
import re

import pytest

from slotserve.backends import StartupError
from slotserve.backends.interface import Speculation
from slotserve.backends.registry import parse_options
from slotserve.backends.trtllm import TrtllmOptions
from tests.backends.trtllm.driving import loaded
from tests.backends.trtllm.models import save_adapter

EVICTING = {"scheduler_config": {"capacity_scheduler_policy": "MAX_UTILIZATION"}}


async def refused(model, arguments, named, **config):
    with pytest.raises(StartupError, match=re.escape(named)):
        async with loaded(model, {"llm_arguments": arguments}, **config):
            pass


def test_the_flag_and_the_variable_take_a_json_object():
    given = {"cuda_graph_config": None, "kv_cache_config": {"dtype": "fp8"}, "note": "a=b"}
    text = json.dumps(given)
    assert parse_options("trtllm", TrtllmOptions, [f"llm-arguments={text}"], {}).llm_arguments == given
    variables = {"SLOTSERVE_TRTLLM_LLM_ARGUMENTS": f"\n{text}\n"}
    assert parse_options("trtllm", TrtllmOptions, [], variables).llm_arguments == given
    for bad in ("{stream_interval: 2}", "[1]", "2"):
        with pytest.raises(StartupError, match="llm_arguments"):
            parse_options("trtllm", TrtllmOptions, [f"llm_arguments={bad}"], {})


async def test_they_reach_the_vendor_beside_ours(install, small):
    bench = install("1.3")
    given = {"cuda_graph_config": None, "stream_interval": 4, "kv_cache_config": {"dtype": "fp8"}, **EVICTING}
    async with loaded(small, {"llm_arguments": given}, kv_cache_tokens=900) as driver:
        assert driver.limits.precision == "int8"
    (got,) = bench.loads
    assert (got.cuda_graph_config, got.stream_interval) == (None, 4)
    assert got.scheduler_config == EVICTING["scheduler_config"]
    assert (got.kv_cache_config.dtype, got.kv_cache_config.max_tokens) == ("fp8", 900)


async def test_every_argument_that_we_pass_is_refused_by_name(install, tiny_model, monkeypatch):
    bench = install("1.2")
    passed = {}
    bind = bench.bind

    def record(name, args, kwargs):
        passed[name] = kwargs
        return bind(name, args, kwargs)

    monkeypatch.setattr(bench, "bind", record)
    options = {"kv_cache_free_gpu_memory_fraction": 0.5, "kv_cache_enable_block_reuse": True}
    async with loaded(tiny_model, options, kv_cache_tokens=2000):
        pass
    assert len(passed["LLM"]) > 10
    for name in passed["LLM"].keys() - {"kv_cache_config"}:
        await refused(tiny_model, {name: None}, f"cannot set {name}")
    for name in passed["KvCacheConfig"]:
        await refused(tiny_model, {"kv_cache_config": {name: 1}}, f"cannot set kv_cache_config.{name}")


async def test_those_that_contradict_another_setting_are_refused(install, small, tiny_model, tmp_path):
    install("1.2")
    adapters = {"a": save_adapter(tmp_path / "adapter", small, rank=2, modules=("q_proj",))}
    await refused(small, {"cuda_graph_config": {"enable_padding": True}}, "cuda_graph_config", adapters=adapters)
    await refused(small, {"disable_overlap_scheduler": False}, "--speculative", speculation=Speculation("ngram"))
    await refused(tiny_model, EVICTING, "guided_decoding=false")
    await refused(small, {"max_batch_size": 2}, "use --max-num-seqs")
    await refused(small, {"kv_cache_config": "fp8"}, "kv_cache_config must be a JSON object")
    await refused(small, {"no_such_argument": 1}, "no_such_argument")

"""Run as a module where the real torch-npu imports: serves a model through the wheel's own operators.

They get the stand-in's CPU kernels. Where the wheel has a shape function, it must accept the call and agree too.
"""

import asyncio
import inspect
import json
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch_npu
from torch.utils._pytree import tree_leaves, tree_map_only

from slotserve.backends import Capability, StartupError
from slotserve.backends.ascend import AscendBackend, vendor
from tests.support.engines import generate, running_engine

from .runtime import Event, ExternalEvent, Graph, Runtime
from .standin import SCHEMAS, install

_WITHOUT = ("npu_format_cast", "npu_fusion_attention")  # the second has one, but it opens the device
WITH_SHAPE_FUNCTIONS = [
    name for name in SCHEMAS if name.startswith("npu_") and "." not in name and name not in _WITHOUT
]


def shapes(result):
    tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
    return [(tensor.shape, tensor.dtype) for tensor in tensors if tensor.numel()]


def held_to_the_wheel(name, kernel):
    def run(*args, **kwargs):
        meta_args, meta_kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
        expected = getattr(torch_npu, name)(*meta_args, **meta_kwargs)
        result = kernel(*args, **kwargs)
        assert shapes(result) == shapes(expected), name
        return result

    return run


async def serve(model):
    async with running_engine(AscendBackend(), model, max_num_batched_tokens=8, max_model_len=64) as engine:
        if Capability.POOLING not in engine.limits.capabilities:  # an encoder has run by now, to measure its memory
            await generate(engine, range(12), max_tokens=2)


def main(models):
    for name, schema in SCHEMAS.items():
        operator, _, overload = name.partition(".")
        overloads = getattr(getattr(torch.ops, schema.partition("::")[0]), operator)
        assert str(getattr(overloads, overload or "default")._schema) == schema, name
    for name, method in inspect.getmembers(Runtime(0), inspect.ismethod):
        if not name.startswith("_"):
            real = inspect.signature(getattr(torch_npu.npu, name)).parameters
            assert list(inspect.signature(method).parameters) == list(real), name
    for ours, real in [(Graph, "NPUGraph"), (Event, "Event"), (ExternalEvent, "ExternalEvent")]:
        for name, method in inspect.getmembers(ours, inspect.isfunction):
            if name not in ("__init__", "advance"):
                assert inspect.signature(method) == inspect.signature(getattr(getattr(torch_npu.npu, real), name)), name
    for name in ("Stream", "SyncLaunchStream"):
        assert list(inspect.signature(getattr(torch_npu.npu, name).__new__).parameters)[1] == "device"
    assert hasattr(torch_npu.npu, "config")
    assert torch.device(vendor.DEVICE_TYPE, 0).type == "npu"
    with pytest.raises(StartupError, match="sees no NPU"):
        vendor.open_npu(0)

    calls = Counter()
    for chip in ("A2", "310P"):
        with pytest.MonkeyPatch.context() as monkeypatch:
            standin = install(monkeypatch, chip)
            for name in {name.partition(".")[0] for name in SCHEMAS}:
                setattr(standin, name, getattr(torch_npu, name))
            for name in WITH_SHAPE_FUNCTIONS:
                if (chip, name) == ("310P", "npu_moe_init_routing_v2"):  # the shape function is an A2's
                    continue
                standin.kernels[name] = held_to_the_wheel(name, standin.kernels[name])
            for model in models:
                asyncio.run(serve(model))
            calls += standin.calls
            standin.unregister()
    print(json.dumps(calls))


if __name__ == "__main__":
    main([Path(name) for name in sys.argv[1:]])

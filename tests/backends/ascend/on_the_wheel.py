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

from slotserve.backends import StartupError
from slotserve.backends.ascend import AscendBackend, vendor
from tests.support.engines import generate, running_engine

from .standin import SCHEMAS, Runtime, install

WITH_SHAPE_FUNCTIONS = [name for name in SCHEMAS if name.startswith("npu_") and name != "npu_format_cast"]


def shapes(result):
    tensors = result if isinstance(result, tuple) else [] if result is None else [result]
    return [(tensor.shape, tensor.dtype) for tensor in tensors if tensor.numel()]


def held_to_the_wheel(name, kernel):
    def on_meta(value):
        return value.to("meta") if isinstance(value, torch.Tensor) else value

    def run(*args, **kwargs):
        expected = getattr(torch_npu, name)(*map(on_meta, args), **{key: on_meta(kwargs[key]) for key in kwargs})
        result = kernel(*args, **kwargs)
        assert shapes(result) == shapes(expected), name
        return result

    return run


async def serve(model):
    async with running_engine(AscendBackend(), model, max_num_batched_tokens=8, max_model_len=64) as engine:
        await generate(engine, range(12), max_tokens=2)


def main(models):
    for name, schema in SCHEMAS.items():
        assert str(getattr(getattr(torch.ops, schema.partition("::")[0]), name).default._schema) == schema, name
    for name, method in inspect.getmembers(Runtime(0), inspect.ismethod):
        if not name.startswith("_"):
            real = inspect.signature(getattr(torch_npu.npu, name)).parameters
            assert list(inspect.signature(method).parameters) == list(real), name
    assert hasattr(torch_npu.npu, "config")
    assert torch.device(vendor.DEVICE_TYPE, 0).type == "npu"
    with pytest.raises(StartupError, match="sees no NPU"):
        vendor.open_npu(0)

    calls = Counter()
    for chip in ("A2", "310P"):
        with pytest.MonkeyPatch.context() as monkeypatch:
            standin = install(monkeypatch, chip)
            for name in SCHEMAS:
                setattr(standin, name, getattr(torch_npu, name))
            for name in WITH_SHAPE_FUNCTIONS:
                standin.kernels[name] = held_to_the_wheel(name, standin.kernels[name])
            for model in models:
                asyncio.run(serve(model))
            calls += standin.calls
            standin.unregister()
    print(json.dumps(calls))


if __name__ == "__main__":
    main([Path(name) for name in sys.argv[1:]])

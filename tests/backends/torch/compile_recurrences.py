"""Compiles the convolution and the scans at real shapes, as `compile_kernels` does the rest."""

import json
import sys

import torch

from slotserve.backends.model.recurrence import ScanShape
from slotserve.backends.runtime.synthetic import trial_batch
from slotserve.backends.torch.cuda.buckets import Buckets
from slotserve.backends.torch.cuda.buffers import StaticStep, StepBuffers
from slotserve.backends.torch.cuda.recurrence import triton_recurrence
from slotserve.backends.torch.cuda.step import KernelStep
from slotserve.backends.torch.recurrence import TorchFramework
from tests.support.recurrences import make_case

from .compile_kernels import CPU, compile_only

# Qwen3.5's and Nemotron-H's, and the widest keys of any Nemotron-H.
CASES = [
    ("convolution", ScanShape(1, 1, 1, 1)),
    ("delta rule", ScanShape(16, 32, 128, 128)),
    ("selective scan", ScanShape(8, 128, 128, 64)),
    ("selective scan", ScanShape(8, 256, 256, 64)),
]


def launch(dtype, step):
    for kind, shape in CASES:
        spec, widths, _ = make_case(kind, shape, channels=8192)
        recurrence = triton_recurrence(spec, TorchFramework(CPU, dtype))
        recurrence.allocate(1)
        recurrence(step, *torch.empty(len(step.positions), sum(widths), dtype=dtype).split(widths, dim=1))


def main(capability, precision="bfloat16"):
    built, dtype = compile_only(int(capability)), getattr(torch, precision)
    launch(dtype, KernelStep(trial_batch([(0, 40), (5, 1)], 16), CPU, 16))
    first = len(built)
    for chunks in ([(0, 1)], [(255, 1), (0, 33), (9, 2)]):
        launch(dtype, KernelStep(trial_batch(chunks, 16), CPU, 16))
    buckets = Buckets(33, 17)
    buffers = StepBuffers(buckets, [(1, 16)], 1, 512, 16, CPU, is_recurrent=True)
    for bucket in buckets.decoding + buckets.mixed:
        launch(dtype, StaticStep(buffers, bucket))
    json.dump({"kernels": list(built.values()), "recompiled": len(built) - first}, sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])

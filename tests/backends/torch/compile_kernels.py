"""Makes the backend's own launches compile for a GPU that is not here, and prints what was built, as JSON."""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from slotserve.backends.model import AttentionShape, ClampedSwiglu, Routing
from slotserve.backends.runtime.synthetic import trial_batch
from slotserve.backends.torch.cuda import experts, rowwise
from slotserve.backends.torch.cuda.attention import TritonAttention
from slotserve.backends.torch.cuda.buckets import Buckets
from slotserve.backends.torch.cuda.buffers import StaticStep, StepBuffers
from slotserve.backends.torch.cuda.sampling import TritonArrays
from slotserve.backends.torch.cuda.step import KernelStep
from slotserve.sampling import Sampler, SamplingParams, SlotBuffer

CPU = torch.device("cpu")
# Llama 3 8B, a head size and a group that are not powers of two, and the widest tiles.
CASES = [(torch.bfloat16, 32, 8, 128), (torch.float16, 14, 2, 96), (torch.float32, 4, 1, 256)]
# Qwen3-30B-A3B's, and sizes that no tile divides.
EXPERTS = [(torch.bfloat16, 2048, 768, "silu"), (torch.float32, 100, 50, "gelu")]
ROUTING = Routing(experts=128, per_token=8, normalise=True)


def make_attention(dtype, heads, kv_heads, head_size, window):
    """The case in float16 has an FP8 cache."""
    shape = AttentionShape(heads=heads, kv_heads=kv_heads, head_size=head_size, scale=1.0, window=window, group=0)
    return TritonAttention(replace(shape, fp8_cache=dtype == torch.float16), 16, CPU, dtype, processors=8)


def launch_all(dtype, heads, kv_heads, head_size, window, step):
    attention = make_attention(dtype, heads, kv_heads, head_size, window)
    attention.allocate(1)
    fused = torch.zeros(len(step.positions), (heads + 2 * kv_heads) * head_size, dtype=dtype)
    queries, keys, values = fused.split([count * head_size for count in (heads, kv_heads, kv_heads)], dim=1)
    rotary = rowwise.TritonRotary(torch.zeros(9, head_size, dtype=dtype), head_size)
    attention(*rotary(queries, keys, step), values, step)
    attention.rotate_and_store(rotary, queries, keys, values, step)
    rowwise.gate(fused, "silu" if dtype == torch.bfloat16 else "gelu_tanh")
    rowwise.add_norm(queries[0], 1e-5, queries, queries)


def launch_attention_options():
    """DeepSeek's latent attention, with a soft cap and sinks as well."""
    options = {"value_size": 512, "soft_cap": 50.0, "sink_logits": (0.0,) * 128}
    shape = AttentionShape(heads=128, kv_heads=1, head_size=576, scale=1.0, window=None, group=0, **options)
    attention = TritonAttention(shape, 16, CPU, torch.bfloat16, processors=8)
    attention.allocate(1)
    queries, keys = (torch.zeros(1, heads * 576, dtype=torch.bfloat16) for heads in (128, 1))
    attention(queries, keys, None, KernelStep(trial_batch([(0, 1)], 16), CPU, 16))


def launch_experts(dtype, hidden_size, inner_size, activation, held, routing, tokens):
    sizes = [(len(held), 2 * inner_size, hidden_size), (len(held), hidden_size, inner_size)]
    layer = experts.TritonExperts(*(torch.empty(size, dtype=dtype) for size in sizes), held, activation)
    for count in tokens:
        choices = experts.route(routing, torch.empty(count, routing.experts, dtype=dtype))
        layer(torch.empty(count, hidden_size, dtype=dtype), choices)


def launch_mixture_options():
    """DeepSeek's router, gpt-oss's experts and Nemotron's."""
    routing = Routing(experts=256, per_token=8, normalise=True, scores="sigmoid", groups=8, kept_groups=4)
    choices = experts.route(routing, torch.empty(2, 256), torch.empty(256), torch.empty(256))
    for activation, outputs in ((ClampedSwiglu(7.0, 1.702), 128), ("squared_relu", 64)):
        sizes = [(2, 64), (4, outputs, 64), (4, 64, 64), (4, outputs), (4, 64)]
        hidden, gate_up, down, *biases = (torch.empty(size, dtype=torch.bfloat16) for size in sizes)
        experts.TritonExperts(gate_up, down, range(4), activation, biases)(hidden, choices)


def launch_sampler(rows, context, vocab_size=151_936):
    arrays, slots, order = TritonArrays(CPU), SlotBuffer.allocate(rows, context), np.arange(rows)
    for slot in order:
        slots.assign(slot, SamplingParams(repetition_penalty=2), [0] * context)
    logits = torch.zeros(rows, vocab_size)
    arrays.mask(logits, order, np.zeros((rows, vocab_size // 32), np.int32))
    Sampler(arrays, slots).launch(logits, order, slots.length)


def compile_only(capability):
    """From now on a launch only compiles its kernel, and describes it in the result."""
    target = GPUTarget("cuda", capability, 32)
    driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )
    built, run = {}, JITFunction.run

    def describe(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        built[kernel.hash] = {
            "name": kernel.name,
            "shared": kernel.metadata.shared,
            "cubin": len(kernel.asm["cubin"]),
            "target": next(line.split()[1] for line in kernel.asm["ptx"].splitlines() if line.startswith(".target")),
            "tensor_cores": "mma." in kernel.asm["ptx"],
            "fp8": ".e4m3.e4m3" in kernel.asm["ptx"],
        }

    JITFunction.run = describe
    return built


def main(capability):
    built = compile_only(capability)
    for case in CASES:
        launch_all(*case, 19, KernelStep(trial_batch([(0, 40), (5, 1)], 16), CPU, 16))
    for case in EXPERTS:
        launch_experts(*case, range(1, 7), ROUTING, experts.trial_tokens(case[0]))
    launch_sampler(12, 8)
    launch_mixture_options()
    launch_attention_options()
    first = len(built)
    launch_sampler(1, 1)
    launch_sampler(16, 4096)
    for case in EXPERTS:
        for held in (range(1), range(16, 32)):
            launch_experts(*case, held, ROUTING, [1, 2, 16, 100, 2048])
    for case in CASES:
        for chunks in ([(0, 1)], [(255, 1), (0, 33), (9, 1)]):
            launch_all(*case, None, KernelStep(trial_batch(chunks, 16), CPU, 16))
        buckets = Buckets(33, 17)
        buffers = StepBuffers(buckets, [make_attention(*case, None).tile_sizes], 1, 512, 16, CPU)
        for bucket in buckets.decoding + buckets.mixed:
            launch_all(*case, 4096, StaticStep(buffers, bucket))
    json.dump({"kernels": list(built.values()), "recompiled": len(built) - first}, sys.stdout)


if __name__ == "__main__":
    main(int(sys.argv[1]))

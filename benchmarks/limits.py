"""The best rate that this machine's memory and multipliers allow on a workload."""

import os
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from slotserve.backends.machine import host
from slotserve.backends.model import DecoderSpec
from slotserve.backends.model.layers import LatentAttention, SelfAttention
from slotserve.server.bench.workloads import Workload


class Hardware(NamedTuple):
    bytes_per_second: float
    flops: float  # float32


def measure_hardware() -> Hardware:
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder, "limits"), Path(__file__).with_name("limits.c")
        subprocess.run(["cc", "-O2", "-march=native", "-fopenmp", source, "-o", program], check=True)
        apart = {**os.environ, "OMP_PROC_BIND": "spread", "OMP_PLACES": "cores"}  # or two threads may share a core
        return Hardware(*map(float, subprocess.check_output([program, str(host.usable_cores())], env=apart).split()))


def _attention_sizes(mixer: SelfAttention | LatentAttention) -> tuple[int, int]:
    """For each token of the context: a query's multiplications, and the numbers that are cached."""
    if isinstance(mixer, LatentAttention):
        key = mixer.latent_size + mixer.rope_size
        return mixer.heads * (key + mixer.latent_size), key
    return 2 * mixer.heads * mixer.head_size, 2 * mixer.kv_heads * mixer.head_size


def best_rate(workload: Workload, model: DecoderSpec, hardware: Hardware, weight_bytes: float) -> float:
    """Each phase takes the longer of its reading and its arithmetic. Quantized weights multiply four times as fast."""
    scored, cached = map(sum, zip(*map(_attention_sizes, model.attentions), strict=True))
    weights = model.weights_per_token
    body = weights - model.hidden_size * model.vocab_size
    multiplies = hardware.flops / 2 * (4 if weight_bytes < 2 else 1)

    def attention(context: float) -> float:
        return 2 * scored * context / hardware.flops

    shared, own = workload.shared_tokens, workload.prompt_tokens
    prompts = shared * (body / multiplies + attention(shared / 2))
    prompts += workload.requests * own * (body / multiplies + attention(shared + own / 2))
    context = own + workload.output_tokens / 2
    cache = cached * 4 * (shared + workload.clients * context)
    step = max(
        (weights * weight_bytes + cache) / hardware.bytes_per_second,
        workload.clients * (weights / multiplies + attention(shared + context)),
    )
    seconds = prompts + workload.requests / workload.clients * (workload.output_tokens - 1) * step
    return workload.requests * (own if workload.name == "prefill" else workload.output_tokens) / seconds

"""Steps that mean nothing, but take as much memory as the largest real ones, so that a device can measure its peak."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from ...sampling import Arrays, Sampler, SamplingParams, SlotBuffer
from ..batch import Batch
from ..model import Decoder
from .runner import Runner

Spans = Sequence[tuple[int, int]]  # for each sequence, its context and how many of those tokens are new

_COSTLIEST = SamplingParams(
    temperature=0.7,
    top_k=2,
    top_p=0.9,
    min_p=0.01,
    repetition_penalty=1.1,
    frequency_penalty=0.1,
    presence_penalty=0.1,
    seed=0,
    logprobs=1,
    temp_scaled_logprobs=True,
    top_p_normalized_logprobs=True,
)


def prompt_spans(tokens: int, context: int) -> list[tuple[int, int]]:
    """As few prompts as hold `tokens`, each at the end of the context."""
    return [(context, min(context, left)) for left in range(tokens, 0, -context)]


def filler_batch(decoder: Decoder, spans: Spans, blocks: int) -> Batch:
    """The tables go round and round a few blocks."""
    positions = np.concatenate([np.arange(end - count, end, dtype=np.int32) for end, count in spans])
    shape = (len(decoder.windows), len(spans), int(positions.max()) // decoder.ops.block_size + 1)
    nothing = np.zeros(0, np.int32)
    return Batch(
        slots=np.arange(len(spans), dtype=np.int32),
        starts=np.cumsum([0, *(count for _, count in spans)], dtype=np.int32),
        tokens=np.arange(len(positions), dtype=np.int32) % decoder.architecture.vocab_size,
        positions=positions,
        block_tables=np.arange(math.prod(shape), dtype=np.int32).reshape(shape) % blocks,
        draw_at=nothing,
        score_at=nothing,
        changed_slots=nothing,
    )


def run_costliest(runner: Runner, arrays: Arrays, batches: Iterable[Batch], sequences: int) -> None:
    """Runs each batch op by op, then draws the most rows with every rule on, from a buffer of `sequences` slots."""
    length, rows = runner.decoder.length, np.arange(runner.max_logit_rows, dtype=np.int32)
    slots = SlotBuffer.allocate(sequences, length)
    for slot in range(sequences):
        slots.assign(slot, _COSTLIEST, [0])
    sampler = Sampler(arrays, slots)
    for batch in batches:
        hidden = Runner.forward(runner, batch)
        sampler.sample(runner.logits(hidden, rows % len(batch.tokens)), rows % sequences, np.full_like(rows, length))

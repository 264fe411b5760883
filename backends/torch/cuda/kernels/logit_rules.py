"""The sampler's rules that edit logits in place. `sampling/rules.py` states each of them."""

import triton
import triton.language as tl

from .....sampling import arrays, rules

MASKED = tl.constexpr(arrays.MASKED)
TOO_EARLY = tl.constexpr(rules.TOO_EARLY)


@triton.jit
def mask_logits(logits, stride, rows, bits, vocab_size: tl.constexpr, block: tl.constexpr):
    """Overwrite the logits whose bit is 0, and read none. The i-th row of `bits` is for `logits[rows[i]]`."""
    index = tl.program_id(0).to(tl.int64)
    tokens = tl.program_id(1) * block + tl.arange(0, block)
    words = tl.load(bits + index * ((vocab_size + 31) // 32) + tokens // 32, mask=tokens < vocab_size, other=-1)
    barred = ((words >> (tokens % 32)) & 1) == 0
    tl.store(logits + tl.load(rows + index) * stride + tokens, MASKED, mask=barred)


@triton.jit
def _add(logits, ids, start, end, amount, block: tl.constexpr):
    """Add `amount` to a logit each time that its id is in `ids[start:end]`."""
    for first in range(start, end, block):
        places = first + tl.arange(0, block)
        tokens = tl.load(ids + places, mask=places < end, other=0)
        tl.atomic_add(logits + tokens, amount, mask=places < end, sem="relaxed")
    tl.debug_barrier()


@triton.jit
def _change_once(logits, ids, start, end, scale, amount, scratch, block: tl.constexpr):
    """Penalize the logits of `ids[start:end]` by `scale` and `amount`, once however often an id occurs.

    Every new value is worked out before any is written, so a repeated id only writes the same value again.
    """
    for first in range(start, end, block):
        places = first + tl.arange(0, block)
        tokens = tl.load(ids + places, mask=places < end, other=0)
        values = tl.load(logits + tokens, mask=places < end, other=0.0, cache_modifier=".cg")  # where atomics land
        values = tl.where(values < 0, values * scale, tl.math.div_rn(values, scale)) - amount
        tl.store(scratch + places, values, mask=places < end)
    tl.debug_barrier()
    for first in range(start, end, block):
        places = first + tl.arange(0, block)
        tokens = tl.load(ids + places, mask=places < end, other=0)
        tl.store(logits + tokens, tl.load(scratch + places, mask=places < end), mask=places < end)
    tl.debug_barrier()


@triton.jit(do_not_specialize=["context", "scratch_stride"])
def penalize(
    logits,
    stride,
    draws,
    scratch,
    scratch_stride,
    token_ids,
    context,
    prompt_lengths,
    min_tokens,
    stop_counts,
    stop_ids,
    bias_counts,
    bias_ids,
    bias_values,
    repetition_penalties,
    frequency_penalties,
    presence_penalties,
    max_stops: tl.constexpr,
    max_biases: tl.constexpr,
    block: tl.constexpr,
):
    """One program for each row, which touches only the logits that a rule names. `draws` holds (slot, length).

    The arguments from `token_ids` on are the slot buffer's. A barrier ends each rule, as the next may name the same id.
    """
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(draws + 2 * row)
    length = tl.load(draws + 2 * row + 1).to(tl.int32)
    prompt_length = tl.load(prompt_lengths + slot)
    logits += row * stride
    scratch += row * scratch_stride
    history = token_ids + slot * context

    if length - prompt_length < tl.load(min_tokens + slot):
        _add(logits, stop_ids + slot * max_stops, 0, tl.load(stop_counts + slot), TOO_EARLY, block)

    entries = slot * max_biases + tl.arange(0, max_biases)
    used = tl.arange(0, max_biases) < tl.load(bias_counts + slot)
    biased = tl.load(bias_ids + entries, mask=used, other=0)
    tl.atomic_add(logits + biased, tl.load(bias_values + entries, mask=used, other=0.0), mask=used, sem="relaxed")
    tl.debug_barrier()

    repetition = tl.load(repetition_penalties + slot)
    if repetition != 1:
        _change_once(logits, history, 0, length, repetition, 0.0, scratch, block)
    frequency = tl.load(frequency_penalties + slot)
    if frequency != 0:
        _add(logits, history, prompt_length, length, -frequency, block)
    presence = tl.load(presence_penalties + slot)
    if presence != 0:
        _change_once(logits, history, prompt_length, length, 1.0, presence, scratch, block)

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ...batch import Batch
from ...checkpoint import Fields, Weights
from ...checkpoint.weights import open_file
from ...model import Decoder, Function, Tensor
from ..runner import Head, Runner
from .proposer import DraftWriter, Proposer


class Medusa(Proposer):
    """Extra output heads. From the hidden state that gave a token, head i guesses the token i + 1 places after it."""

    def __init__(self, folder: Path, decoder: Decoder, target: Runner) -> None:
        config = Fields.read(folder / "config.json")
        depth = config.count("medusa_num_layers", 1)
        with open_file(folder / "medusa_lm_head.safetensors") as weights:
            prefix = "medusa_head." if "medusa_head.0.0.linear.weight" in weights else ""
            heads = range(config.count("medusa_num_heads"))
            self._functions = [_head(decoder, weights, f"{prefix}{index}", depth) for index in heads]
        self._target = target
        self._guesses: dict[int, list[int]] = {}  # by slot, for the next step

    @cached_property
    def _heads(self) -> list[Head]:
        return [self._target.head_of(function) for function in self._functions]

    def propose(self, batch: Batch, counts: dict[int, int], writer: DraftWriter) -> dict[int, list[int]]:
        guesses = self._guesses
        self._guesses = {}
        for slot in batch.changed_slots.tolist():
            guesses.pop(slot, None)
        return {sequence: guesses.get(batch.slots.item(sequence), [])[:count] for sequence, count in counts.items()}

    def observe(self, hidden: Any, batch: Batch, kept: list[int], tokens: list[int], writer: DraftWriter) -> None:
        rows = batch.draw_at[kept]
        slots, positions = batch.token_slots[rows], batch.positions[rows] + 1
        fits = positions < writer.slots.token_ids.shape[1]
        writer.write(slots[fits], positions[fits], np.array(tokens, np.int32)[kept][fits])
        for head in self._heads:
            fits = positions + 1 < writer.slots.token_ids.shape[1]
            rows, slots, positions = rows[fits], slots[fits], positions[fits] + 1
            if not len(rows):
                return
            guessed = writer.draw(head(hidden, rows), slots, positions)
            for slot, token in zip(slots.tolist(), guessed.tolist(), strict=True):
                self._guesses.setdefault(slot, []).append(token)


def _head(decoder: Decoder, weights: Weights, name: str, depth: int) -> Function:
    ops = decoder.ops
    size = decoder.architecture.hidden_size
    blocks = []
    for block in range(depth):
        weight = weights.read(f"{name}.{block}.linear.weight", size, size)
        bias = weights.read(f"{name}.{block}.linear.bias", size)
        blocks.append(ops.linear(weight, bias))
    output = ops.linear(weights.read(f"{name}.{depth}.weight", decoder.architecture.vocab_size, size))

    def guess(hidden: Tensor) -> Tensor:
        hidden = decoder.norm(hidden)
        for block in blocks:
            hidden = ops.add(hidden, ops.activate(block(hidden), "silu"))
        return output(hidden)

    return guess

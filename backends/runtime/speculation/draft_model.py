from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...batch import Batch, Ints
from ...errors import StartupError
from ...interface import LoadConfig
from ...model.architecture import Architecture
from ...model.families import read_architecture
from ..runner import Runner
from ..windows import narrowed
from .proposer import Proposer, Scratch


def read_draft(config: LoadConfig, folder: Path, target: Architecture) -> Architecture:
    draft = narrowed(read_architecture(folder), config)
    if draft.encoder or draft.vocab_size != target.vocab_size:
        raise StartupError(f"{folder}: a draft model must be a decoder with the model's {target.vocab_size} token ids")
    return draft


class DraftModel(Proposer):
    """A smaller model with the same vocabulary. It reads every token that the target does, into a cache of its own."""

    def __init__(
        self,
        config: LoadConfig,
        folder: Path,
        target: Runner,
        load_runner: Callable[[LoadConfig, Architecture], Runner],
    ) -> None:
        theirs = target.decoder.architecture
        ours = read_draft(config, folder, theirs)
        # It follows the target's block tables, so each layer must have the window of one of the target's groups.
        spans = target.decoder.windows
        widest = max(spans, key=lambda span: span[0] or float("inf"))
        layers = (
            layer if (layer.window, layer.sinks) in spans else replace(layer, window=widest[0], sinks=widest[1])
            for layer in ours.layers
        )
        ours = replace(ours, layers=tuple(layers))
        self._runner = load_runner(replace(config, model=folder, gpu_weights_percent=1.0), ours)
        self._groups = [spans.index(span) for span in self._runner.decoder.windows]
        self.runners = [self._runner]
        self.cost = min(_size(ours) / _size(theirs), 0.5)

    def copy_blocks(self, copies: Ints) -> None:
        for own, followed in enumerate(self._groups):
            if len(renumbered := copies[copies[:, 0] == followed]):
                renumbered[:, 0] = own
                self._runner.copy_blocks(renumbered)

    def propose(self, batch: Batch, counts: dict[int, int], scratch: Scratch) -> dict[int, list[int]]:
        batch = replace(batch, block_tables=batch.block_tables[self._groups])
        hidden = self._runner.forward(batch)
        drafts: dict[int, list[int]] = {sequence: [] for sequence in counts}
        sequences = np.array(list(counts), np.int32)
        rows, wanted = batch.starts[sequences + 1] - 1, np.array(list(counts.values()))
        positions = batch.positions[rows] + 1
        while len(sequences):
            tokens = scratch.draw(self._runner.logits(hidden, rows), batch.slots[sequences], positions)
            for sequence, token in zip(sequences.tolist(), tokens.tolist(), strict=True):
                drafts[sequence].append(token)
            # The last draft token is read too, since it may be accepted.
            tables, starts = batch.block_tables[:, sequences], np.arange(len(sequences) + 1, dtype=np.int32)
            hidden = self._runner.forward(
                replace(
                    batch,
                    slots=batch.slots[sequences],
                    starts=starts,
                    tokens=tokens,
                    positions=positions,
                    block_tables=tables,
                    adapters=batch.adapters[:0],
                )
            )
            wanted -= 1
            rows = np.flatnonzero(wanted).astype(np.int32)
            sequences, positions, wanted = sequences[rows], positions[rows] + 1, wanted[rows]
        return drafts


def _size(model: Architecture) -> int:
    """Roughly the weights that a step reads."""
    per_layer = 2 * (model.heads + model.kv_heads) * model.head_size + 3 * model.intermediate_size
    return model.hidden_size * (len(model.layers) * per_layer + model.vocab_size)

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...batch import Batch
from ...errors import StartupError
from ...interface import LoadConfig
from ...model import Architecture, DecoderSpec
from ...model.families import read_architecture
from ..runner import Runner
from ..windows import narrowed, with_windows
from .proposer import DraftWriter, Proposer


def read_draft(config: LoadConfig, folder: Path, target: Architecture) -> DecoderSpec:
    """The draft model, fitted to the target. It follows the target's block tables, and so takes one of its windows."""
    draft = read_architecture(folder)
    if isinstance(draft, DecoderSpec):
        draft = narrowed(draft, config)
    if not isinstance(draft, DecoderSpec) or draft.vocab_size != target.vocab_size:
        raise StartupError(f"{folder}: a draft model must be a decoder with the model's {target.vocab_size} token ids")
    if draft.is_recurrent:
        raise StartupError(f"{folder}: a draft model cannot have recurrent layers, which cannot undo a draft")
    widest = max(target.windows, key=lambda window: window.size or float("inf"))
    return with_windows(draft, lambda own: own if own in target.windows else widest)


class DraftModel(Proposer):
    """A smaller model with the same vocabulary. It reads every token that the target does, into a cache of its own."""

    def __init__(
        self,
        config: LoadConfig,
        folder: Path,
        target: DecoderSpec,
        load_runner: Callable[[LoadConfig, Architecture], Runner],
    ) -> None:
        draft = read_draft(config, folder, target)
        self._runner = load_runner(replace(config, model=folder, gpu_weights_percent=1.0), draft)
        self.runners = [self._runner]
        self.cost = min(draft.weights_per_token / target.weights_per_token, 0.5)

    def propose(self, batch: Batch, counts: dict[int, int], writer: DraftWriter) -> dict[int, list[int]]:
        hidden = self._runner.forward(batch)
        drafts: dict[int, list[int]] = {sequence: [] for sequence in counts}
        sequences = np.array(list(counts), np.int32)
        wanted = np.array(list(counts.values()))
        rows = batch.starts[sequences + 1] - 1
        positions = batch.positions[rows] + 1
        while len(sequences):
            tokens = writer.draw(self._runner.head(hidden, rows), batch.slots[sequences], positions)
            for sequence, token in zip(sequences.tolist(), tokens.tolist(), strict=True):
                drafts[sequence].append(token)
            # The last draft token is read too, since it may be accepted.
            hidden = self._runner.forward(
                replace(
                    batch,
                    slots=batch.slots[sequences],
                    starts=np.arange(len(sequences) + 1, dtype=np.int32),
                    tokens=tokens,
                    positions=positions,
                    block_tables=batch.block_tables[:, sequences],
                    adapters=batch.adapters[:0],
                )
            )
            wanted -= 1
            rows = np.flatnonzero(wanted).astype(np.int32)
            sequences, positions, wanted = sequences[rows], positions[rows] + 1, wanted[rows]
        return drafts

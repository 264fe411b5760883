"""The shapes of step that get a CUDA graph, and how a batch is fitted to one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...batch import Batch, Ints
from ...model import Transformer
from ...runtime.graphs import decode_sizes, graph_trial, only_decodes, size_for, sizes_up_to, trial_context
from .chunks import CHUNK, COLUMNS, Sizes, cut_chunks
from .step import cut_tiles

_MOST_TOKENS = 2048  # a larger step hides its launches behind its arithmetic
_TOKEN_SIZES = (8, 16, 32, 48, 64, 96, *range(128, 512, 64), *range(512, _MOST_TOKENS, 128))
# Attention splits contexts by the number of tiles, empty ones included, so few sequences get graphs of their own.
_FEW_SEQUENCES = (4, 16)
_MANY_TOKENS = 512  # beyond this, attention for decoding is a small part of a step, and one such graph will do


class Bucket(NamedTuple):
    """The most that a graph's step holds."""

    tokens: int
    sequences: int
    only_decodes: bool = False

    def tile_counts(self, short: int, long: int) -> tuple[int, int]:
        """Enough tiles of each kind for any batch that fits, and its padding. A kind holds that many tokens."""
        if self.only_decodes:
            return self.tokens, 0
        # A sequence has whole long tiles, and at most one other. One more is for the end of the padding.
        return self.sequences, min(self.tokens // long + self.sequences, self.tokens // min(short + 1, long)) + 1

    def tiles(self, batch: Batch, short: int, long: int) -> Ints:
        """The short tiles and then the long ones, each followed by empty tiles up to their count.

        Padding gets tiles too, and reads the start of sequence 0. Left alone, its rows would hold any bits at all.
        """
        short_count, long_count = self.tile_counts(short, long)
        tiles = np.zeros((short_count + long_count, 3), np.int32)
        shorts, longs = cut_tiles(batch, short, long)
        tiles[: len(shorts)] = shorts
        tiles[short_count : short_count + len(longs)] = longs
        firsts = np.arange(len(batch.positions), self.tokens, 1 if self.only_decodes else long)
        start = len(shorts) if self.only_decodes else short_count + len(longs)
        tiles[start : start + len(firsts), 1] = firsts
        tiles[start : start + len(firsts), 2] = np.diff(firsts, append=self.tokens)
        return tiles

    @property
    def chunk_counts(self) -> Sizes:
        """Enough rows of a `ChunkTable` for any batch that fits, and for its padding as one more sequence."""
        if self.only_decodes:
            return self.tokens, 0, 0
        return self.sequences + 1, min(self.sequences + 1, self.tokens // 2), (self.tokens - 1) // CHUNK

    def chunks(self, batch: Batch) -> Ints:
        """Each kind of row, followed by empty ones up to its count."""
        spare = self.tokens - len(batch.positions)
        rows = np.zeros((sum(self.chunk_counts), COLUMNS), np.int32)
        start = 0
        for kind, count in zip(
            cut_chunks(batch, [1] * spare if self.only_decodes else [spare]), self.chunk_counts, strict=True
        ):
            rows[start : start + count][: len(kind)] = kind
            start += count
        return rows

    def trial(self, model: Transformer, blocks: int) -> Batch:
        """A batch to check the graph with: prompts beside decoding. It fills the bucket, if the context allows."""
        if self.only_decodes:
            return graph_trial(model, [1] * self.tokens, blocks)
        context = trial_context(model, blocks)
        decoding = min(self.sequences, self.tokens) // 2
        prompts = [min(left, context) for left in range(self.tokens - decoding, 0, -context)]
        return graph_trial(model, (prompts + [1] * decoding)[: self.sequences], blocks)


class Buckets:
    """At most 28 for steps that only decode, and 61 for those with prompts or drafts, whatever the limits."""

    def __init__(self, max_tokens: int, max_sequences: int) -> None:
        self._decode_sizes = decode_sizes(max_sequences)
        self._token_sizes = sizes_up_to(min(max_tokens, _MOST_TOKENS), _TOKEN_SIZES)
        self.most_tokens = max(self._token_sizes[-1], self._decode_sizes[-1])
        self.most_sequences = self._decode_sizes[-1]

    @property
    def decoding(self) -> list[Bucket]:
        return [Bucket(size, size, only_decodes=True) for size in self._decode_sizes]

    @property
    def mixed(self) -> list[Bucket]:
        return [Bucket(size, count) for size in self._token_sizes for count in self._sequence_sizes(size)]

    def holding(self, batch: Batch) -> Bucket | None:
        """The smallest bucket that the batch fits, if any."""
        if only_decodes(batch):
            size = size_for(self._decode_sizes, len(batch.slots))
            return Bucket(size, size, only_decodes=True) if size else None
        size = size_for(self._token_sizes, len(batch.positions))
        count = size and size_for(self._sequence_sizes(size), len(batch.slots))
        return Bucket(size, count) if size and count else None

    def _sequence_sizes(self, tokens: int) -> Sequence[int]:
        few = _FEW_SEQUENCES if tokens <= _MANY_TOKENS else _FEW_SEQUENCES[-1:]
        return sizes_up_to(min(tokens, self.most_sequences), few)

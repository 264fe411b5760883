from collections.abc import Callable
from typing import Any

from ..batch import Batch, Ints
from ..model import Decoder, Function

Pass = Callable[[Batch], Any]  # gives hidden states, a row per token
Head = Callable[[Any, Ints], Any]  # of hidden states and some of their rows; gives a float32 array


class Runner:
    """Runs a decoder op by op. Subclass it to replay recorded steps, or to measure a step's memory.

    What a pass or a head returns need only last until its next call.
    """

    def __init__(self, decoder: Decoder, max_tokens: int, max_logit_rows: int) -> None:
        self.decoder = decoder
        self.max_tokens = max_tokens
        self.max_logit_rows = max_logit_rows

    def free_memory(self) -> int:
        """Bytes left for the KV cache, once the largest step has room."""
        return self.decoder.ops.free_memory()

    def allocate(self, blocks: int) -> None:
        self.decoder.allocate(blocks)

    def copy_blocks(self, copies: Ints) -> None:
        self.decoder.copy_blocks(copies)

    def forward(self, batch: Batch) -> Any:
        return self.decoder.forward(self.decoder.ops.prepare(batch))

    def logits(self, hidden: Any, rows: Ints) -> Any:
        return Runner.head_of(self, self.decoder.logits)(hidden, rows)

    def pass_of(self, variant: Decoder) -> Pass:
        """As `forward`, for a variant of the decoder that shares its cache."""
        return lambda batch: variant.forward(variant.ops.prepare(batch))

    def head_of(self, function: Function) -> Head:
        """As `logits`, for another function of the hidden states."""
        ops = self.decoder.ops
        return lambda hidden, rows: ops.to_float(function(ops.select(hidden, rows)))

"""The gated delta rule through the vendor's two operators: one for decoding, and one for prompts."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..model.recurrence import DeltaRule, ScanShape
from ..runtime.recurrence import PortableScan, States
from ..torch.recurrence import TorchFramework
from .step import AscendStep
from .vendor import Npu

DECODING_OPERATOR, PROMPT_OPERATOR = "npu_recurrent_gated_delta_rule", "npu_chunk_gated_delta_rule"


class _Part(NamedTuple):
    """A step's sequences of one token, or all of the others."""

    rows: Tensor  # of the step's tokens
    states: States
    lengths: Tensor | None  # None for the first kind


class FusedDeltaRule(PortableScan):
    """A row of `states` is `[heads, value_size, key_size]` in bfloat16, which is all that the operators take.

    They get a copy of the rows that they need, since a source may be shared, and may have to stay as it is.
    """

    def __init__(self, spec: DeltaRule, npu: Npu, fuses_prompts: bool) -> None:
        super().__init__(spec, TorchFramework(npu.device, torch.bfloat16))
        self._npu = npu
        self._fuses_prompts = fuses_prompts
        self.state_bytes //= 2

    @staticmethod
    def takes(shape: ScanShape, *, prompts: bool) -> bool:
        most_heads, largest = (64, 128) if prompts else (256, 512)
        return shape.heads <= most_heads and max(shape.key_size, shape.value_size) <= largest

    def allocate(self, states: int) -> None:
        _, heads, key_size, value_size = self._spec.shape
        self.states = None
        self.states = torch.zeros((states, heads, value_size, key_size), dtype=torch.bfloat16, device=self._npu.device)

    def _read(self, sources: Tensor) -> Tensor:
        return self.states.index_select(0, sources).transpose(2, 3).float()  # type: ignore[no-any-return]

    def _write(self, targets: Tensor, states: Tensor) -> None:
        self.states[targets] = states.reshape(-1, *self._spec.shape[1:]).transpose(2, 3).bfloat16()

    def _decode(self, step: AscendStep, states: States, *inputs: Tensor) -> Tensor:
        (queries, keys, values), gates = self._operands(*inputs)
        count, (sources, targets) = len(queries), states
        rows = self.states.index_select(0, sources)
        outputs: Tensor = self._npu.api.npu_recurrent_gated_delta_rule(
            *(queries, keys, values, rows),
            **gates,
            actual_seq_lengths=step.derive(("int32 ones", count), lambda _: np.ones(count, np.int32)),
            ssm_state_indices=step.derive(("int32 range", count), lambda _: np.arange(count, dtype=np.int32)),
        )
        self.states[targets] = rows
        return outputs.flatten(1)

    def _prompts(self, step: AscendStep, *inputs: Tensor) -> Tensor:
        if not self._fuses_prompts:
            return super()._prompts(step, *inputs)  # type: ignore[no-any-return]
        parts, order = step.once("delta rule", lambda: _plan(step))
        if len(parts) == 1:
            return self._run(step, parts[0], *inputs)
        outputs = [self._run(step, part, *(each.index_select(0, part.rows) for each in inputs)) for part in parts]
        return torch.cat(outputs).index_select(0, order)

    def _run(self, step: AscendStep, part: _Part, *inputs: Tensor) -> Tensor:
        if part.lengths is None:
            return self._decode(step, part.states, *inputs)
        (tensors, gates), (sources, targets) = self._operands(*inputs), part.states
        results: tuple[Tensor, Tensor] = self._npu.api.npu_chunk_gated_delta_rule(
            *tensors, **gates, initial_state=self.states.index_select(0, sources), actual_seq_lengths=part.lengths
        )
        outputs, self.states[targets] = results
        return outputs.flatten(1)

    def _operands(self, *inputs: Tensor) -> tuple[list[Tensor], dict[str, object]]:
        """What both operators take by position, and by name."""
        *tensors, log_decays, strengths = inputs
        key_heads, heads, _, _ = self._spec.shape
        by_head = [
            tensor.bfloat16().unflatten(1, (count, -1)).contiguous()
            for tensor, count in zip(tensors, (key_heads, key_heads, heads), strict=True)
        ]
        return by_head, {"g": log_decays.contiguous(), "beta": strengths.bfloat16().contiguous(), "scale": 1.0}


def _plan(step: AscendStep) -> tuple[list[_Part], Tensor]:
    """The parts of a step with prompts, and each token's row among theirs."""
    batch = step.batch
    counts = np.diff(batch.starts)
    decodes = counts == 1

    def part(members: np.ndarray, lengths: Tensor | None) -> _Part:
        indices = (
            np.flatnonzero(members[batch.token_sequences]),
            batch.state_sources[members],
            batch.state_targets[members],
        )
        rows, sources, targets = (step.upload(each.astype(np.int64)) for each in indices)
        return _Part(rows, (sources, targets), lengths)

    parts = [part(~decodes, step.upload(counts[~decodes].astype(np.int32)))]
    if decodes.any():
        parts.append(part(decodes, None))
    return parts, step.upload(np.argsort(np.argsort(decodes[batch.token_sequences], kind="stable")))

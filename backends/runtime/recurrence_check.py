"""The check at load of a fused convolution or scan."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from ..model import Ops, Tensor
from ..model.recurrence import Convolution, Decay, DeltaRule, Recurrence, RecurrenceSpec
from .selfcheck import SelfCheck
from .synthetic import trial_batch

Factory = Callable[[Any], Recurrence]  # from a spec of the kind that it takes

# Each step's lengths, sources and targets: fresh prompts, a mixed step in which two go on from one state, and decoding.
_STEPS = [
    ([2, 67], [0, 0], [1, 2]),
    ([2, 1, 3], [2, 2, 1], [4, 3, 1]),
    ([1, 1, 1], [3, 1, 4], [3, 2, 4]),
    ([1, 1], [2, 3], [2, 3]),
]
_STATES = 5


def recurrence_agrees(
    ops: Ops, check: SelfCheck, name: str, fused: Factory, portable: Factory, spec: RecurrenceSpec
) -> bool:
    """Checks once for each size. A scan's heads get decays from hardly any to total, whatever the layer's own are."""
    case: Hashable
    if isinstance(spec, Convolution):
        case, widths = (spec.weight.shape, spec.silu), [spec.weight.shape[1]]
    else:
        case = key_heads, heads, key_size, value_size = spec.shape
        widths = [key_heads * key_size] * 2 + [heads * value_size] + [heads] * (1 + isinstance(spec, DeltaRule))
        rates, bias = np.geomspace(1e-3, 30, heads, dtype=np.float32), np.linspace(-2, 1, heads, dtype=np.float32)
        spec = spec._replace(decay=Decay(rates, bias))

    def trial(recurrence: Recurrence) -> list[Tensor]:
        recurrence.allocate(_STATES)
        outputs = []
        for seed, (counts, sources, targets) in enumerate(_STEPS):
            batch = trial_batch([(0, count) for count in counts], ops.block_size)
            batch = replace(batch, state_sources=np.array(sources, np.int32), state_targets=np.array(targets, np.int32))
            inputs = ops.split(check.random(sum(counts), sum(widths), seed), widths)
            outputs.append(recurrence(ops.prepare(batch), *inputs))
        return outputs

    return check.agree(name, case, lambda: fused(spec), lambda: portable(spec), trial)

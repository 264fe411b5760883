"""Says whose KV a loaded model can take, and checks what is read from its cache or written to it."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..batch import EMPTY_STATE, Ints
from ..checkpoint.fingerprint import fingerprint
from ..interface import Limits, LoadConfig
from ..kv import KV_DTYPES, Rows, is_finite
from ..model import DecoderSpec
from ..model.stores import Reading, at_hand
from .plan import ModelPlan
from .runner import Runner

_VERSION = 1  # raise it when the rows of `kv.py` change, or when a family's keys, values or states do


def with_transfer(limits: Limits, config: LoadConfig, plan: ModelPlan, runner: Runner) -> Limits:
    spec = plan.architecture
    if plan.whole_prompts or not isinstance(spec, DecoderSpec):
        return replace(limits, why_no_transfer="this model takes each prompt whole, and keeps no KV")
    if (form := runner.row_form()) is None:
        return limits
    groups = len(spec.windows)
    return replace(
        limits,
        cache_identity=_identity(config, spec, plan.length),
        cache_features=form.features[:groups],
        cache_dtype=form.dtype,
        state_features=sum(form.features[groups:]),
    )


def _identity(config: LoadConfig, spec: DecoderSpec, length: int) -> str:
    """Of the checkpoint, and of the settings that change KV by more than a dtype's rounding."""
    layers = [(each.window, bool(each.rope and each.rope.is_long(length))) for each in spec.attentions]
    settings = json.dumps([_VERSION, config.quantization, layers])
    return hashlib.sha256(fingerprint(config.model) + settings.encode()).hexdigest()[:32]


class Transfer:
    """Its calls belong on the device thread. A `group` of None means the recurrent states."""

    def __init__(self, runners: Sequence[Runner], limits: Limits) -> None:
        self._runner, *self._drafts = runners
        self._limits = limits

    def start_read(self, group: int | None, blocks: Ints) -> Reading:
        index, shape = self._locate(group, blocks)
        dtype = "float32" if group is None else self._limits.cache_dtype
        return self._runner.start_read(index, blocks, dtype) if len(blocks) else at_hand(np.empty(shape, dtype))

    def write(self, group: int | None, blocks: Ints, rows: Rows) -> None:
        index, shape = self._locate(group, blocks)
        if len(np.unique(blocks)) < len(blocks) or (group is None and EMPTY_STATE in blocks):
            raise ValueError("a block or state is to be written twice, or the empty state at all")
        if rows.shape != shape or rows.dtype not in KV_DTYPES.values():
            raise ValueError(
                f"the KV is {list(rows.shape)} in {rows.dtype}, and must be {list(shape)} in {', '.join(KV_DTYPES)}"
            )
        if not is_finite(rows):  # kernels give unseen tokens a weight of 0, so a NaN would reach the next owner too
            raise ValueError("the KV has a value that is not finite")
        if len(blocks):
            self._runner.write_rows(index, blocks, rows)
            for draft in self._drafts:
                _forget(draft, index, blocks)

    def _locate(self, group: int | None, blocks: Ints) -> tuple[int, tuple[int, int]]:
        """The runner's number for the group, and the shape of the blocks' rows."""
        limits = self._limits
        groups = len(limits.cache_groups)
        if not limits.cache_identity:
            raise ValueError(f"KV cannot move, because {limits.why_no_transfer}")
        if group is None and limits.states:
            index, count, shape = groups, 1 + limits.states, (len(blocks), limits.state_features)
        elif group is not None and 0 <= group < groups:
            index, count = group, limits.cache_groups[group].blocks
            shape = (len(blocks) * limits.block_size, limits.cache_features[group])
        else:
            raise ValueError("the model has no recurrent states" if group is None else f"there is no group {group}")
        if ((blocks < 0) | (blocks >= count)).any():
            raise ValueError(f"a block or state is not among the {count} that there are")
        return index, shape


def _forget(draft: Runner, group: int, blocks: Ints) -> None:
    """A draft model's KV does not move, so that servers with and without one can exchange theirs.

    It gets zeros, and not another sequence's KV. Its guesses are then worse, which never changes the output.
    """
    if form := draft.row_form():
        shape = (len(blocks) * draft.model.ops.block_size, form.features[group])
        draft.write_rows(group, blocks, np.zeros(shape, form.dtype))

"""The recurrences from stock operators, written once for torch and Paddle.

A scan takes its tokens in chunks. Within a chunk it is a few matrix products, so only the chunks are looped over.
A step that only decodes needs no plan, and so a graph can hold it.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..batch import Batch, Ints
from ..kv import Rows
from ..model import Tensor
from ..model.recurrence import L2_EPS, Convolution, DeltaRule, Recurrence, RecurrenceSpec, SelectiveScan
from ..model.stores import Reading

States = tuple[Tensor, Tensor]  # some sequences' sources and targets, as int64

_CHUNK = 64


class Framework(ABC):
    """What torch and Paddle spell differently."""

    @abstractmethod
    def upload(self, array: NDArray[Any]) -> Tensor: ...

    @abstractmethod
    def start_download(self, tensor: Tensor) -> Reading: ...

    @abstractmethod
    def state_table(self, states: int, size: int) -> Tensor:
        """Float32, with zeros in its first row."""

    @abstractmethod
    def take(self, tensor: Tensor, rows: Tensor) -> Tensor: ...

    @abstractmethod
    def put(self, table: Tensor, rows: Tensor, values: Tensor) -> None: ...

    @abstractmethod
    def concatenate(self, tensors: list[Tensor], axis: int = 0) -> Tensor: ...

    @abstractmethod
    def permute(self, tensor: Tensor, *axes: int) -> Tensor: ...

    @abstractmethod
    def widen(self, tensor: Tensor) -> Tensor:
        """In float32."""

    @abstractmethod
    def narrow(self, tensor: Tensor) -> Tensor:
        """In the model's dtype."""

    @abstractmethod
    def softplus(self, tensor: Tensor) -> Tensor: ...


def portable_recurrence(spec: RecurrenceSpec, framework: Framework) -> Recurrence:
    """Its steps must be a `StepMemo`, and have `decoding_states` or, where that is None, a `batch`."""
    return PortableConvolution(spec, framework) if isinstance(spec, Convolution) else PortableScan(spec, framework)


class Stateful:
    """Holds a layer's table of states."""

    stored_dtype = "float32"

    def __init__(self, framework: Framework, state_size: int) -> None:
        self._framework = framework
        self._state_size = state_size
        self.state_bytes = 4 * state_size

    def allocate(self, states: int) -> None:
        self.states: Tensor = None  # the old table goes before the new one is made
        self.states = self._framework.state_table(states, self._state_size)

    def start_read(self, states: Ints) -> Reading:
        return self._framework.start_download(self._read(self._index(states)))

    def write(self, states: Ints, rows: Rows) -> None:
        self._write(self._index(states), self._framework.upload(rows))

    def _read(self, sources: Tensor) -> Tensor:
        return self._framework.take(self.states, sources)

    def _write(self, targets: Tensor, states: Tensor) -> None:
        self._framework.put(self.states, targets, states.reshape([-1, self._state_size]))

    def _index(self, array: NDArray[Any]) -> Tensor:
        return self._framework.upload(array.astype(np.int64).ravel())


class _Windows(NamedTuple):
    """`taps` and `kept` index the sequences' old states, a row for each input, followed by the step's inputs."""

    sources: Tensor
    targets: Tensor
    taps: list[Tensor]  # what each tap meets, for each token
    kept: Tensor  # the new states


class PortableConvolution(Stateful):
    """A row of `states` is `[taps - 1, channels]`, oldest first."""

    def __init__(self, spec: Convolution, framework: Framework) -> None:
        super().__init__(framework, spec.weight[1:].size)
        self._weight = framework.upload(np.ascontiguousarray(spec.weight))
        self._taps = [self._weight[tap] for tap in range(len(spec.weight))]
        self._bias = framework.upload(spec.bias)
        self._silu = spec.silu

    def __call__(self, step: Any, *inputs: Tensor) -> Tensor:
        framework = self._framework
        (tensor,) = inputs
        if step.decoding_states:
            sources, targets = step.decoding_states
            width = tensor.shape[1]
            rows = framework.concatenate([framework.take(self.states, sources), framework.widen(tensor)], 1)
            framework.put(self.states, targets, rows[:, width:])
            return self._finish(self._bias + (rows.reshape([-1, len(self._taps), width]) * self._weight).sum(1))
        windows: _Windows = step.once(("convolution", len(self._taps)), lambda: self._plan(step.batch))
        old = framework.take(self.states, windows.sources).reshape([-1, tensor.shape[1]])
        rows = framework.concatenate([old, framework.widen(tensor)])
        framework.put(self.states, windows.targets, framework.take(rows, windows.kept).reshape([-1, self._state_size]))
        total = self._bias
        for tap, met in zip(self._taps, windows.taps, strict=True):
            total = total + framework.take(rows, met) * tap
        return self._finish(total)

    def _finish(self, total: Tensor) -> Tensor:
        return self._framework.narrow(total * total.sigmoid() if self._silu else total)

    def _plan(self, batch: Batch) -> _Windows:
        held = len(self._taps) - 1
        owners = batch.token_sequences[:, None]
        tokens = np.arange(len(owners))[:, None] + np.arange(-held, 1)  # [tokens, taps]
        within = tokens - batch.starts[owners]  # negative where it lies before this step
        rows = np.where(within < 0, (owners + 1) * held + within, len(batch.slots) * held + tokens)
        return _Windows(
            self._index(batch.state_sources),
            self._index(batch.state_targets),
            [self._index(column) for column in rows.T],
            self._index(rows[batch.starts[1:] - 1, 1:]),
        )


class _Group(NamedTuple):
    """Sequences of about one length, padded to `chunks` of `size` tokens."""

    sources: Tensor
    targets: Tensor
    rows: Tensor  # of the step's tokens; padding repeats a sequence's last
    real: Tensor  # [sequences, 1, 1, chunks * size, 1]: 0 for padding, and else 1
    chunks: int
    size: int
    causal: Tensor  # [size, size]: 1 where the row's token is the column's or follows it
    joins: list[Tensor]  # as `causal`, the lower left quarters of the diagonal blocks of size 2, of size 4, and so on
    identity: Tensor


class PortableScan(Stateful):
    """A row of `states` is `[heads, key_size, value_size]`.

    Tensors are `[sequences, key_heads, heads that share one, tokens, features]`.
    """

    def __init__(self, spec: DeltaRule | SelectiveScan, framework: Framework) -> None:
        super().__init__(framework, spec.shape.state_size)
        self._spec = spec
        self._rates, self._bias = map(framework.upload, spec.decay)
        if isinstance(spec, SelectiveScan):
            self._skip = framework.upload(spec.skip.repeat(spec.shape.value_size))

    def __call__(self, step: Any, *inputs: Tensor) -> Tensor:
        framework, spec = self._framework, self._spec
        queries, keys, values, steps, *rest = map(framework.widen, inputs)
        steps = framework.softplus(steps + self._bias)
        if isinstance(spec, DeltaRule):
            queries, keys = self._unit(queries), self._unit(keys)
            strengths = rest[0].sigmoid()
        else:
            low, high = spec.step_limits
            strengths = steps = steps.clip(low, min(high, float(np.finfo(np.float32).max)))
        inputs = (queries, keys, values, -self._rates * steps, strengths)
        states = step.decoding_states
        outputs = self._decode(step, states, *inputs) if states else self._prompts(step, *inputs)
        if isinstance(spec, DeltaRule):
            return framework.narrow(outputs * spec.shape.key_size**-0.5)
        return framework.narrow(outputs + self._skip * values)

    def _decode(self, step: Any, states: States, *inputs: Tensor) -> Tensor:
        """One token of each sequence. `inputs` are queries, keys, values, logarithms of decays and strengths."""
        (sources, targets), (key_heads, _, key_size, value_size) = states, self._spec.shape
        by_head = [sources.shape[0], key_heads, -1]
        queries, keys, values, log_decays, strengths = (
            tensor.reshape([*by_head, 1, size])
            for tensor, size in zip(inputs, (key_size, key_size, value_size, 1, 1), strict=True)
        )
        state = self._read(sources).reshape([*by_head, key_size, value_size]) * log_decays.exp()
        changes = strengths * (values - keys @ state if isinstance(self._spec, DeltaRule) else values)
        state = state + keys.reshape([*by_head, key_size, 1]) * changes
        self._write(targets, state)
        return (queries @ state).reshape(inputs[2].shape)

    def _prompts(self, step: Any, *inputs: Tensor) -> Tensor:
        """Any other step."""
        groups, order = step.once("scan", lambda: self._plan(step.batch))
        return self._framework.take(self._framework.concatenate([self._scan(each, *inputs) for each in groups]), order)

    def _unit(self, tensor: Tensor) -> Tensor:
        heads = tensor.reshape([-1, self._spec.shape.key_size])
        return (heads * ((heads * heads).sum(1).unsqueeze(1) + L2_EPS).rsqrt()).reshape(tensor.shape)

    def _scan(self, group: _Group, *inputs: Tensor) -> Tensor:
        """Advances the group's states, and gives a row for each of its tokens, padding included."""
        framework, shape = self._framework, self._spec.shape
        sequences, tokens = group.real.shape[0], group.chunks * group.size

        def by_head(tensor: Tensor, size: int) -> Tensor:
            rows = framework.take(tensor, group.rows).reshape([sequences, tokens, shape.key_heads, -1, size])
            return framework.permute(rows, 0, 2, 3, 1, 4)

        sizes = (shape.key_size, shape.key_size, shape.value_size, 1, 1)
        queries, keys, values, log_decays, strengths = map(by_head, inputs, sizes)
        tensors = (queries, keys, values, log_decays * group.real, strengths * group.real)  # padding changes no state
        state = self._read(group.sources).reshape([sequences, shape.key_heads, -1, shape.key_size, shape.value_size])
        outputs = []
        for start in range(0, tokens, group.size):
            state, output = self._chunk(group, state, [each[:, :, :, start : start + group.size] for each in tensors])
            outputs.append(output)
        self._write(group.targets, state)
        return framework.permute(framework.concatenate(outputs, 3), 0, 3, 1, 2, 4).reshape([sequences * tokens, -1])

    def _chunk(self, group: _Group, state: Tensor, inputs: list[Tensor]) -> tuple[Tensor, Tensor]:
        """The state after a chunk, and the chunk's outputs."""
        queries, keys, values, log_decays, strengths = inputs
        columns = self._framework.permute(keys, 0, 1, 2, 4, 3)
        # Each span is summed by itself, since the difference of two long sums would lose the digits of a short one.
        decays = (log_decays * (group.causal - group.identity)).cumsum(3).exp() * group.causal  # from column to row
        since_start = log_decays.cumsum(3).exp()
        if isinstance(self._spec, DeltaRule):
            # What a token adds depends on what the earlier ones added: (identity + overlaps) @ changes = wanted.
            changes = strengths * (values - since_start * (keys @ state))
            if group.joins:
                changes = _inverse(strengths * decays * (keys @ columns), group) @ changes
        else:
            changes = strengths * values
        outputs = since_start * (queries @ state) + (decays * (queries @ columns)) @ changes
        return since_start[:, :, :, -1:] * state + (columns * decays[:, :, :, -1:]) @ changes, outputs

    def _plan(self, batch: Batch) -> tuple[list[_Group], Tensor]:
        """Groups the sequences whose lengths round up to one power of two. Also gives each token's row among theirs."""
        counts = np.diff(batch.starts)
        classes = np.ceil(np.log2(counts))
        groups = []
        order = np.zeros(len(batch.positions), np.int64)
        done = 0
        for members in (np.flatnonzero(classes == each) for each in np.unique(classes)):
            longest = int(counts[members].max())
            size = min(longest, _CHUNK)
            chunks = -(-longest // size)
            offsets = np.arange(chunks * size)
            real = offsets < counts[members, None]
            rows = batch.starts[members, None] + np.minimum(offsets, counts[members, None] - 1)
            order[rows[real]] = done + np.flatnonzero(real)
            done += real.size
            row, column = np.indices((size, size))
            joins = [(row > column) & ((row ^ column) >> bit == 1) for bit in range((size - 1).bit_length())]
            groups.append(
                _Group(
                    sources=self._index(batch.state_sources[members]),
                    targets=self._index(batch.state_targets[members]),
                    rows=self._index(rows),
                    real=self._mask(real[:, None, None, :, None]),
                    chunks=chunks,
                    size=size,
                    causal=self._mask(row >= column),
                    joins=list(map(self._mask, joins)),
                    identity=self._mask(row == column),
                )
            )
        return groups, self._index(order)

    def _mask(self, mask: NDArray[np.bool_]) -> Tensor:
        return self._framework.upload(mask.astype(np.float32))


def _inverse(overlaps: Tensor, group: _Group) -> Tensor:
    """Of the identity plus what `overlaps` has below its diagonal. Inverses of diagonal blocks are joined in pairs.

    Few devices have a triangular solver, and a power series loses all its digits where keys are alike.
    """
    inverse = group.identity - overlaps * group.joins[0]
    for join in group.joins[1:]:
        inverse = inverse - inverse @ (overlaps * join) @ inverse
    return inverse

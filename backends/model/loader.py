"""The one door through which weights enter a model: it reads what a layer declares, cuts it, and places it."""

import logging
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from ..checkpoint import Matrix, Weight, Weights
from ..checkpoint.quantized import chain, dense, join, take_rows
from ..machine.threads import check_interrupt
from .linear import AnyLayer, Linear, unchanged
from .operands import AttentionShape, ExpertWeights, Function, Gating, QuantizedExperts, RotaryShape, Tensor, Window
from .ops import Attention, Embedding, Experts, Ops, Rotary, Step
from .recurrence import Recurrence, RecurrenceSpec
from .rope import Rope
from .site import Axis, Site

logger = logging.getLogger(__name__)

# What some trainers and releases of transformers save beside the weights: buffers that follow from the config, and
# Transformer Engine's own records.
_NOT_WEIGHTS = ("inv_freq", "cos_cached", "sin_cached", ".position_ids", ".token_type_ids", "._extra_state")
_COMPARED_ROWS = 256  # training moves every row of a head, so a few tell whether it is a copy


class Loader:
    """Loads a whole model onto one device.

    Tensor parallelism overrides how weights are cut (`held`), and streaming where they go (`place_linear`,
    `place_experts`). LoRA finds its targets in `linears`.
    """

    def __init__(self, weights: Weights, ops: Ops, length: int, windows: Sequence[Window]) -> None:
        """`length` is the longest context that will be served, and `windows` has one for each cache group."""
        self.weights = weights
        self.ops = ops
        self.length = length
        self.windows = tuple(windows)
        self.all_reduce: Function = unchanged
        self.linears: list[Linear] = []
        self.attentions: list[tuple[AttentionShape, Attention]] = []
        self.recurrences: list[tuple[RecurrenceSpec, Recurrence]] = []
        # What a row of `kv.py` is made of: for each cache group, and then for a recurrent state.
        self.row_axes: list[list[Axis]] = [[] for _ in range(len(windows) + 1)]
        self.shared_caches: dict[str, Attention] = {}  # those that later layers read, by name
        self._query_scales: dict[Rope, Callable[[Step], Tensor]] = {}
        self._rotaries: dict[tuple[Rope, RotaryShape], Rotary] = {}
        self._declared: set[str] = set()

    def held(self, axis: Axis) -> range:
        """The units of `axis` that this rank holds."""
        return range(axis.count)

    def width(self, axis: Axis) -> int:
        """The number of features in those units."""
        return len(self.held(axis)) * axis.size

    def place_linear(self, matrix: Matrix, bias: Weight | None) -> Function:
        return self._product(matrix, bias)

    def place_experts(self, weights: ExpertWeights | QuantizedExperts, activation: Gating) -> Experts:
        if isinstance(weights, QuantizedExperts):
            return self.ops.quantized_experts(weights, activation)
        return self.ops.experts(weights, activation)

    def layer(self, prefix: str, build: Callable[[], AnyLayer]) -> AnyLayer:
        """Builds a layer, which must declare every tensor that the checkpoint has under `prefix`."""
        check_interrupt()  # a load that was cancelled reads no more
        layer = build()
        self.refuse_undeclared(f"{prefix}.")
        return layer

    def linear(self, prefix: str, site: Site, *, reduce: bool = True) -> Linear:
        """Loads this rank's part of a site, and lists it in `linears`. Without `reduce`, the caller sums the ranks'."""
        order = self._order(list(site.outputs.values()))
        bias = self.bias(prefix, site)[order] if site.bias else None
        product = self.place_linear(take_rows(self.ops.quantize(self.matrix(prefix, site)), order), bias)
        edges = [0, *accumulate(map(self.width, site.outputs.values()))]
        modules = {f"{prefix}.{name}": range(edges[i], edges[i + 1]) for i, name in enumerate(site.outputs)}
        if site.fused:
            modules[f"{prefix}.{site.fused}"] = range(edges[-1])
        all_reduce = self.all_reduce if reduce and site.inputs.split else unchanged
        self.linears.append(Linear(product, all_reduce, self.width(site.inputs), edges[-1], modules, order))
        return self.linears[-1]

    def experts(self, prefix: str, gate_up: Site, down: Site, activation: Gating) -> Experts:
        """They give this rank's term of a sum, which is left to the caller so that others can join it."""
        gate_ups, downs = self._stack(prefix, gate_up), self._stack(prefix, down)
        held = self.held(down.expert_axis)
        biases = tuple(
            np.stack([self.bias(prefix, site, expert).astype(np.float32) for expert in held])
            for site in (gate_up, down)
            if site.bias
        )
        if isinstance(gate_ups, np.ndarray) and isinstance(downs, np.ndarray):
            return self.place_experts(ExpertWeights(gate_ups, downs, held, biases), activation)
        return self.place_experts(QuantizedExperts(list(gate_ups), list(downs), held, biases), activation)

    def embedding(self, name: str, vocab_size: int, hidden_size: int, scale: float = 1.0) -> Embedding:
        matrix = self.vocabulary(name, vocab_size, hidden_size)
        if isinstance(matrix, np.ndarray):
            return self.ops.embedding(matrix, scale)
        return self.ops.quantized_embedding(matrix, scale)

    def output_head(self, name: str, vocab_size: int, hidden_size: int) -> Function:
        matrix = self.vocabulary(name, vocab_size, hidden_size)
        return self.ops.output_head(matrix) if isinstance(matrix, np.ndarray) else self.ops.quantized_linear(matrix)

    def vocabulary(self, name: str, vocab_size: int, hidden_size: int) -> Matrix:
        """This rank's rows of a matrix that has one for each token."""
        return self._read_stored(f"{name}.weight", Axis(vocab_size), Axis(hidden_size))

    def rms_norm(self, name: str, axis: Axis, eps: float, offset: float) -> Function:
        """Normalises each run of features that is as long as `axis`."""
        return self.ops.norm(self.norm_weight(name, axis, offset), eps)

    def norm_weight(self, name: str, axis: Axis, offset: float) -> Weight:
        """The stored weights plus `offset`, in float32."""
        stored: Weight = self.read(f"{name}.weight", axis)[self._order([axis])]
        return stored.astype(np.float32) + np.float32(offset)

    def rotary(self, rope: Rope, shape: RotaryShape) -> Rotary:
        """Layers with equal ropes share one table."""
        if (rope, shape) not in self._rotaries:
            self._rotaries[rope, shape] = self.ops.rotary(rope.table(self.length), shape)
        return self._rotaries[rope, shape]

    def query_scale(self, rope: Rope) -> Callable[[Step], Tensor] | None:
        """A column with each token's factor for its queries. None if it is 1 throughout the context."""
        if rope.query_period is None or self.length <= rope.query_period:
            return None
        if rope not in self._query_scales:
            self._query_scales[rope] = self.ops.lookup(rope.query_scales(self.length), "positions")
        return self._query_scales[rope]

    def attention(self, shape: AttentionShape) -> Attention:
        attention = self.ops.attention(shape)
        self.attentions.append((shape, attention))
        return attention

    def recurrence(self, spec: RecurrenceSpec) -> Recurrence:
        recurrence = self.ops.recurrence(spec)
        self.recurrences.append((spec, recurrence))
        return recurrence

    def matrix(self, prefix: str, site: Site, expert: int = 0) -> Matrix:
        """This rank's part of a site's weights, in the checkpoint's order."""
        return self._join(prefix, site, expert, "weight", site.inputs)

    def bias(self, prefix: str, site: Site, expert: int = 0) -> Weight:
        return dense(self._join(prefix, site, expert, "bias")).copy()

    def read(self, name: str, *axes: Axis) -> Weight:
        """This rank's part of one tensor, which must have the shape that `axes` give."""
        return np.require(dense(self._read_stored(name, *axes)), requirements="W")  # a view of the file is copied

    def read_joined(self, name: str, parts: Sequence[Axis], *axes: Axis) -> Weight:
        """As `read`, for a tensor whose first dimension is `parts`, one after another."""
        return np.concatenate([dense(piece) for piece in self._read_fused(name, list(parts), axes)])

    def declare(self, name: str) -> None:
        """Marks a tensor as known to the model, whether or not this rank reads it."""
        self._declared.add(name)

    def skip_tied_copy(self, name: str, original: str) -> None:
        """Declares a tensor that the config ties to another, and warns if the checkpoint has other values for it."""
        self.declare(name)
        if name not in self.weights:
            return
        shape = self.weights.shape(original)
        if self.weights.shape(name) == shape:
            rows = (slice(0, min(shape[0], _COMPARED_ROWS)),)
            stored, used = (self.weights.read(each, *shape, part=rows).astype(np.float32) for each in (name, original))
            if np.array_equal(stored, used):
                return
        logger.warning("%s differs from %s and is not used; to use it, set tie_word_embeddings false", name, original)

    def refuse_undeclared(self, *prefixes: str, skipping: tuple[str, ...] = ()) -> None:
        """Raises for a tensor under `prefixes` that nothing has declared, since leaving it out would change answers."""
        for name in self.weights.names:
            undeclared = name.startswith(prefixes) and name not in self._declared
            if undeclared and not name.startswith(skipping) and not self._changes_nothing(name):
                raise self.weights.error(name, "is no part of the model that config.json describes")

    def report_widening(self) -> None:
        """Call it once the model is built."""
        ops = self.ops
        if ops.widened_weights:
            wide = ops.widened_weights * np.dtype(ops.weight_dtype).itemsize
            logger.warning(
                "quantized weights are widened to %s here, so %.0f MiB of them take %.0f MiB",
                ops.weight_dtype,
                ops.widened_bytes / 2**20,
                wide / 2**20,
            )

    def _changes_nothing(self, name: str) -> bool:
        if name.endswith(".bias"):  # GPTQ and ModelSlim give zeros to modules that have none
            return not self.weights.read(name, *self.weights.shape(name)).any()
        return name.endswith(_NOT_WEIGHTS) or 0 in self.weights.shape(name)  # as with `n_shared_experts: 0`

    def _product(self, matrix: Matrix, bias: Weight | None) -> Function:
        if isinstance(matrix, np.ndarray):
            return self.ops.linear(matrix, bias)
        return self.ops.quantized_linear(matrix, bias)

    def _read_stored(self, name: str, *axes: Axis) -> Matrix:
        """As `read`, but a quantized matrix stays so."""
        self.declare(name)
        shape = (axis.features for axis in axes)
        return self.weights.matrix(name, *shape, part=tuple(map(self._cut, axes)), view=self.ops.repacks)

    def _cut(self, axis: Axis, offset: int = 0) -> slice:
        held = self.held(axis)
        return slice(offset + held.start * axis.size, offset + held.stop * axis.size)

    def _join(self, prefix: str, site: Site, expert: int, kind: str, *inputs: Axis) -> Matrix:
        """The site's outputs as one tensor, whether or not they are stored so."""
        if site.fused and (fused := _name(prefix, site.fused, expert, kind)) in self.weights:
            pieces = self._read_fused(fused, list(site.outputs.values()), inputs)
        else:
            pieces = [
                self._read_stored(_name(prefix, name, expert, kind), axis, *inputs)
                for name, axis in site.outputs.items()
            ]
        return chain(pieces) if self.ops.repacks and inputs else join(pieces)

    def _read_fused(self, name: str, outputs: list[Axis], inputs: Sequence[Axis]) -> list[Matrix]:
        """This rank's part of each of the outputs, which lie one after another in one tensor."""
        edges = [0, *accumulate(axis.features for axis in outputs)]
        if sum(map(self.width, outputs)) == edges[-1]:  # all of them, so joining pieces would only cost a copy
            return [self._read_stored(name, Axis(edges[-1]), *inputs)]
        self.declare(name)
        shape = (edges[-1], *(axis.features for axis in inputs))
        columns = tuple(map(self._cut, inputs))
        cuts = (self._cut(axis, edge) for axis, edge in zip(outputs, edges, strict=False))
        return [self.weights.matrix(name, *shape, part=(rows, *columns)) for rows in cuts]

    def _stack(self, prefix: str, site: Site) -> Weight | list[Matrix]:
        """The matrices of the experts that this rank holds: `[experts, outputs, inputs]` if all are plain."""
        held = self.held(site.expert_axis)
        for expert in set(range(site.expert_axis.count)).difference(held):
            for module in filter(None, (*site.outputs, site.fused)):
                for kind in ("weight", "bias") if site.bias else ("weight",):
                    self.declare(_name(prefix, module, expert, kind))
        matrices = (self.ops.quantize(self.matrix(prefix, site, expert)) for expert in held)
        first = next(matrices)
        if not isinstance(first, np.ndarray):
            return [first, *matrices]
        # Filled one by one: a layer's experts can take gigabytes, and a list of them would double that.
        stack = np.empty((len(held), *first.shape), first.dtype)
        stack[0] = first
        for place, matrix in enumerate(matrices, 1):
            if not isinstance(matrix, np.ndarray):
                return [*stack[:place], matrix, *matrices]
            if matrix.dtype != stack.dtype:
                stack = stack.astype(np.float32, copy=False)
            stack[place] = matrix
        return stack

    def _order(self, axes: Sequence[Axis]) -> Any:
        """An index that rearranges the features of `axes`, which lie one after another, as each asks."""
        if not any(axis.order or axis.parts for axis in axes):
            return slice(None)
        index: list[int] = []
        for axis in axes:
            units = np.arange(len(index), len(index) + self.width(axis)).reshape(-1, axis.size)
            for part in np.split(units[:, axis.order or slice(None)], list(accumulate(axis.parts[:-1])), axis=1):
                index += part.ravel().tolist()
        return np.array(index)


def _name(prefix: str, module: str, expert: int, kind: str) -> str:
    return f"{prefix}.{module.format(expert)}.{kind}"

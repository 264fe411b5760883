"""The torch ops, with each of the chip's fused operators swapped in once it has passed its check at load."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from torch import Tensor

from ...sampling import Arrays, NumpyArrays
from ..batch import Batch
from ..checkpoint.quantized import Matrix, Quantized, dense, parts, parts_with_biases
from ..errors import StartupError
from ..model import (
    Activation,
    AddNorm,
    Attention,
    AttentionShape,
    Embedding,
    Experts,
    ExpertWeights,
    Function,
    Gating,
    QuantizedExperts,
    Rotary,
    RotaryShape,
    Weight,
)
from ..model.recurrence import DeltaRule, Recurrence, RecurrenceSpec
from ..runtime.recurrence_check import recurrence_agrees
from ..runtime.selfcheck import SelfCheck
from ..torch.ops import TorchEmbedding, TorchOps
from ..torch.packed import side_by_side
from ..torch.partial_attention import AllRanks, PartialAttention, PartialFactory, PortablePartial
from .attention_310p import NzAttention, ScatteredAttention
from .attention_a2 import EncoderAttention, InferAttention
from .attention_options import InferLatent, InferWithSinks
from .attention_partial import InferPartial
from .chips import Chip
from .experts import GroupedExperts, GroupedProduct, plain_product
from .masks import Masks
from .options import AscendOptions
from .packed import linear_method
from .packer import Packer
from .recurrence import DECODING_OPERATOR, PROMPT_OPERATOR, FusedDeltaRule
from .rotary import FusedRotary, rotary_operator
from .sampling import checked_arrays
from .step import AscendStep
from .trial import AttentionTrial
from .vendor import FRACTAL_NZ, Npu

_Kind = type[InferAttention | EncoderAttention | NzAttention | ScatteredAttention]

logger = logging.getLogger(__name__)


class AscendOps(TorchOps):
    def __init__(
        self, npu: Npu, precision: str, vocab_size: int, options: AscendOptions, expert_parallel: bool = False
    ) -> None:
        super().__init__(npu.device, precision)
        self.check = SelfCheck(self, self.weight, lambda tensor: tensor.float().cpu().numpy(), npu.trying)
        self.uncapturable: str | None = None  # a part of the model that no graph can hold
        self._expert_parallel = expert_parallel
        self._npu = npu
        self._api = npu.api
        self._fused = options.fused
        self._fuses_delta_rule = options.fused and precision == "bfloat16" and not options.float32_states
        self._is_310p = npu.chip is Chip.P310
        self.sees_ahead = not self._is_310p  # whose fused cache the portable attention cannot read
        self.block_size = options.block_size
        # A 310P's operators need much workspace, and the vendor's own server leaves them half too.
        self.cache_share = options.cache_share or (0.5 if self._is_310p else 0.9)
        self.arrays: Arrays = NumpyArrays()
        if options.sampler != "host":
            with npu.trying("the sampler", "sampler=host"):
                self.arrays = checked_arrays(self.device, vocab_size)
        self._attentions: dict[AttentionShape, Callable[[AttentionShape], Attention]] = {}
        self._partials: dict[AttentionShape, PartialFactory] = {}
        self._masks = Masks(npu)
        self._packer = Packer(npu)
        self._routing_verdicts: dict[tuple[int, ...], bool] = {}
        self._reported: set[str] = set()

    def free_memory(self) -> int:
        return self._npu.free_memory()

    def prepare(self, batch: Batch) -> AscendStep:
        return AscendStep(batch, self.device)

    def embedding(self, weight: Weight, scale: float) -> Embedding:
        return _Embedding(self.weight(weight), scale, self.resident_product)

    def norm(self, weight: Weight, eps: float) -> Function:
        portable = partial(super().norm, weight, eps)
        size = len(weight)
        if not self._fuses_norm(size):
            return portable()

        def fused() -> Function:
            rms_norm, scale = self._api.npu_rms_norm, self.weight(weight)
            return lambda tensor: rms_norm(tensor.contiguous().view(-1, size), scale, eps)[0].view(tensor.shape)

        return self.check.function("npu_rms_norm", fused, portable, size)

    def add_norm(self, weight: Weight, eps: float) -> AddNorm:
        portable = partial(super().add_norm, weight, eps)
        if not self._fuses_norm(len(weight)):
            return portable()

        def fused() -> AddNorm:
            add_rms_norm, scale = self._api.npu_add_rms_norm, self.weight(weight)

            def add_and_normalise(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
                normalised, _, total = add_rms_norm(left, right, scale, eps)
                return normalised, total

            return add_and_normalise

        return self.check.add_norm("npu_add_rms_norm", fused, portable, len(weight))

    def rotary(self, table: Weight, shape: RotaryShape) -> Rotary:
        portable = partial(super().rotary, table, shape)
        name = rotary_operator(self._npu.chip, table.shape[1])
        if not self._fused or name is None:
            return portable()
        return self.check.rotary(
            name,
            lambda: FusedRotary(self._npu, self.weight(table), shape.head_size),
            portable,
            shape.widths,
            len(table),
        )

    def attention(self, shape: AttentionShape) -> Attention:
        trial = AttentionTrial(self, shape)
        if trial.shape not in self._attentions:
            self._attentions[trial.shape] = self._choose_attention(trial)
        attention = self._attentions[trial.shape](shape)
        if not isinstance(attention, InferAttention | NzAttention):
            self.uncapturable = "portable attention"
        return attention

    def partial_attention(self, shape: AttentionShape) -> PartialAttention:
        self.uncapturable = "context-parallel attention"
        trial = AttentionTrial(self, shape)
        if trial.shape not in self._partials:
            self._partials[trial.shape] = self._choose_partial(trial)
        return self._partials[trial.shape](shape, self.context_share)

    def recurrence(self, spec: RecurrenceSpec) -> Recurrence:
        """These chips have no operator for a convolution or a selective scan."""
        portable = super().recurrence
        if not (self._fuses_delta_rule and isinstance(spec, DeltaRule)):
            return portable(spec)
        chosen: Callable[[Any], Recurrence] = portable
        for name, prompts in ((DECODING_OPERATOR, False), (PROMPT_OPERATOR, True)):
            fused = partial(FusedDeltaRule, npu=self._npu, fuses_prompts=prompts)
            takes = FusedDeltaRule.takes(spec.shape, prompts=prompts)
            if not (takes and recurrence_agrees(self, self.check, name, fused, portable, spec)):
                break
            chosen = fused
        return chosen(spec)

    def float32_linear(self, weight: Weight, bias: Weight | None = None) -> Function:
        """A 310P's matrix unit takes only float16."""
        return (self.exact_linear if self._is_310p else super().float32_linear)(weight, bias)

    def experts(self, weights: ExpertWeights, activation: Gating) -> Experts:
        portable = partial(super().experts, activation=activation)
        count, hidden_size, inner = weights.down.shape

        def fused(weights: ExpertWeights) -> Experts:
            products = [plain_product(self._npu, self.weight(stack)) for stack in (weights.gate_up, weights.down)]
            return self._grouped(products, weights, self.gate(activation, inner))

        if self._fused and self._has("fused experts", GroupedExperts.lacks(self._npu.chip, count, hidden_size)):
            experts = self.check.experts(GroupedExperts.name, fused, portable, weights)
        else:
            experts = portable(weights)
        if not isinstance(experts, GroupedExperts):
            self.uncapturable = "portable experts"
        return experts

    def quantized_linear(self, matrix: Matrix, bias: Weight | None = None) -> Function:
        products = [
            (self._fused and self._packer.linear(self, part, own_bias)) or self.linear(self.widen(part), own_bias)
            for part, own_bias in parts_with_biases(matrix, bias)
        ]
        return lambda tensor: side_by_side([product(tensor) for product in products])

    def quantized_experts(self, weights: QuantizedExperts, activation: Gating) -> Experts:
        """Packed and grouped, or else packed one by one, or else widened."""
        chip, (hidden_size, inner) = self._npu.chip, weights.down[0].shape
        matrices = (part for matrix in (*weights.gate_up, *weights.down) for part in parts(matrix))
        if not (self._fused and any(isinstance(part, Quantized) and linear_method(part, chip) for part in matrices)):
            return self.experts(self.widen_experts(weights), activation)
        routes = not GroupedExperts.lacks(chip, len(weights.held), hidden_size) and self._routes(weights, activation)
        if routes and (products := self._packer.grouped(self, weights.gate_up, weights.down)):
            return self._grouped(products, weights, self.gate(activation, inner))
        self.uncapturable = "experts that the grouped operators do not take"
        return self.packed_experts(weights, activation)

    @property
    def coarsest_precision(self) -> str:
        return self.quantization or ("int8" if self._packer.rounds_activations else self.precision)

    def activate(self, tensor: Tensor, activation: Activation) -> Tensor:
        """torch-npu's own `gelu` is the tanh form, whichever is asked for."""
        return self._exact_gelu(tensor) if activation == "gelu" else super().activate(tensor, activation)

    def gate(self, activation: Gating, width: int) -> Function:
        portable = partial(super().gate, activation, width)
        if not self._fused or activation != "silu" or (self._is_310p and 2 * width % 32):
            return portable()
        api = self._api
        return self.check.function(
            "npu_swiglu", lambda: lambda tensor: api.npu_swiglu(tensor.contiguous()), portable, 2 * width
        )

    def to_float(self, tensor: Tensor) -> Any:
        """For the host, logits are widened after the transfer, which halves it."""
        return tensor.cpu().float().numpy() if self.arrays.shares_host_memory else tensor.float()

    def resident_product(self, matrix: Tensor, bias: Tensor | None = None) -> Function:
        if not (self._fused and self._is_310p) or 1 in matrix.shape:
            return self.product(matrix, bias)
        outputs, inputs = matrix.shape
        return self.check.function(
            "npu_format_cast of weights to NZ",
            lambda: self.product(self._api.npu_format_cast(matrix, FRACTAL_NZ), bias),
            lambda: self.product(matrix, bias),
            inputs,
            outputs,
            bias is not None,
        )

    def _grouped(
        self, products: list[GroupedProduct], weights: ExpertWeights | QuantizedExperts, gate: Function
    ) -> Experts:
        holds_all = not self._expert_parallel and weights.held.start == 0  # the check's trial holds only some
        gate_up, down = products
        biases = [self.weight(stack) for stack in weights.biases]
        return GroupedExperts(self._npu, gate_up, down, gate, weights.held, holds_all, biases)

    def _routes(self, weights: QuantizedExperts, activation: Gating) -> bool:
        """Whether the operators around the grouped products pass their check, which takes two experts widened."""
        shape = weights.down[0].shape
        if shape not in self._routing_verdicts:
            gate_up, down = (np.stack([dense(each) for each in stack[:2]]) for stack in (weights.gate_up, weights.down))
            few = ExpertWeights(gate_up, down, weights.held[:2], tuple(stack[:2] for stack in weights.biases))
            self._routing_verdicts[shape] = isinstance(self.experts(few, activation), GroupedExperts)
        return self._routing_verdicts[shape]

    def _choose_attention(self, trial: AttentionTrial) -> Callable[[AttentionShape], Attention]:
        """The first kind that passes the trial. Even the portable one must."""
        for kind in self._attention_kinds(trial.shape) if self._fused else ():
            create = partial(kind, block_size=self.block_size, dtype=self.dtype, npu=self._npu, masks=self._masks)
            if self.check.agree(kind.name, None, partial(trial.outputs, create), trial.expected, list):
                return create
        portable = super().attention
        self._require("portable attention", trial, portable)
        return portable

    def _choose_partial(self, trial: AttentionTrial) -> PartialFactory:
        """As `_choose_attention`. The trial merges the parts that all the ranks would give."""
        share = self.context_share
        size = self.block_size // share.ranks
        lacking = "any model on a 310P" if self._is_310p else InferPartial.lacks(trial.shape)
        if self._fused and self._has("fused context-parallel attention", lacking):
            fused = partial(InferPartial, block_size=size, dtype=self.dtype, npu=self._npu, masks=self._masks)
            outputs = partial(trial.outputs, partial(AllRanks, fused, share))
            if self.check.agree(InferPartial.name, None, outputs, trial.expected, list):
                return fused
        portable = partial(PortablePartial, block_size=size, device=self.device, dtype=self.dtype)
        self._require("context-parallel attention", trial, partial(AllRanks, portable, share))
        return portable

    def _require(self, name: str, trial: AttentionTrial, create: Callable[[AttentionShape], Attention]) -> None:
        if problem := self.check.problem(name, partial(trial.outputs, create), trial.expected):
            raise StartupError(f"{name} failed its check on this NPU, and has no fallback: {problem}")

    def _attention_kinds(self, shape: AttentionShape) -> list[_Kind]:
        if self._is_310p:
            fused = self._has("fused attention", NzAttention.lacks(shape))
            return [NzAttention, ScatteredAttention] if fused else [ScatteredAttention]
        causal = InferLatent if shape.value_size else InferWithSinks if shape.sink_logits else InferAttention
        kind = causal if shape.causal else EncoderAttention
        return [kind] if self._has("fused attention", kind.lacks(shape)) else []

    def _has(self, what: str, lacking: str | None) -> bool:
        """Whether nothing is lacking. What is gets one warning."""
        if lacking and lacking not in self._reported:
            self._reported.add(lacking)
            logger.warning("this NPU has no %s for %s, so the portable operator runs instead", what, lacking)
        return not lacking

    def _fuses_norm(self, size: int) -> bool:
        return self._fused and not (self._is_310p and size * self.dtype.itemsize < 32)

    @cached_property
    def _exact_gelu(self) -> Function:
        """First used by the steps that measure memory, so its check too is at load."""
        if not self._fused:
            return _gelu_by_erf
        return self.check.function(
            "npu_gelu", lambda: partial(self._api.npu_gelu, approximate="none"), lambda: _gelu_by_erf, 64
        )


def _gelu_by_erf(tensor: Tensor) -> Tensor:
    wide = tensor.float()
    return (wide * 0.5 * (1 + (wide * math.sqrt(0.5)).erf())).to(tensor.dtype)


@dataclass(frozen=True)
class _Embedding(TorchEmbedding):
    table: Tensor
    linear: Callable[[Tensor, None], Function]

    def as_head(self) -> Function:
        """On a 310P this makes an NZ copy, since the lookup needs the plain table."""
        return self.linear(self.table, None)

"""Products with integer weights that stay packed: W8A8, which also rounds the activations, and weight-only."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..checkpoint.quantized import Matrix, Quantized, pack_bits
from ..checkpoint.quantized.signed import Signed, as_signed, signed_bits
from ..model import Function
from .chips import Chip
from .experts import GroupedProduct, grouped_matmul
from .vendor import FRACTAL_NZ, Npu

Method = Literal["static", "dynamic", "weight-only"]

LONGEST_AXIS = 65280  # of a matrix: the last multiple of 256 that the operators take
_STATIC_SCALES = (2**-14, 2**14)  # whose reciprocals float16 holds


def linear_method(matrix: Quantized, chip: Chip) -> Method | None:
    """How `linear_product` would multiply by the matrix, or None if this chip has no operator for it."""
    bits, (outputs, inputs) = signed_bits(matrix), matrix.shape
    if bits is None or inputs > LONGEST_AXIS or outputs == 1:
        return None
    if (rule := matrix.activations) and _is_int8_by_rows(matrix):
        if rule.scale is not None and _STATIC_SCALES[0] < rule.scale < _STATIC_SCALES[1]:
            return "static"
        if chip is not Chip.P310:  # which is documented to take no scale for each token
            return "dynamic"
    if bits == 4 and (chip is Chip.P310 or outputs % 8):
        return None
    return None if _group_size(matrix) % 32 else "weight-only"


def grouped_method(matrices: Sequence[Matrix], chip: Chip) -> Method | None:
    """Likewise for `grouped_product`. One call serves every expert, so their own static scales go unused."""
    first = matrices[0]
    if not isinstance(first, Quantized) or first.input_order is not None or max(first.shape) > LONGEST_AXIS:
        return None
    if not all(isinstance(each, Quantized) and each.layout == first.layout for each in matrices):
        return None
    if first.activations and _is_int8_by_rows(first):
        return "dynamic"
    if chip is Chip.P310 or linear_method(first, chip) is None:
        return None
    size = _group_size(first)
    return "weight-only" if not size or (signed_bits(first) == 4 and first.inputs % size == 0) else None


def linear_product(npu: Npu, matrix: Quantized, method: Method, dtype: torch.dtype) -> Function:
    """For up to `LONGEST_AXIS` outputs."""
    product = {"static": _static, "dynamic": _dynamic, "weight-only": _weight_only}[method](npu, matrix, dtype)
    if matrix.input_order is None:
        return lambda tensor: product(tensor.contiguous())
    order = _upload(npu, matrix.input_order)
    return lambda tensor: product(tensor.index_select(1, order))


def grouped_product(npu: Npu, matrices: Sequence[Quantized], method: Method, dtype: torch.dtype) -> GroupedProduct:
    api, signed, bits = npu.api, list(map(as_signed, matrices)), signed_bits(matrices[0])

    def stack(part: Callable[[Signed], NDArray[Any]]) -> Tensor:
        return _upload(npu, np.stack([part(each) for each in signed]))

    scales = stack(lambda each: _by_groups(each.scales))
    if npu.chip is Chip.P310:
        tiled = api.npu_format_cast(stack(lambda each: each.levels), FRACTAL_NZ)
        return lambda rows, ends: api.npu_quant_grouped_matmul_dequant(rows, tiled, scales, ends, quant_mode="pertoken")
    weights = stack(lambda each: _by_inputs(each.levels, bits))
    if method == "weight-only":
        offsets = stack(lambda each: _by_groups(0 * each.scales if each.zeros is None else -each.zeros))
        options = {"antiquant_scale": [scales.to(dtype)], "antiquant_offset": [offsets.to(dtype)]}
        return lambda rows, sizes: grouped_matmul(npu, rows, weights, sizes, output_dtype=dtype, **options)
    scale = scales.to(dtype) if dtype == torch.bfloat16 else scales

    def multiply(rows: Tensor, sizes: Tensor) -> Tensor:
        levels, by_token = api.npu_dynamic_quant(rows)
        options = {"scale": [scale], "per_token_scale": [by_token]}
        return grouped_matmul(npu, levels, weights, sizes, output_dtype=dtype, **options)

    return multiply


def trial_inputs(matrix: Quantized, method: Method, rows: int) -> NDArray[np.float32]:
    """Activations that `method` rounds to themselves, so that the plain product is its reference."""
    levels = np.random.default_rng(rows).integers(-64, 65, (rows, matrix.inputs)).astype(np.float32)
    if method == "static":
        assert matrix.activations is not None
        scale, zero = matrix.activations
        return (np.clip(levels + zero, -128, 127) - zero) * np.float32(scale)
    levels[:, 0] = 127
    return levels / 2.0 ** (6 + np.arange(rows, dtype=np.float32)[:, None] % 3)


def _static(npu: Npu, matrix: Quantized, dtype: torch.dtype) -> Function:
    """The zero's term is worked out here, since a rank may have only some of the inputs."""
    api, signed, rule = npu.api, as_signed(matrix), matrix.activations
    assert rule is not None
    assert rule.scale is not None
    reciprocal = torch.tensor(1 / rule.scale, dtype=dtype).item()
    factors, zeros = (
        _upload(npu, np.full(matrix.inputs, each, np.float32)).to(dtype) for each in (reciprocal, rule.zero)
    )
    steps = signed.scales[:, 0] / np.float32(reciprocal)
    # For float16 results it takes the bits of each float32 in an int64, and would otherwise convert them in each call.
    scales = _upload(npu, steps.view(np.uint32).astype(np.int64) if dtype == torch.float16 else steps)
    bias = _upload(npu, signed.levels.sum(1, dtype=np.int32) * np.int32(-rule.zero))
    weights = _int8_weights(npu, signed)

    def multiply(tensor: Tensor) -> Any:
        levels = api.npu_quantize(tensor, factors, zeros, torch.qint8, -1, False)
        return api.npu_quant_matmul(levels, weights, scales, bias=bias, output_dtype=dtype)

    return multiply


def _dynamic(npu: Npu, matrix: Quantized, dtype: torch.dtype) -> Function:
    api, signed = npu.api, as_signed(matrix)
    weights, scales = _int8_weights(npu, signed), _upload(npu, signed.scales[:, 0])

    def multiply(tensor: Tensor) -> Any:
        levels, by_token = api.npu_dynamic_quant(tensor)
        return api.npu_quant_matmul(levels, weights, scales, pertoken_scale=by_token, output_dtype=dtype)

    return multiply


def _weight_only(npu: Npu, matrix: Quantized, dtype: torch.dtype) -> Function:
    """Its weights are never NZ, which this operator takes only in a compiled graph."""
    api, signed, bits, size = npu.api, as_signed(matrix), signed_bits(matrix), _group_size(matrix)
    is_transposed = bits == 8 and not size  # as the vendor advises
    weights = _upload(npu, signed.levels).T if is_transposed else _upload(npu, _by_inputs(signed.levels, bits))
    scales = _upload(npu, _by_groups(signed.scales)).to(dtype)
    offsets = None if signed.zeros is None else _upload(npu, _by_groups(-signed.zeros)).to(dtype)
    return lambda tensor: api.npu_weight_quant_batchmatmul(tensor, weights, scales, offsets, antiquant_group_size=size)


def _int8_weights(npu: Npu, signed: Signed) -> Tensor:
    """`[inputs, outputs]`. A 310P needs a transposed view of NZ tiles."""
    levels = _upload(npu, signed.levels)
    weights: Tensor = npu.api.npu_format_cast(levels, FRACTAL_NZ).T if npu.chip is Chip.P310 else levels.T.contiguous()
    return weights


def _by_inputs(levels: NDArray[np.int8], bits: int | None) -> NDArray[Any]:
    """`[inputs, outputs]`. At 4 bits, eight outputs fill an int32 from its low bits."""
    return (
        levels.T
        if bits == 8
        else pack_bits(np.ascontiguousarray(levels.T).view(np.uint8) & np.uint8(15), 4).view(np.int32)
    )


def _by_groups(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """`[groups, outputs]`, or `[outputs]` if each row is one group."""
    return values[:, 0] if values.shape[1] == 1 else values.T


def _is_int8_by_rows(matrix: Quantized) -> bool:
    """With no zeros, which is all that the W8A8 operators take."""
    return matrix.bits == 8 and matrix.table.min() == -128 and matrix.zeros is None and not _group_size(matrix)


def _group_size(matrix: Quantized) -> int:
    """0 for whole rows."""
    return matrix.group_size if matrix.group_size < matrix.inputs else 0


def _upload(npu: Npu, array: NDArray[Any]) -> Tensor:
    return torch.from_numpy(np.array(array, order="C")).to(npu.device)

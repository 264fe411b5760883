"""As `kernels`, for the operators on integer weights. The dtypes that go together are those of op-plugin's tables."""

import torch

from . import kernels
from .kernels import HALVES, dense, marked, need

QINT8 = 12  # the schemas take each dtype as its number
DTYPES = {5: torch.float16, 15: torch.bfloat16}


def _matrix(weight):
    """int8, or int4 with eight outputs to an int32 as `npu_convert_weight_to_int4pack` puts them. In float32."""
    need(weight.is_contiguous() or weight.mT.is_contiguous(), "weights that are contiguous or transposed")
    if weight.dtype == torch.int32:
        need(weight.is_contiguous(), "int4 that is packed along the outputs, in this stand-in")
        weight = ((weight[..., None] << torch.arange(28, -1, -4, dtype=torch.int32)) >> 28).flatten(-2)
    else:
        need(weight.dtype == torch.int8, "int8 or int4 weights")
    need(max(weight.shape[-2:]) <= 65535, "axes of at most 65535")
    return weight.float()


def _antiquant(weight, scale, offset, group_size):
    inputs, outputs = weight.shape
    shape = (-(-inputs // group_size), outputs) if group_size else (outputs,)
    need(scale.shape == shape and (offset is None or offset.shape == shape), f"scales and offsets of {shape}")
    need(offset is None or offset.dtype == scale.dtype, "offsets in the scales' dtype")
    groups = torch.arange(inputs) // group_size if group_size else ...
    return (weight + (0 if offset is None else offset[groups])) * scale[groups]


def npu_quantize(tensor, scales, zero_points, dtype, axis=1, div_mode=True):
    dense(tensor, scales[None], zero_points[None], dims=2)
    need((dtype, axis, div_mode) == (QINT8, -1, False), "qint8 along the last axis, by multiplying")
    need(scales.shape == zero_points.shape == tensor.shape[1:], "a scale and a zero for each feature")
    return (tensor.float() * scales + zero_points).round().clamp(-128, 127).to(torch.int8)


def npu_dynamic_quant(tensor):
    dense(tensor, dims=2)
    scale = tensor.float().abs().amax(1) / 127
    return (tensor / scale[:, None]).nan_to_num().round().to(torch.int8), scale


def npu_quant_matmul(x1, x2, scale, *, pertoken_scale=None, bias=None, output_dtype):
    dense(x1, dims=2, dtypes=[torch.int8])
    need(x2.dtype == torch.int8 and scale.shape == x2.shape[1:], "int8 weights, with a scale for each output")
    need(bias is None or (bias.dtype, bias.shape) == (torch.int32, scale.shape), "an int32 bias, in this stand-in")
    dtype = DTYPES[output_dtype]
    if scale.dtype == torch.int64:
        need(dtype == torch.float16 and pertoken_scale is None, "float16 and no token's scale with an int64 scale")
        scale = (scale.int() & -(2**13)).view(torch.float32)  # the hardware reads 19 of its bits
    need(scale.dtype in (torch.float32, dtype) and scale.dtype != torch.float16, "a float32 or bfloat16 scale")
    result = (x1.double() @ _matrix(x2).double() + (0 if bias is None else bias)) * scale
    if pertoken_scale is not None:
        need((pertoken_scale.dtype, pertoken_scale.shape) == (torch.float32, x1.shape[:1]), "float32 for each token")
        result *= pertoken_scale[:, None]
    return result.to(dtype)


def npu_weight_quant_batchmatmul(x, weight, scale, offset=None, quant_scale=None, quant_offset=None, bias=None, size=0):
    dense(x, dims=2)
    need(quant_scale is quant_offset is bias is None, "no bias and no rounding of results, in this stand-in")
    need(scale.dtype == x.dtype and not marked(weight, "nz"), "scales in the inputs' dtype, and no NZ outside a graph")
    need(size % 32 == 0 and size < x.shape[1], "groups that are a multiple of 32, and shorter than a row")
    return (x.float() @ _antiquant(_matrix(weight), scale, offset, size)).to(x.dtype)


def npu_grouped_matmul(
    x, weight, *, scale=None, per_token_scale=None, antiquant_scale=None, antiquant_offset=None, output_dtype=None,
    **groups,
):  # fmt: skip
    if weight[0].dtype in HALVES:
        need(scale is per_token_scale is antiquant_scale is antiquant_offset is None, "no scales with plain weights")
        return kernels.npu_grouped_matmul(x, weight, **groups)
    (rows,), matrices, dtype = x, _matrix(*weight), DTYPES[output_dtype]
    if rows.dtype == torch.int8:
        (by_output,), (by_token,) = scale, per_token_scale
        need(
            by_output.dtype == (torch.float32 if dtype == torch.float16 else dtype),
            "the scale's dtype for the result's",
        )
        need(weight[0].dtype == torch.int8 and by_output.shape == matrices[:, 0].shape, "int8, and scales by output")
        need((by_token.dtype, by_token.shape) == (torch.float32, rows.shape[:1]), "float32 for each token")
        rows, matrices = rows * by_token[:, None], matrices * by_output[:, None]
    else:
        (scales,), (offsets,) = antiquant_scale, antiquant_offset
        need(scales.dtype == rows.dtype == dtype, "one dtype for inputs, scales and results")
        size, rest = divmod(matrices.shape[1], scales.shape[1]) if scales.ndim == 3 else (0, 0)
        need(not rest and (not size or weight[0].dtype == torch.int32), "groups only for int4, and all of one size")
        matrices = torch.stack([_antiquant(*each, size) for each in zip(matrices, scales, offsets, strict=True)])
    return kernels.npu_grouped_matmul([rows.to(dtype)], [matrices.to(dtype)], **groups)


def npu_quant_grouped_matmul_dequant(x, quantized_weight, weight_scale, group_list, *, quant_mode="pertoken"):
    dense(x, dims=2, dtypes=[torch.float16])
    dense(quantized_weight, dims=3, dtypes=[torch.int8])
    dense(weight_scale, dims=2, dtypes=[torch.float32])
    need(quant_mode == "pertoken" and marked(quantized_weight, "nz"), "a scale for each token, and NZ weights")
    need(weight_scale.shape == quantized_weight.shape[:2], "weights as [groups, outputs, inputs]")
    need(group_list[-1] == len(x), "cumulative groups that cover every row")
    levels, by_token = npu_dynamic_quant(x)
    matrices = (quantized_weight * weight_scale[..., None]).mT.contiguous()
    rows = levels * by_token[:, None]
    return kernels.npu_grouped_matmul(
        [rows.half()], [matrices.half()], group_list=group_list, split_item=2, group_type=0
    )[0]


def quant_matmul_on_310p(x1, x2, scale, *, pertoken_scale=None, **options):
    need(pertoken_scale is None, "no scale for each token on a 310P")
    need(marked(x2, "nz") and x2.T.is_contiguous(), "a transposed view of NZ weights on a 310P")
    return npu_quant_matmul(x1, x2, scale, **options)


def weight_quant_on_310p(x, weight, *options):
    need(weight.dtype == torch.int8, "int8 weights on a 310P")
    return npu_weight_quant_batchmatmul(x, weight, *options)


ON_310P = {"npu_quant_matmul": quant_matmul_on_310p, "npu_weight_quant_batchmatmul": weight_quant_on_310p}

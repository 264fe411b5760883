"""The kernels for packed weights, against `Quantized.dense`."""

import logging
from dataclasses import replace

import gguf
import ml_dtypes
import numpy as np
import pytest

from slotserve.backends.checkpoint.quantized import E2M1, E4M3, Quantized, Runs, Scales, dense, integers, join
from slotserve.backends.cpu.codes import CodesPacker
from slotserve.backends.cpu.codes_check import exact_inputs
from slotserve.backends.cpu.library import Library, built_levels
from slotserve.backends.cpu.ops import KernelOps
from slotserve.backends.cpu.panels import Format, Packer
from slotserve.backends.runtime.synthetic import trial_batch

every_level = pytest.mark.parametrize("level", built_levels())
IQ4 = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32)
F16, BF16, FP8, E8M0 = np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu
ROW = 10**6
KINDS = {  # the table, the group, the type of its scales, and what else it has
    "Q4_0": (integers(4, 8), 32, F16, {}),
    "Q5_0": (integers(5, 16), 32, F16, {}),
    "Q5_1": (integers(5), 32, F16, {"offsets": F16}),
    "Q8_0": (integers(8, None), 32, F16, {}),
    "Q4_K": (integers(4), 32, np.uint8, {"coarse": 256, "offsets": np.uint8}),
    "Q6_K": (integers(6, 32), 16, np.int8, {"coarse": 256}),
    "IQ4_XS": (IQ4, 32, np.int8, {"coarse": 256}),
    "MXFP4": (E2M1, 32, E8M0, {}),
    "NVFP4": (E2M1, 16, FP8, {"coarse": ROW, "divide": True}),
    "AWQ": (integers(4), 128, F16, {"zeros": (0, 16)}),
    "GPTQ": (integers(4), 128, BF16, {"zeros": (8, 9), "order": True}),
    "W8A16": (integers(8), 48, np.float32, {"zeros": (1, 257)}),
    "W8A8": (integers(8, None), ROW, BF16, {}),
    "6 bits in 64": (integers(6), 64, F16, {}),
    "5 bits in 16": (integers(5), 16, F16, {"zeros": (-3, 9)}),
    "FP8": (E4M3, 128, np.float32, {}),
    "FP8 in 16": (E4M3, 16, E8M0, {}),
}


def random_matrix(kind, outputs, inputs, seed=0):
    table, group, dtype, more = KINDS[kind]
    rng = np.random.default_rng(seed)

    def runs(length, dtype, low=1, high=60):
        length = min(length, inputs)
        values = rng.uniform(-high if dtype is np.int8 else low, high, (outputs, -(-inputs // length)))
        return Runs(values.astype(np.float32).astype(dtype), length)

    def scales(dtype):
        coarse = runs(more["coarse"], F16, 0.1, 1) if "coarse" in more else None
        return Scales(runs(group, dtype), coarse, more.get("divide", False))

    return Quantized.from_codes(
        rng.choice(np.flatnonzero(np.isfinite(table)), (outputs, inputs)).astype(np.uint8),
        table,
        scales(dtype),
        zeros=runs(group, np.int16, *more["zeros"]) if "zeros" in more else None,
        offsets=scales(more["offsets"]) if "offsets" in more else None,
        input_order=rng.permutation(inputs).astype(np.int32) if "order" in more else None,
    )


def kernel_ops(level, threads=2, **options):
    library = Library(level, threads)
    return KernelOps(library, Packer(library, None), Format.FLOAT32, "float32", **options)


def apply(ops, function, rows):
    with ops.recording(None, len(rows)) as program:
        given = program.matrix(np.array([len(rows)]), rows.shape[1])
        result = function(given)
    given.values()[:] = rows
    program.run()
    return result.values().copy()


def assert_near(result, expected, share=2e-5):
    np.testing.assert_allclose(result, expected, rtol=0, atol=share * np.abs(expected).max())


@every_level
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_stays_packed_and_equals_its_dense_matrix(level, kind):
    ops = kernel_ops(level)
    for outputs, inputs in [(64, 512), (45, 331), (3, 7)]:
        matrix, bias = random_matrix(kind, outputs, inputs), np.arange(outputs, dtype=np.float32) * 100
        rows = exact_inputs(7, inputs, matrix.input_order) / 16
        assert_near(apply(ops, ops.quantized_linear(matrix, bias), rows), rows @ matrix.dense().T + bias)

        embedding, batch = ops.quantized_embedding(matrix, 2.0), trial_batch([(0, outputs)], ops.block_size)
        batch.tokens[:] = np.arange(outputs)[::-1]
        with ops.recording(None, outputs) as program:
            embedded = embedding(ops.prepare(batch))
        program.run()
        assert_near(embedded.values(), 2 * matrix.dense()[::-1], 1e-6)
        assert_near(apply(ops, embedding.as_head(), rows), rows @ matrix.dense().T)
    assert ops.widened_weights == 0
    assert ops.precision == ("float32" if "FP8" in kind else "int8")


@every_level
@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K", "Q8_0", "GPTQ", "FP8"])
def test_no_count_of_rows_outputs_or_threads_changes_a_bit(level, kind):
    rng = np.random.default_rng(0)
    matrix, rows = random_matrix(kind, 100, 300), rng.standard_normal((140, 300), np.float32)
    ops = kernel_ops(level, 1)
    whole = apply(ops, ops.quantized_linear(matrix), rows)
    assert np.linalg.norm(whole - rows @ matrix.dense().T) / np.linalg.norm(whole) < 0.01
    for count in (1, 2, 3, 4, 5, 7, 64, 65, 131):
        outputs, ops = int(rng.integers(1, 100)), kernel_ops(level, int(rng.integers(1, 5)))
        part = apply(ops, ops.quantized_linear(matrix.rows(slice(outputs))), rows[-count:])
        np.testing.assert_array_equal(part, whole[-count:, :outputs])


@every_level
@pytest.mark.parametrize("table", [integers(4), integers(5), integers(6), integers(8), IQ4], ids=len)
def test_sums_cannot_overflow_and_a_bad_row_harms_no_other(level, table):
    """The highest code meets equal inputs, which round up, and inputs that are all in one of each pair."""
    codes = np.full((1, 64), len(table) - 1, np.uint8)
    matrix = Quantized.from_codes(codes, table, Scales(Runs(np.ones((1, 1), np.float32), 64)))
    pairs = [(1, 1), (-1, -1), (1, 0), (0, -1), (1, -1), (1e-30, 0), (0, 0), (np.nan, 1), (1, np.inf)]
    rows, ops = np.tile(np.array(pairs, np.float32), 32), kernel_ops(level)
    result = apply(ops, ops.quantized_linear(matrix), rows)
    np.testing.assert_allclose(result[:-2], rows[:-2] @ matrix.dense().T, rtol=0.01, atol=1e-6)
    assert np.isnan(result[-2:]).all()


@every_level
def test_parts_in_several_formats_lie_side_by_side(level):
    plain = np.random.default_rng(0).standard_normal((5, 96), np.float32) * 100
    matrix = join([random_matrix("Q4_K", 37, 96), plain, random_matrix("Q6_K", 22, 96)])
    rows, bias, ops = exact_inputs(6, 96, None), np.arange(64, dtype=np.float32) * 1000, kernel_ops(level)
    assert_near(apply(ops, ops.quantized_linear(matrix, bias), rows), rows @ dense(matrix).T + bias)
    assert ops.widened_weights == 0


@pytest.mark.parametrize("kind", KINDS)
def test_memory_stays_near_the_packed_size(kind):
    library, matrix = Library(built_levels()[0], 1), random_matrix(kind, 512, 1024)
    codes = CodesPacker(library, Packer(library, None)).pack(matrix)
    runs = [field.data for field in codes if isinstance(field, tuple) and field.data is not None]
    assert codes.planes.nbytes + sum(data.nbytes for data in runs) < (1.13 if kind == "NVFP4" else 1.07) * matrix.nbytes


def test_what_no_kernel_takes_is_widened():
    matrix, ops = random_matrix("Q4_0", 9, 64), kernel_ops(built_levels()[0])
    rows = np.random.default_rng(0).standard_normal((3, 64), np.float32)
    in_eights = Scales(Runs(matrix.scales.fine.values.repeat(4, axis=1), 8))
    for odd in (replace(matrix, table=np.sqrt(integers(4))), replace(matrix, scales=in_eights)):
        assert_near(apply(ops, ops.quantized_linear(odd), rows), rows @ odd.dense().T)
    assert (ops.widened_weights, ops.precision) == (2 * 9 * 64, "float32")


@pytest.mark.parametrize("kernel", ["codes_matmul", "embed_codes"])
def test_a_kernel_that_is_wrong_is_not_used(monkeypatch, caplog, kernel):
    matrix, ops = random_matrix("Q4_0", 9, 64), kernel_ops(built_levels()[0])
    encode = ops.library.encode

    def misread(name, *arguments):
        wrong = [
            each._replace(plane_bytes=0) if name == kernel and hasattr(each, "coding") else each for each in arguments
        ]
        return encode(name, *wrong)

    monkeypatch.setattr(ops.library, "encode", misread)
    rows = np.random.default_rng(0).standard_normal((3, 64), np.float32)
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            assert_near(apply(ops, ops.quantized_linear(matrix), rows), rows @ matrix.dense().T)
    assert caplog.text.count("4-bit weights in groups of 32 failed its check") == 1


@every_level
def test_int4_is_nearer_to_the_weights_than_q4_0(level):
    weight = np.random.default_rng(0).standard_t(6, (45, 128)).astype(np.float32) / 50
    weight[3] = 0
    ops = kernel_ops(level, int4=True)
    ours = apply(ops, ops.linear(weight), np.eye(128, dtype=np.float32)).T
    theirs = gguf.dequantize(gguf.quantize(weight, gguf.GGMLQuantizationType.Q4_0), gguf.GGMLQuantizationType.Q4_0)
    assert max(len(set(group)) for group in ours.reshape(-1, 32)) <= 16
    assert not ours[3].any()
    assert np.linalg.norm(ours - weight) < np.linalg.norm(theirs - weight)
    weighted = [
        (np.abs(weight) * (rounded - weight) ** 2).sum() for rounded in (ours, theirs)
    ]  # what the search lowers
    assert weighted[0] < 0.9 * weighted[1]


def test_int4_leaves_heads_to_the_packer():
    weight = np.random.default_rng(0).standard_normal((45, 70), np.float32)
    ops = kernel_ops(built_levels()[0], int4=True)
    rows = np.eye(70, dtype=np.float32)
    np.testing.assert_array_equal(apply(ops, ops.output_head(weight), rows).T, weight)
    assert 0.03 < np.linalg.norm(apply(ops, ops.linear(weight), rows).T - weight) / np.linalg.norm(weight) < 0.09

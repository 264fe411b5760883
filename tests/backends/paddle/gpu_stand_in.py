"""A GPU on Paddle's CPU build: the flash operator, the half-precision kernels it lacks, and CUDA's queries."""

import inspect
import sys
from itertools import pairwise

import numpy as np
import paddle
from paddle.nn import functional

FLASH_MODULE = sys.modules["paddle.nn.functional.flash_attention"]
SIGNATURE = inspect.signature(FLASH_MODULE.flash_attn_unpadded)
HALVES = (paddle.float16, paddle.bfloat16)
MIB = 2**20


class Flash:
    """Takes the real signature, holds its arguments to what the CUDA kernel assumes, and computes in NumPy."""

    def __init__(self, alignment):
        self.alignment, self.calls = alignment, []

    def __call__(self, *arguments, **keywords):
        bound = SIGNATURE.bind(*arguments, **keywords)
        bound.apply_defaults()
        return self.run(**bound.arguments), None

    def run(self, query, key, value, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, scale, causal, **rest):
        assert (rest["dropout"], rest["return_softmax"], rest["training"]) == (0, False, False)
        assert query.dtype == key.dtype == value.dtype
        assert query.dtype in HALVES
        assert all(tensor.is_contiguous() for tensor in (query, key, value))
        assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == paddle.int32
        assert [type(each) for each in (max_seqlen_q, max_seqlen_k, scale, causal)] == [int, int, float, bool]
        (tokens, heads, size), (context, kv_heads, key_size) = query.shape, key.shape
        assert key.shape == value.shape
        assert (key_size, size % 8, heads % kv_heads) == (size, 0, 0)
        assert size <= 256
        query_starts, key_starts = cu_seqlens_q.numpy(), cu_seqlens_k.numpy()
        assert (query_starts[0], query_starts[-1], key_starts[0], key_starts[-1]) == (0, tokens, 0, context)
        assert (np.diff(query_starts).max(), np.diff(key_starts).max()) == (max_seqlen_q, max_seqlen_k)

        q, k, v = (tensor.astype("float32").numpy() for tensor in (query, key, value))
        k, v = (np.repeat(each, heads // kv_heads, axis=1) for each in (k, v))
        output = np.empty_like(q)
        for (q0, q1), (k0, k1) in zip(pairwise(query_starts), pairwise(key_starts), strict=True):
            scores = np.einsum("qhd,khd->hqk", q[q0:q1], k[k0:k1]) * scale
            if causal:
                diagonal = {"top-left": 0, "bottom-right": (k1 - k0) - (q1 - q0)}[self.alignment]
                scores[:, ~np.tri(q1 - q0, k1 - k0, diagonal, bool)] = -np.inf
            weights = np.exp(scores - scores.max(axis=2, keepdims=True))
            output[q0:q1] = np.einsum("hqk,khd->qhd", weights / weights.sum(axis=2, keepdims=True), v[k0:k1])
            self.calls.append("decode" if q1 - q0 == 1 else "start" if q1 - q0 == k1 - k0 else "continuation")
        return paddle.to_tensor(output).astype(query.dtype)


class StandInGpu:
    """Two GPUs. The peak is the largest product made since the last reset, so it grows with the work profiled."""

    def __init__(self, monkeypatch):
        self.capability, self.free, self.fault = (9, 0), 64 * MIB, None
        self.flash, self.place, self.largest_product = Flash("top-left"), None, 0
        self._before_product = None
        core, cuda = paddle.base.core, paddle.device.cuda
        replacements = [
            (paddle, "is_compiled_with_cuda", lambda: True),
            (paddle, "set_device", lambda device: setattr(self, "place", device)),
            (paddle.device, "synchronize", self._synchronize),
            (cuda, "device_count", lambda: 2),
            (cuda, "get_device_capability", lambda device: self._about(device, self.capability)),
            (cuda, "memory_reserved", lambda device: self._about(device, 5 * MIB)),
            (cuda, "max_memory_reserved", lambda device: self._about(device, 5 * MIB + self.largest_product)),
            (
                cuda,
                "reset_max_memory_reserved",
                lambda device: setattr(self, "largest_product", self._about(device, 0)),
            ),
            (FLASH_MODULE, "flash_attn_unpadded", self.flash),
            (paddle, "matmul", self._watched(_widened(paddle.matmul))),
            (paddle.Tensor, "scatter_", _scatter(paddle.Tensor.scatter_)),
        ]
        lacking = {paddle: ["gather"], paddle.Tensor: ["__add__", "__mul__"], functional: ["silu", "gelu"]}
        replacements += [(owner, name, _widened(getattr(owner, name))) for owner in lacking for name in lacking[owner]]
        for replacement in replacements:
            monkeypatch.setattr(*replacement)
        # Only the GPU build has these two.
        monkeypatch.setattr(core, "gpu_memory_available", lambda: self.free, raising=False)
        monkeypatch.setattr(core, "set_cublas_switch", lambda on: setattr(self, "tf32", on), raising=False)

    def fail_next_product(self, error, *, for_good=False):
        def fail():
            self._before_product, self.fault = None, error if for_good else None
            raise error

        self._before_product = fail

    def _about(self, device, answer):
        assert f"gpu:{device}" == self.place
        return answer

    def _synchronize(self, device):
        assert device == self.place
        if self.fault:
            raise self.fault

    def _watched(self, matmul):
        def watched(*arguments, **keywords):
            if self._before_product:
                self._before_product()
            product = matmul(*arguments, **keywords)
            self.largest_product = max(self.largest_product, int(product.size) * product.element_size())
            return product

        return watched


def _widened(function):
    """Computes in float32 and rounds, as a half-precision kernel does. Like one, it takes no mix of float types."""

    def call(*arguments, **keywords):
        floats = {each.dtype for each in arguments if paddle.is_tensor(each) and each.is_floating_point()}
        if not floats.intersection(HALVES):
            return function(*arguments, **keywords)
        (dtype,) = floats
        wide = [each.astype("float32") if getattr(each, "dtype", None) == dtype else each for each in arguments]
        return function(*wide, **keywords).astype(dtype)

    return call


def _scatter(scatter_):
    def call(target, index, updates):
        paddle.assign(_widened(scatter_)(target, index, updates), target)

    return call

"""The cpu backend with a fault of the kind that a kernel has, behind a claim of low precision."""

from dataclasses import replace

import numpy as np

from slotserve.backends.checkpoint.quantized import dense
from slotserve.backends.cpu import CpuBackend


class Faulty(CpuBackend):
    def __init__(self, plant, precision):
        super().__init__()
        self.plant, self.precision = plant, precision

    def create_ops(self, config, architecture):
        ops = super().create_ops(replace(config, quantization=None), architecture)
        ops.precision = self.precision
        self.plant(ops)
        return ops


def wrong_scale(factor):
    def plant(ops):
        attention = ops.attention
        ops.attention = lambda shape: attention(replace(shape, scale=shape.scale * factor))

    return plant


def wrong_rope(factor, first=0):
    """From position `first` on, angles are too large by `factor`."""

    def plant(ops):
        rotary = ops.rotary

        def stretched(table, shape):
            cos, sin = np.split(table, 2, axis=1)
            angles = np.arange(len(table))[:, None] * np.arctan2(sin[1], cos[1]) * factor
            wrong = np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)
            return rotary(np.vstack([table[:first], wrong[first:]]), shape)

        ops.rotary = stretched

    return plant


def quantizer(bits, group=None):
    """Each row of each matrix, or each `group` of its weights, has one scale."""

    def rounded(matrix):
        groups = dense(matrix).astype(np.float32).reshape(-1, group or matrix.shape[1])
        step = np.abs(groups).max(axis=1, keepdims=True) / (2 ** (bits - 1) - 1)
        return (np.round(groups / step) * step).reshape(matrix.shape)

    def plant(ops):
        linear, head = ops.quantized_linear, ops.output_head  # on cpu, `linear` calls the first
        ops.quantized_linear = lambda matrix, bias=None: linear(rounded(matrix), bias)
        ops.output_head = lambda weight: head(rounded(weight))

    return plant

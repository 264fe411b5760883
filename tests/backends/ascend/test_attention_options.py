"""Learned sinks and latent attention through the fused operators, eagerly and in graphs."""

import numpy as np
import pytest
import torch

from slotserve.backends.ascend import AscendOptions
from slotserve.backends.ascend.attention_options import InferLatent, InferWithSinks
from slotserve.backends.ascend.capture import GraphStep
from slotserve.backends.ascend.ops import AscendOps
from slotserve.backends.ascend.vendor import open_npu
from slotserve.backends.model import AttentionShape
from slotserve.backends.model.reference import NumpyOps
from slotserve.backends.runtime.synthetic import trial_batch


@pytest.mark.parametrize(
    ("kind", "layers"),
    [
        (InferLatent, [{"head_size": 576, "value_size": 512}]),  # three heads are padded to four
        (InferWithSinks, [{"head_size": 64, "sink_logits": logits} for logits in ((3, 0, -1), (-2, 4, 1))]),
    ],
)
def test_each_layer_keeps_its_own_tensors_in_a_graph(npu, kind, layers, fallbacks, monkeypatch):
    monkeypatch.setattr("slotserve.backends.ascend.trial.MASK_SIDE", 128)  # wide heads make the real trial slow
    device = open_npu(0)
    ops = AscendOps(device, "float16", 64, AscendOptions(sampler="host"))
    shapes = [AttentionShape(heads=3, kv_heads=1, scale=0.1, window=None, group=0, **each) for each in layers]
    ours, theirs = ([made.attention(shape) for shape in shapes] for made in (ops, NumpyOps(ops.block_size)))
    assert {type(attention) for attention in ours} == {kind}
    assert fallbacks() == []
    for attention in ours + theirs:
        attention.allocate(4)
    widths = [heads * shapes[0].head_size for heads in (3, 1, 1)]
    inputs = torch.zeros(2, sum(widths), dtype=torch.float16)
    outputs = torch.zeros(len(shapes), 2, 3 * shapes[0].output_size)

    def run(step):
        for output, attention in zip(outputs, ours, strict=True):
            output.copy_(attention(*ops.split(inputs, widths), step))

    api, graph = device.api.npu, GraphStep(trial_batch([(0, 1)] * 2, ops.block_size), device, [])
    graph.capture(run, api.Stream(device.device), api.graph_pool_handle())
    for position in range(3):
        batch = trial_batch([(position, 1)] * 2, ops.block_size)
        inputs.copy_(ops.check.random(2, sum(widths), seed=position))
        graph.replay(batch, torch.zeros(2, dtype=torch.int64), api.Stream(device.device))
        expected = [each(*NumpyOps().split(inputs.float().numpy(), widths), batch) for each in theirs]
        np.testing.assert_allclose(outputs.cpu().numpy(), expected, atol=1e-2)

"""Backends whose followers run on the stand-in for CUDA, with gloo in the place of NCCL."""

import pytest

from slotserve.backends.torch import TorchBackend

from ..stand_in import StandInCuda, interpret_triton, skip_kernel_checks


class StandInRanks(TorchBackend):
    def open_device(self, config, rank):
        if rank.rank:  # the test has installed rank 0's
            interpret_triton(pytest.MonkeyPatch())
            skip_kernel_checks(pytest.MonkeyPatch())
            self.cuda = StandInCuda(pytest.MonkeyPatch())
        super().open_device(config, rank)


class SpoiltRank(StandInRanks):
    """On rank 1 alone, a graph with prompts cannot be captured."""

    def create_runner(self, model, max_tokens, max_logit_rows):
        def layer(residual, context):
            if self.cuda.capturing and len(context.step.tiles(*model.attentions[0][1].tile_sizes).long):
                residual.pending.sum().item()
            return residual

        if model.layout.rank == 1:
            model.layers.append(layer)
        return super().create_runner(model, max_tokens, max_logit_rows)


class DriftingRank(StandInRanks):
    """On rank 1 alone, graphs give wrong values."""

    def create_runner(self, model, max_tokens, max_logit_rows):
        def layer(residual, context):
            return residual._replace(pending=residual.pending * 2) if self.cuda.capturing else residual

        if model.layout.rank == 1:
            model.layers.append(layer)
        return super().create_runner(model, max_tokens, max_logit_rows)


class UncapturableRank(StandInRanks):
    """As if a kernel had failed its check on rank 1 alone."""

    def create_runner(self, model, max_tokens, max_logit_rows):
        if model.layout.rank == 1:
            model.ops.graph_obstacle = "it is planted"
        return super().create_runner(model, max_tokens, max_logit_rows)

"""The CPU backend, made to behave as a device with memory of its own. Its results stay exact to the bit."""

from dataclasses import replace

from slotserve.backends import PENDING
from slotserve.backends.cpu import CpuBackend
from slotserve.sampling import NumpyArrays


class DeviceCopy(NumpyArrays):
    shares_host_memory = False

    def upload(self, array):
        return array.copy()


class RunningAhead(CpuBackend):
    """Keeps two steps in flight, and counts the tokens that its passes take from the device."""

    honours = CpuBackend.honours | {"async_scheduling"}
    pending = 0

    def runs_ahead(self):
        return True

    def create_arrays(self, ops):
        return DeviceCopy()

    def create_runner(self, model, max_tokens, max_logit_rows):
        runner = super().create_runner(model, max_tokens, max_logit_rows)
        forward = runner.forward

        def from_the_device(batch):
            if batch.device_tokens is not None:
                self.pending += int((batch.tokens == PENDING).sum())
                batch = replace(batch, tokens=batch.device_tokens.astype(batch.tokens.dtype))
            return forward(batch)

        runner.forward = from_the_device
        return runner

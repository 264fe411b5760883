from slotserve.backends.checkpoint import open_weights
from slotserve.backends.model import Decoder
from slotserve.backends.model.families import read_architecture
from slotserve.backends.torch import TorchBackend
from slotserve.backends.torch.options import TorchOptions


def backend(device="cpu", **options):
    return TorchBackend(TorchOptions(device=device, **options))


def load_decoder(folder, ops, length):
    with open_weights(folder) as weights:
        return Decoder(read_architecture(folder), weights, ops, length)


def triton_ops(folder, device, precision="float32", processors=2):
    from slotserve.backends.torch.cuda.ops import TritonOps

    return TritonOps(device, precision, read_architecture(folder), processors)


def download(tensor):
    return tensor.float().cpu().numpy()

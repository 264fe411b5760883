from slotserve.backends.checkpoint import open_weights
from slotserve.backends.model import Loader
from slotserve.backends.model.families import read_architecture
from slotserve.backends.torch import TorchBackend
from slotserve.backends.torch.options import TorchOptions


def backend(device="cpu", **options):
    return TorchBackend(TorchOptions(device=device, **options))


def load_decoder(folder, ops, length):
    architecture = read_architecture(folder)
    with open_weights(folder) as weights:
        return architecture.build(Loader(weights, ops, length, architecture.windows))


def triton_ops(device, precision="float32", processors=2):
    from slotserve.backends.torch.cuda.ops import TritonOps

    return TritonOps(device, precision, processors)


def download(tensor):
    return tensor.float().cpu().numpy()

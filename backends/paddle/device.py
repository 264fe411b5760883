"""What differs between the CPU and a GPU: dtypes, memory and faults."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import paddle
from paddle import Tensor

from ..errors import StartupError
from ..machine import host
from ..runtime.precision import ALL_DTYPES, WITHOUT_BFLOAT16
from .install import INSTALL_GPU, cause_of

logger = logging.getLogger(__name__)


class Device(ABC):
    name: str
    cache_share: float
    dtypes: tuple[str, ...]  # what it can compute in, best first

    @abstractmethod
    def free_memory(self) -> int: ...

    @abstractmethod
    def new_cache(self, shape: Sequence[int], precision: str) -> Tensor: ...

    def has_flash_attention(self, precision: str) -> bool:
        return False

    def fault(self) -> str | None:
        """Why the device can do no more work, if so."""
        return None


class Cpu(Device):
    name = "cpu"
    cache_share = 0.5
    dtypes = ("float32",)  # Paddle has no 16-bit matrix product there

    def free_memory(self) -> int:
        return host.free_memory()

    def new_cache(self, shape: Sequence[int], precision: str) -> Tensor:
        return paddle.empty(shape, precision)  # a page takes memory only once it is written


class Gpu(Device):
    cache_share = 0.9

    def __init__(self, index: int) -> None:
        self.name = f"gpu:{index}"
        self.index = index
        self.capability: tuple[int, int] = paddle.device.cuda.get_device_capability(index)
        self.dtypes = ALL_DTYPES if self.capability >= (8, 0) else WITHOUT_BFLOAT16

    def free_memory(self) -> int:
        paddle.device.cuda.empty_cache()
        return int(paddle.base.core.gpu_memory_available())

    def new_cache(self, shape: Sequence[int], precision: str) -> Tensor:
        return paddle.zeros(shape, precision)  # the profiling step reads entries that nothing wrote

    def has_flash_attention(self, precision: str) -> bool:
        return self.capability >= (8, 0) and precision != "float32"

    def fault(self) -> str | None:
        try:
            paddle.device.synchronize(self.name)  # once a kernel has faulted, every wait fails
        except Exception as error:
            return cause_of(error)
        return None

    def peak_memory(self, work: Callable[[], None]) -> int:
        """The most that `work` takes from the driver at once, the allocator's waste included."""
        cuda = paddle.device.cuda
        cuda.empty_cache()
        cuda.reset_max_memory_reserved(self.index)
        before = cuda.memory_reserved(self.index)
        work()
        paddle.device.synchronize(self.name)
        return int(cuda.max_memory_reserved(self.index) - before)


def open_device(name: str, threads: int) -> Device:
    """Opens a device, and makes it the place of every new tensor. Call this on the thread that will use it."""
    paddle.base.core.set_num_threads(threads)
    gpus = paddle.device.cuda.device_count() if paddle.is_compiled_with_cuda() else 0
    if name == "cpu" or (name == "auto" and not gpus):
        if name == "auto" and paddle.is_compiled_with_cuda():
            logger.warning("Paddle sees no GPU, so it runs on the CPU; check the driver and CUDA_VISIBLE_DEVICES")
        paddle.set_device("cpu")
        return Cpu()
    if not paddle.is_compiled_with_cuda():
        raise StartupError(f"device {name!r} needs Paddle's GPU build; uninstall paddlepaddle and {INSTALL_GPU}")
    index = int(name.partition(":")[2] or 0)
    if index >= gpus:
        raise StartupError(
            f"there is no device {name!r}: Paddle sees {gpus}; check the driver and CUDA_VISIBLE_DEVICES"
        )
    paddle.set_flags({"FLAGS_selected_gpus": str(index)})  # or `empty_cache` opens a context on every GPU
    paddle.set_device(f"gpu:{index}")
    paddle.base.core.set_cublas_switch(False)  # float32 is not to be rounded to TF32
    return Gpu(index)

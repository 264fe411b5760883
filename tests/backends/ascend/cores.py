"""Which of the sampler's operators CANN 9.1 runs on the AI CPU, and not on the vector cores.

The rules restate the `op_api` sources of CANN's ops-math and ops-nn, for the chips that the backend serves.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

SHIFTS = {"__rshift__", "__lshift__", "bitwise_right_shift", "bitwise_left_shift"}
LOGIC = {"bitwise_and", "bitwise_xor", "bitwise_or"}


def on_the_ai_cpu(name, args, result, is_310p):
    first = args[0] if args else None
    if name in SHIFTS:
        return True
    if name in LOGIC:
        return is_310p and result.dtype == torch.int64
    if name == "floor_divide":
        return result.dtype == torch.int64
    if name == "_to_copy":
        return is_310p and {first.dtype, result.dtype} == {torch.int64, torch.float32}
    if name == "index":
        return len({index.shape for index in args[1] if index is not None}) > 1
    if name == "gather":  # a row too long for the core's buffer, in a large tensor, with many indices
        too_long = first.shape[1] * first.element_size() >= 254 * 1024
        return is_310p and too_long and first.nbytes > 3000 * 1024 and args[2].numel() > 2000
    if name in ("scatter_", "scatter_add_"):
        return is_310p and (first.shape[1] >= 48_000 or len(first) < 3)
    if name == "index_copy_":
        return first.dtype not in (torch.float32, torch.float16, torch.int32, *([] if is_310p else [torch.int64]))
    if name == "index_add_":  # not documented for a 310P at all, nor used there by the vendor
        return is_310p or first.dtype not in (torch.float32, torch.float16, torch.int32)
    if name == "put_":
        return first.dtype not in (torch.float32, torch.float16, *([] if is_310p else [torch.int32, torch.int64]))
    if name == "index_put_":
        count, tail = args[1][0].numel(), first.shape[len(args[1]) :].numel()
        if not is_310p and first.dtype != torch.int64:
            return False
        return count > 100 or tail > 128 or 70 < tail <= 100 or (tail <= 100 and first.numel() > 5_400_000)
    return False


class Cores(TorchDispatchMode):
    """While entered, it gathers in `slow` the operators that `chip` would run on its AI CPU."""

    def __init__(self, chip):
        super().__init__()
        self.chip = chip
        self.slow = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        name = operator.overloadpacket.__name__
        if on_the_ai_cpu(name, args, result, self.chip == "310P"):
            self.slow.add(name)
        return result

"""Lists the packages, and builds the CPU kernels once for each instruction level."""

import platform
from copy import copy
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

KERNELS = Path("backends/cpu/kernels")
# Only explicit multiply-adds fuse. Otherwise the compiler could round a row differently in each tile shape.
FLAGS = [
    "-O3",
    "-g0",
    "-std=gnu11",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fwrapv",
    "-fvisibility=hidden",
    "-pthread",
]
LEVELS: dict[str, list[str]] = {"portable": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    LEVELS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    LEVELS["avx512"] = [*LEVELS["avx2"], "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
    LEVELS["avx512vnni"] = [*LEVELS["avx512"], "-mavx512vnni", "-mavx512bf16"]  # bf16 runs only where it is present
elif platform.machine().lower() == "aarch64":
    LEVELS["dotprod"] = ["-march=armv8.2-a+dotprod"]


class BuildLevelsAtOnce(build_ext):
    """Builds the levels in parallel. They share their sources, so each needs its own folder of object files."""

    def build_extensions(self) -> None:
        self.parallel = len(self.extensions)
        super().build_extensions()

    def build_extension(self, extension: Extension) -> None:
        own = copy(self)  # the folder is an attribute of the command, which the threads share
        own.build_temp = str(Path(self.build_temp, extension.name))
        build_ext.build_extension(own, extension)


setup(
    packages=[
        f"slotserve.{name}"
        for top in ("server", "backends", "sampling")
        for name in (top, *(f"{top}.{below}" for below in find_packages(top)))
    ],
    ext_modules=[
        Extension(
            f"slotserve.backends.cpu._{level}",
            sources=sorted(map(str, KERNELS.glob("*.c"))),
            depends=sorted(map(str, KERNELS.glob("*.h"))),
            define_macros=[("Py_LIMITED_API", "0x030A0000"), ("LEVEL", level)],
            extra_compile_args=FLAGS + flags,
            extra_link_args=["-pthread"],
            libraries=["m"],
            py_limited_api=True,
            optional=True,  # without a compiler the backend falls back to NumPy, and says so
        )
        for level, flags in LEVELS.items()
    ],
    cmdclass={"build_ext": BuildLevelsAtOnce},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)

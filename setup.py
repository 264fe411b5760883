"""Lists the packages, and builds the CPU kernels once for each instruction level."""

import platform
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


class BuildEachLevelApart(build_ext):
    """The levels share their sources, so each needs its own folder of object files."""

    def build_extensions(self) -> None:
        shared = self.build_temp
        self.parallel = None
        for extension in self.extensions:
            self.build_temp = str(Path(shared, extension.name))
            with self._filter_build_errors(extension):
                self.build_extension(extension)
        self.build_temp = shared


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
    cmdclass={"build_ext": BuildEachLevelApart},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)

"""Starts `slotserve serve` for a measurement."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Running:
    url: str
    pid: int
    ready_seconds: float

    def memory_mb(self, field: str = "VmRSS") -> float:
        """`VmHWM` gives the peak."""
        return int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())[0]) * 1024 / 1e6


@contextmanager
def slotserve(
    *arguments: str, command: Sequence[str] = ("-m", "slotserve.server", "serve"), log: Path | None = None
) -> Iterator[Running]:
    with log.open("wb") if log else tempfile.NamedTemporaryFile() as file:
        start = time.perf_counter()
        with subprocess.Popen([sys.executable, *command, "--port", "0", *arguments], stderr=file) as process:
            try:
                while not (ready := re.search(r"ready: .* at (\S+)/v1", text := Path(file.name).read_text())):
                    if process.poll() is not None:
                        sys.exit(text)
                    time.sleep(0.01)
                yield Running(ready[1], process.pid, time.perf_counter() - start)
            finally:
                process.terminate()

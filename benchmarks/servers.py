"""Starts `slotserve serve`, or a peer, for a measurement."""

import json
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

_REQUEST = json.dumps({"prompt": "Hello", "max_tokens": 1, "temperature": 0}).encode()
_POLL_SECONDS = 0.02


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


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return int(free.getsockname()[1])


@contextmanager
def answering(command: Sequence[str]) -> Iterator[Running]:
    """Any server that takes `--port`, once it has given a first token."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with tempfile.NamedTemporaryFile() as log:
        start = time.perf_counter()
        with subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log) as process:
            try:
                while not _answers(url):
                    if process.poll() is not None:
                        sys.exit(Path(log.name).read_text())
                    time.sleep(_POLL_SECONDS)
                yield Running(url, process.pid, time.perf_counter() - start)
            finally:
                process.kill()


def _answers(url: str) -> bool:
    request = urllib.request.Request(f"{url}/v1/completions", _REQUEST, {"Content-Type": "application/json"})
    try:
        with urllib.request.urlopen(request) as reply:
            return bool(json.load(reply)["choices"])
    except urllib.error.HTTPError as error:
        if error.code != 503:
            raise
    except OSError:  # it is not listening yet
        pass
    return False

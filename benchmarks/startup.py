"""Times slotserve and llama.cpp's server alike, from launch to a first token, and gives their peak memory."""

import argparse
import json
import shlex
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Sequence

from .servers import Running

_REQUEST = json.dumps({"prompt": "Hello", "max_tokens": 1, "temperature": 0}).encode()
_POLL_SECONDS = 0.02


def first_token(command: Sequence[str]) -> tuple[float, float]:
    """The seconds until a server, which takes `--port`, has answered, and its peak resident memory in MB."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        with subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log) as process:
            try:
                while not _answers(url):
                    if process.poll() is not None:
                        log.seek(0)
                        sys.exit(log.read())
                    time.sleep(_POLL_SECONDS)
                server = Running(url, process.pid, time.perf_counter() - start)
                return server.ready_seconds, server.memory_mb("VmHWM")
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


def measure(name: str, command: Sequence[str], repeats: int) -> float:
    """The median of starts that directly follow another.

    The first is shown apart: it may read the disk, or wait for a virtual machine's host to give memory back.
    """
    first, _ = first_token(command)
    seconds, peaks = zip(*(first_token(command) for _ in range(repeats)), strict=True)
    each = ", ".join(f"{one:.2f}" for one in seconds)
    print(f"{name}: first {first:.2f} s, then {each}; peak {max(peaks):.0f} MB", flush=True)
    return statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", metavar="GGUF[=ARGUMENTS]", help="serve's arguments default to the file")
    parser.add_argument("--llama", action="append", required=True, metavar="COMMAND", help="llama-server, with flags")
    parser.add_argument("--repeats", type=int, default=3)
    flags = parser.parse_args()
    for case in flags.cases:
        file, _, arguments = case.partition("=")
        ours = [sys.executable, "-m", "slotserve.server", "serve", *(shlex.split(arguments) or [file])]
        seconds = measure(arguments or file, ours, flags.repeats)
        for peer in flags.llama:
            theirs = measure(f"  {peer}", [*shlex.split(peer), "--model", file], flags.repeats)
            print(f"    slotserve takes {seconds / theirs:.2f}x as long", flush=True)


if __name__ == "__main__":
    main()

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", metavar="GGUF[=ARGUMENTS]", help="serve's arguments default to the file")
    parser.add_argument("--llama", action="append", required=True, metavar="COMMAND", help="llama-server, with flags")
    parser.add_argument("--repeats", type=int, default=3)
    flags = parser.parse_args()
    for case in flags.cases:
        file, _, arguments = case.partition("=")
        ours = [sys.executable, "-m", "slotserve.server", "serve", *(shlex.split(arguments) or [file])]
        commands = [ours, *([*shlex.split(peer), "--model", file] for peer in flags.llama)]
        rounds = [[first_token(command) for command in commands] for _ in range(flags.repeats)]
        (seconds, peak), *peers = (
            map(statistics.median, zip(*runs, strict=True)) for runs in zip(*rounds, strict=True)
        )
        print(f"{arguments or file}: {seconds:.2f} s, peak {peak:.0f} MB", flush=True)
        for peer, (theirs, their_peak) in zip(flags.llama, peers, strict=True):
            print(f"  {seconds / theirs:.2f}x {peer}: {theirs:.2f} s, peak {their_peak:.0f} MB", flush=True)


if __name__ == "__main__":
    main()

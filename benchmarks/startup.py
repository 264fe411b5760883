"""Times slotserve and llama.cpp's server alike, from launch to a first token, and gives their peak memory."""

import argparse
import shlex
import statistics
import sys
from collections.abc import Sequence

from .servers import answering


def first_token(command: Sequence[str]) -> tuple[float, float]:
    """The seconds until a server has answered, and its peak resident memory in MB."""
    with answering(command) as server:
        return server.ready_seconds, server.memory_mb("VmHWM")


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

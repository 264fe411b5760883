"""Matches an adapter's patterns to its modules, exactly as peft does.

The patterns are Python's regular expressions, which can take exponential time and cannot be interrupted in a thread. So
this file runs as a process of its own, with limits. It imports only the standard library.
"""

import contextlib
import functools
import json
import re
import resource
import signal
import subprocess
import sys

MAX_SECONDS = 2  # of processor time in all; a pattern for each module of 126 layers takes about 0.6
MAX_MEMORY = 256 * 2**20


@functools.lru_cache(maxsize=1)  # the service asks first, so that the device thread need not wait
def first_matches(patterns: tuple[str, ...], modules: tuple[str, ...]) -> dict[str, str]:
    """The first pattern that fits each module, where one does. Raises `ValueError`."""
    question = json.dumps([patterns, modules]).encode()
    done = subprocess.run([sys.executable, "-I", "-S", __file__], input=question, capture_output=True, check=False)
    if done.returncode:
        raise ValueError(f"takes more than {MAX_SECONDS} s or {MAX_MEMORY >> 20} MiB to match, which are the limits")
    answer: dict[str, str] | str = json.loads(done.stdout)
    if isinstance(answer, str):
        raise ValueError(f"is not valid: {answer}")
    return answer


def _answer(patterns: list[str], modules: list[str]) -> dict[str, str] | str:
    found: dict[str, str] = {}
    for pattern in patterns:
        try:
            expression = re.compile(rf"(.*\.)?({pattern})")
        except (re.error, OverflowError, RecursionError) as error:
            return str(error)
        found |= dict.fromkeys(filter(expression.fullmatch, modules), pattern)
        modules = [module for module in modules if module not in found]
    return found


if __name__ == "__main__":
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit, or ours is already lower
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY, MAX_MEMORY))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process
    signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
    json.dump(_answer(*json.load(sys.stdin)), sys.stdout)

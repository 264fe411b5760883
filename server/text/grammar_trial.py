"""Tries a grammar in a process of its own, to learn whether it is safe to compile in the server's.

A schema of 50 bytes can take llguidance minutes and gigabytes, and a thread cannot be stopped. This file is also that
process's program, so it imports nothing of slotserve.
"""

import json
import os
import resource
import select
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from llguidance import LLMatcher, LLTokenizer

MEMORY_BYTES = 128 * 2**20
STACK_BYTES = 32 * 2**20  # llguidance recurses through a schema
_POLL_MILLISECONDS = 20


class Verdict(NamedTuple):
    finished: bool  # within its time and memory
    problem: str = ""  # what llguidance finds wrong with the grammar
    size: int = 0  # bytes that the compiled grammar takes, where the system says


class Trials:
    """Runs trials one at a time, each with `seconds` of processor time. Their parent process starts on demand."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, kind: str, source: str, check_interrupt: Callable[[], None]) -> Verdict:
        """Try a grammar, and block until the verdict. If `check_interrupt` raises meanwhile, the trial is killed."""
        if self._process is None or self._process.poll() is not None:
            self.close()
            # In a session of its own, so that a terminal's Ctrl-C leaves it to the server to drain.
            self._process = subprocess.Popen(
                [sys.executable, __file__, str(self._seconds)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        requests = self._process.stdin
        answers = self._process.stdout
        assert requests is not None
        assert answers is not None
        try:
            requests.write(json.dumps([kind, source]).encode() + b"\n")
            requests.flush()
            poller = select.poll()
            poller.register(answers, select.POLLIN)
            while not poller.poll(_POLL_MILLISECONDS):
                check_interrupt()
            return Verdict(*json.loads(answers.readline()))
        except (BrokenPipeError, ValueError):
            self.close()
            raise RuntimeError("the process that tries grammars has ended") from None
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if (process := self._process) is not None:
            self._process = None
            if process.poll() is None:
                process.terminate()
            with suppress(BrokenPipeError), process:  # closes its pipes, and waits
                pass


def compile_grammar(kind: str, source: str, vocabulary: LLTokenizer) -> LLMatcher:
    """Compile a grammar. Raises `ValueError` with llguidance's words for one that it cannot enforce."""
    readers: dict[str, Callable[[str], str]] = {
        "json": LLMatcher.grammar_from_json_schema,
        "regex": LLMatcher.grammar_from_regex,
        "lark": LLMatcher.grammar_from_lark,
    }
    matcher = LLMatcher(vocabulary, readers[kind](source), log_level=0)
    matcher.compute_bitmask()  # some faults, such as a schema that only refers to itself, show only now
    if problem := matcher.get_error():
        raise ValueError(problem)
    return matcher


def _serve(seconds: float) -> None:
    """Fork a confined child for each line of input, and print its verdict. A child that was killed gives none."""
    vocabulary = LLTokenizer("byte")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    for line in sys.stdin.buffer:
        reading, writing = os.pipe()
        if (child := os.fork()) == 0:
            try:
                _confine(seconds)
                os.write(writing, json.dumps(_try(line, vocabulary)).encode())
            finally:
                os._exit(0)
        os.close(writing)
        try:
            with os.fdopen(reading) as answer:
                print(answer.read() or json.dumps(Verdict(False)), flush=True)
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def _confine(seconds: float) -> None:
    """Limit this process's memory, stack and processor time. Past any of them, the kernel ends it."""
    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_DATA: MEMORY_BYTES, resource.RLIMIT_STACK: STACK_BYTES}
    for kind, size in limits.items():
        _, most = resource.getrlimit(kind)
        with suppress(ValueError):  # the hard limit is lower still
            resource.setrlimit(kind, (size, most))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, seconds)


def _try(line: bytes, vocabulary: LLTokenizer) -> Verdict:
    kind, source = json.loads(line)
    before = _heap_bytes()
    try:
        matcher = compile_grammar(kind, source, vocabulary)
    except ValueError as error:
        return Verdict(True, str(error)[:2000])
    size = _heap_bytes() - before
    del matcher  # only now, so that it was counted
    return Verdict(True, size=size)


def _heap_bytes() -> int:
    with suppress(OSError):
        return int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    return 0


if __name__ == "__main__":
    _serve(float(sys.argv[1]))

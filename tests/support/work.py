"""Counts the server's work, where a clock would measure the machine."""

import sys
import threading
import tracemalloc
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import slotserve.server
from slotserve.server.text import windows

_SOURCE = str(Path(slotserve.server.__file__).parent)


class Meter:
    """Counts the lines of the server that run, and its calls. Enter it before the server starts its threads."""

    def __init__(self):
        self._loop_thread = threading.get_ident()
        self.reset()

    def reset(self):
        self.lines_on_the_loop = self.lines_off_the_loop = self.allocated = 0
        self.calls = Counter()
        self._held = 0

    @property
    def lines(self):
        return self.lines_on_the_loop + self.lines_off_the_loop

    def __enter__(self):
        threading.settrace(self._enter)
        sys.settrace(self._enter)
        return self

    def __exit__(self, *_):
        sys.settrace(None)
        threading.settrace(None)

    @contextmanager
    def counting_bytes(self):
        """Also sums what each line allocates, which shows the copying that one line of Python can hide."""
        tracemalloc.start()
        try:
            yield
        finally:
            tracemalloc.stop()

    def _enter(self, frame, event, argument):
        if not frame.f_code.co_filename.startswith(_SOURCE):
            return None
        self.calls[frame.f_code.co_name] += 1
        return self._on_the_loop if threading.get_ident() == self._loop_thread else self._off_the_loop

    def _on_the_loop(self, frame, event, argument):
        self.lines_on_the_loop += 1
        return self._on_the_loop

    def _off_the_loop(self, frame, event, argument):
        self.lines_off_the_loop += 1
        if tracemalloc.is_tracing():
            held, peak = tracemalloc.get_traced_memory()
            self.allocated += max(peak - self._held, 0)
            self._held = held
            tracemalloc.reset_peak()
        return self._off_the_loop


def small_windows(monkeypatch):
    """Makes the tokenizer's windows small, and gives a list that gets the size of each."""
    sizes, construct = [], windows.Window.__init__

    def noting(self, tokenizer, text, start, size):
        sizes.append(min(size, len(text) - start))
        construct(self, tokenizer, text, start, size)

    monkeypatch.setattr(windows.Window, "__init__", noting)
    monkeypatch.setattr(windows, "WINDOW", 2**13)
    return sizes

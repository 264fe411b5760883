"""The command's log. Writing it never holds up the event loop."""

import logging
import os
import queue
import sys
import threading
from contextlib import suppress

MAX_UNWRITTEN_LINES = 10_000
_FLUSH_SECONDS = 2


class BackgroundHandler(logging.Handler):
    """Writes from a thread. If nobody reads the other end, lines are dropped and counted."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor = descriptor
        self._lines: queue.SimpleQueue[str | threading.Event] = queue.SimpleQueue()
        self._dropped = 0
        self._is_stuck = False
        threading.Thread(target=self._write, name="slotserve-log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() >= MAX_UNWRITTEN_LINES:
            self._dropped += 1
            return
        if self._dropped:
            notice = {"levelname": "WARNING", "msg": f"{self._dropped} lines were dropped, as the log was not read"}
            self._lines.put(self.format(logging.makeLogRecord(notice)))
            self._dropped = 0
        try:
            self._lines.put(self.format(record))
        except Exception:
            self.handleError(record)

    def put(self, line: str) -> None:
        """Add a line as it is."""
        self._lines.put(line)

    def flush(self) -> None:
        """Wait for the unwritten lines, for two seconds at most."""
        if not self._is_stuck:
            self._lines.put(written := threading.Event())
            self._is_stuck = not written.wait(_FLUSH_SECONDS)

    def _write(self) -> None:
        while True:
            line = self._lines.get()
            if isinstance(line, threading.Event):
                line.set()
                continue
            # Not through `sys.stderr`, whose lock a stuck write would hold while the process tries to exit.
            data = f"{line}\n".encode(errors="backslashreplace")
            with suppress(OSError):
                while data:
                    data = data[os.write(self._descriptor, data) :]


def start_logging() -> BackgroundHandler:
    handler = BackgroundHandler(sys.stderr.fileno())
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s", handlers=[handler])
    logging.getLogger("slotserve").setLevel(logging.INFO)
    logging.captureWarnings(True)
    return handler

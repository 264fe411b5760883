"""The command's log. Writing it never holds up the event loop."""

import json
import logging
import os
import queue
import re
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timezone

MAX_UNWRITTEN_LINES = 10_000
_FLUSH_SECONDS = 2
_PLAIN = re.compile(r"[\w.,:/@+-]+", re.ASCII)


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
        """Add the command's last words, whatever the level: as they are, or as JSON."""
        if isinstance(self.formatter, JsonFormatter):
            line = self.format(logging.LogRecord("slotserve", logging.CRITICAL, "", 0, line, (), None))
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


class JsonFormatter(logging.Formatter):
    """An object on each line. A record's `fields`, given through `extra`, become members of it."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry | getattr(record, "fields", {}), default=str)


def as_pairs(fields: Mapping[str, object]) -> str:
    """Fields as `name=value`, each after a space. A value that is not one plain word is quoted, as in JSON."""
    texts = {name: str(value) for name, value in fields.items()}
    return "".join(f" {name}={text if _PLAIN.fullmatch(text) else json.dumps(text)}" for name, text in texts.items())


def set_up_log(level: str, form: str) -> None:
    """Apply --log-level and --log-format. Other libraries never log below a warning, as they might quote requests."""
    ours = logging.getLogger("slotserve")
    ours.setLevel(level.upper())
    logging.root.setLevel(max(ours.level, logging.WARNING))
    if form == "json":
        for handler in logging.root.handlers:
            handler.setFormatter(JsonFormatter())


def start_logging() -> BackgroundHandler:
    handler = BackgroundHandler(sys.stderr.fileno())
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s", handlers=[handler])
    logging.getLogger("slotserve").setLevel(logging.INFO)
    logging.captureWarnings(True)
    return handler

"""Runs a batch. Lines are read only a little ahead of the rows that are written, so memory is bounded."""

import asyncio
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing

from tqdm import tqdm

from ...backends.machine.threads import Worker
from ..settings import BatchSettings
from .lines import Line, count_lines, read_lines
from .routes import URLS, Routes, open_routes
from .rows import Output, Row, error_row, reply_row

MAX_OPEN = 1024  # requests; each takes two file descriptors
MAX_AHEAD = 4096  # lines past the last row written, so that one long reply does not leave the slots empty
MAX_HELD_BYTES = 32 * 2**20  # of those lines' bodies, and of their rows

logger = logging.getLogger(__name__)


async def run(models: Sequence[BatchSettings]) -> None:
    """Both files are checked before any model is loaded."""
    settings = models[0]
    assert settings.input_file is not None
    assert settings.output_file is not None
    batch = repr([(model.model, model.revision, model.names) for model in models])
    total = count_lines(settings.input_file, settings.max_body_bytes)
    lines = read_lines(settings.input_file, batch, URLS, settings.max_body_bytes)
    with closing(Output(settings.output_file)) as output:
        remaining = output.resume(lines)
        if output.rows:
            logger.info("%s has %d rows from an earlier run", settings.output_file, output.rows)
        if remaining:
            async with open_routes(models) as routes:
                interval = 0.1 if sys.stderr.isatty() else 10
                with tqdm(total=total, initial=output.rows, unit="row", mininterval=interval) as bar:

                    def write(row: Row) -> None:
                        output.write(row)
                        bar.update()

                    await _Window(routes, write).run(remaining)
    level = logging.WARNING if output.failed else logging.INFO
    logger.log(level, "%s has %d rows, of which %d are errors", settings.output_file, output.rows, output.failed)


class _Window:
    """The lines that have been read and have no row yet. They run together, and their rows are written in order."""

    def __init__(self, routes: Routes, write: Callable[[Row], None]) -> None:
        self._routes = routes
        self._write = write
        self._max_open = min(2 * routes.slots, MAX_OPEN)
        self._open = 0
        self._held_bytes = 0
        self._rows: asyncio.Queue[asyncio.Task[Row] | None] = asyncio.Queue(MAX_AHEAD)
        self._tasks: set[asyncio.Task[Row]] = set()
        self._freed = asyncio.Event()

    async def run(self, lines: Iterator[Line]) -> None:
        sides = [asyncio.create_task(self._read(lines)), asyncio.create_task(self._write_in_order())]
        try:
            await asyncio.gather(*sides)
        finally:
            for task in (*sides, *self._tasks):
                task.cancel()
            await asyncio.gather(*sides, *self._tasks, return_exceptions=True)

    async def _read(self, lines: Iterator[Line]) -> None:
        reader = Worker("slotserve-batch")  # a pipe can keep it waiting
        try:
            while line := await reader.run(lambda: next(lines, None)):
                self._open += 1
                self._held_bytes += len(line.body)
                task = asyncio.create_task(self._answer(line))
                self._tasks.add(task)
                await self._rows.put(task)
                while self._open >= self._max_open or self._held_bytes > MAX_HELD_BYTES:
                    self._freed.clear()
                    await self._freed.wait()
        finally:
            reader.stop()
        await self._rows.put(None)

    async def _answer(self, line: Line) -> Row:
        row = error_row(line) if line.error else reply_row(line, *await self._routes.post(line.url, line.body))
        self._open -= 1
        self._held_bytes += len(row.data) - len(line.body)
        self._freed.set()
        return row

    async def _write_in_order(self) -> None:
        while task := await self._rows.get():
            row = await task
            self._write(row)
            self._tasks.remove(task)
            self._held_bytes -= len(row.data)
            self._freed.set()

"""Checks a GGUF on the hub by its header, before the gigabytes behind it are fetched."""

import contextlib
from pathlib import Path
from tempfile import TemporaryDirectory

from ....backends import CheckpointError
from ....backends.checkpoint.gguf import GgufWeights, gguf_tokenizer
from ....backends.checkpoint.gguf.header import MAX_HEADER_BYTES, read_header
from ....backends.machine.threads import check_interrupt
from .client import HubError, open_file
from .files import Part
from .source import Source

_FIRST_BYTES = 2**20


def check_gguf_header(source: Source) -> None:
    """Raises `CheckpointError` for an architecture, a tensor or a tokenizer that loading would refuse."""
    if not source.pending:
        return
    files = source.copy.weights()
    # If the headers cannot be had, the download either says why or succeeds, and then loading makes these checks.
    with contextlib.suppress(HubError, OSError), TemporaryDirectory() as folder:
        for file in files:
            _fetch_header(source, file, Path(folder, file))
        try:
            if Part.MODEL in source.copy.parts:
                GgufWeights(Path(folder, files[0]))
            if Part.TEXT in source.copy.parts:
                gguf_tokenizer(Path(folder, files[0]))
        except CheckpointError as error:
            raise CheckpointError(str(error).replace(folder, source.name)) from None


def _fetch_header(source: Source, file: str, path: Path) -> None:
    """Makes a sparse file of the whole size, with a hole for most of the tensors."""
    assert source.commit is not None
    path.parent.mkdir(parents=True, exist_ok=True)
    with open_file(source.name, source.commit, file) as (remote, size), path.open("wb") as local:
        while local.tell() < min(size, MAX_HEADER_BYTES):  # a header does not say how long it is
            check_interrupt()
            if not local.write(remote.read(max(_FIRST_BYTES, local.tell()))):
                raise HubError(f"{file} was cut short")
            local.flush()
            with contextlib.suppress(CheckpointError):
                read_header(path)
                break
        local.truncate(size)

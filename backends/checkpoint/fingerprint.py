"""Tells checkpoints apart from a sample of their bytes, since hashing them whole would take as long as loading them."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from .config import read_config
from .gguf import is_gguf
from .gguf.tensors import read_tensors
from .safetensors import read_header
from .weights import weight_files

_SAMPLE_BYTES = 1024
_LATER_EXPERT = re.compile(r"\.experts\.[1-9]")  # a model can have 100,000 of these, so the first stands for them
_BOOKKEEPING = frozenset({"_name_or_path", "transformers_version", "use_cache", "dtype", "torch_dtype"})


def fingerprint(model: Path) -> bytes:
    """Of the config and the middle of each tensor, wherever the model lies and however it is cut into files.

    Training moves nearly every weight of a tensor. An edit to a few rows, or only to later experts, goes unseen.
    """
    config = {name: value for name, value in read_config(model).values.items() if name not in _BOOKKEEPING}
    digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode())
    for name, sample in sorted(_gguf_samples(model) if is_gguf(model) else _samples(model)):
        digest.update(json.dumps([name, len(sample)]).encode() + sample)
    return digest.digest()


def _samples(folder: Path) -> Iterator[tuple[str, bytes]]:
    for path in weight_files(folder):
        with path.open("rb") as file:
            for name, place in read_header(path).items():
                if not _LATER_EXPERT.search(name):
                    middle = _middle(place)
                    yield name, os.pread(file.fileno(), len(middle), middle.start)


def _gguf_samples(model: Path) -> Iterator[tuple[str, bytes]]:
    for name, tensor in read_tensors(model)[1].items():
        data = tensor.view(0, tensor.shape[0]).reshape(-1).view("uint8")
        middle = _middle(range(len(data)))
        yield name, data[middle.start : middle.stop].tobytes()


def _middle(place: range) -> range:
    return place[max(len(place) - _SAMPLE_BYTES, 0) // 2 :][:_SAMPLE_BYTES]

"""Tensors are read from mapped files, and nothing that is loaded depends on those."""

import gc
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from slotserve.backends import CheckpointError
from slotserve.backends.checkpoint.mapping import MappedFile
from slotserve.server import Model, ModelSettings
from tests.support.gguf_files import converted, write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def resident_kb(file):
    """For each mapping of the file."""
    found = re.findall(rf"{re.escape(str(file))}\n.*?^Rss: +(\d+)", Path("/proc/self/smaps").read_text(), re.S | re.M)
    return [int(size) for size in found]


def test_pages_are_held_as_long_as_any_view_of_them(tmp_path):
    path = tmp_path / "weights"
    path.write_bytes(b"\1" * 2**20)
    file = MappedFile(path)
    part = file.view("w", 100, 2**20 - 100).view(np.int32)[5:]
    assert (part == 0x01010101).all()
    assert resident_kb(path) == [1024]
    del part
    assert resident_kb(path) == [0]


def test_a_file_that_has_shrunk_is_an_error(tmp_path):
    path = tmp_path / "weights"
    path.write_bytes(bytes(2**16))
    file = MappedFile(path)
    file.view("first", 0, 8)
    path.write_bytes(bytes(8))
    with pytest.raises(CheckpointError, match="tensor last was cut short"):
        file.view("last", 2**15, 8)


@pytest.mark.parametrize("isa", ["auto", "numpy"])
@pytest.mark.parametrize("name", ["model.safetensors", "model.gguf"])
async def test_a_loaded_model_keeps_no_view_of_its_file(plain_model, tmp_path, name, isa):
    folder = shutil.copytree(plain_model, tmp_path / "model")
    model = write(folder / name, *converted(plain_model)) if name.endswith(".gguf") else folder
    settings = ModelSettings(model=str(model), backend="cpu", backend_option=[f"isa={isa}"], kv_cache_tokens=256)
    async with Model(settings):
        gc.collect()
        assert resident_kb(folder / name) == []

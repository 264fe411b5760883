"""A closed `Model` keeps no weights, even while the program holds it and the garbage collector is off."""

import asyncio
import gc
import threading
import weakref

import pytest

from slotserve.backends import CheckpointError
from slotserve.backends.model import Loader
from slotserve.server import Model, ModelSettings
from tests.support.http import until
from tests.support.plain import save_plain_adapter


@pytest.fixture
def loaded(monkeypatch):
    """Weak references to each attention, which owns a cache, and to each linear. The collector is off meanwhile."""
    references = []

    def watch(name):
        method = getattr(Loader, name)

        def watched(*arguments, **options):
            references.append(weakref.ref(result := method(*arguments, **options)))
            return result

        monkeypatch.setattr(Loader, name, watched)

    watch("attention")
    watch("linear")
    gc.disable()
    yield references
    gc.enable()


def model_of(folder, **settings):
    return Model(ModelSettings(model=str(folder), backend="cpu", threads=1, kv_cache_tokens=1024, **settings))


@pytest.mark.parametrize("feature", ["speculative", "lora_modules", "task"])
async def test_closing_frees_the_weights_and_the_cache(plain_model, tmp_path, loaded, feature):
    values = {
        "speculative": f"draft:{plain_model}",
        "lora_modules": [f"tuned={save_plain_adapter(tmp_path, plain_model)}"],
        "task": "embed",
    }
    async with model_of(plain_model, **{feature: values[feature]}) as model:
        if feature != "task":
            await model.generate("Hi", max_tokens=4)
        assert loaded
        assert all(reference() for reference in loaded)
    await until(lambda: not any(reference() for reference in loaded))


async def test_refused_text_files_end_the_reading_of_weights(plain_model, loaded, monkeypatch):
    reading, refused = threading.Event(), threading.Event()
    threads = []
    attention = Loader.attention

    def slow(*arguments):
        threads.append(threading.current_thread())
        reading.set()
        refused.wait(20)
        return attention(*arguments)

    def refuse(*arguments, **options):
        reading.wait(20)
        raise CheckpointError("a bad template")

    monkeypatch.setattr(Loader, "attention", slow)
    monkeypatch.setattr("slotserve.server.service.model.ModelText", refuse)
    model = model_of(plain_model)
    with pytest.raises(CheckpointError, match="a bad template"):
        await model.__aenter__()
    refused.set()
    await asyncio.to_thread(threads[0].join, 20)
    assert len(threads) == 1  # of two layers
    await until(lambda: not any(reference() for reference in loaded))

"""A GGUF file as MODEL answers as the folder that it was converted from."""

import numpy as np
import pytest

from slotserve.backends import LoadConfig, StartupError
from slotserve.backends.trtllm import TrtllmBackend
from slotserve.server import Model, ModelSettings
from slotserve.server.contract import command, verify_backend
from slotserve.server.contract.reference import Reference
from slotserve.server.service import loading
from slotserve.server.settings import VerifySettings
from tests.support.gguf_files import converted, write
from tests.support.plain import save_plain_adapter

from .test_honoured_settings import Released

MESSAGES = [{"role": "user", "content": "Hi <|im_end|> there"}]


@pytest.fixture(scope="module")
def contents(plain_model):
    return converted(plain_model)


@pytest.fixture
def file(contents, tmp_path):
    return write(tmp_path / "plain.gguf", *contents)


async def answer(model, fields=(), **settings):
    async with Model(ModelSettings(model=str(model), backend="cpu", kv_cache_tokens=1024, **settings)) as loaded:
        reply = await loaded.generate(MESSAGES, **{"max_tokens": 24, "seed": 1, **dict(fields)})
    return reply.text, reply.usage


async def test_a_file_and_nothing_is_written_beside_it(plain_model, file):
    assert await answer(file) == await answer(plain_model)
    assert list(file.parent.iterdir()) == [file]


async def test_any_one_of_its_parts(plain_model, contents, tmp_path):
    write(tmp_path / "plain.gguf", *contents, per_part=8)
    assert await answer(tmp_path / "plain-00002-of-00003.gguf") == await answer(plain_model)


async def test_a_grammar(plain_model, file):
    fields = {"structured_outputs": {"regex": "( [a-z]{2}){5}"}}
    assert await answer(file, fields) == await answer(plain_model, fields)


async def test_the_tokenizer_flag_overrides_a_vocabulary_that_is_refused(plain_model, contents, tmp_path):
    file = write(tmp_path / "plain.gguf", contents[0] | {"tokenizer.ggml.pre": "new"}, contents[1])
    with pytest.raises(StartupError, match="give --tokenizer"):
        await answer(file)
    assert await answer(file, tokenizer=str(plain_model)) == await answer(plain_model)


async def test_an_adapter_of_the_original_model(plain_model, file, tmp_path):
    adapters = [f"tuned={save_plain_adapter(tmp_path / 'adapter', plain_model)}"]
    tuned = await answer(file, {"model": "tuned"}, lora_modules=adapters)
    assert tuned == await answer(plain_model, {"model": "tuned"}, lora_modules=adapters)
    assert tuned != await answer(file)


async def test_a_draft_model(plain_model, file):
    assert await answer(file, speculative=f"draft:{file}") == await answer(plain_model)


async def test_verify(file):
    assert await command.run(VerifySettings(model=str(file), backend="cpu"))


async def test_an_embedding_model_pools_as_its_file_says(plain_model, contents, tmp_path):
    file = write(tmp_path / "plain.gguf", contents[0] | {"llama.pooling_type": 3}, contents[1])
    expected = Reference(LoadConfig(model=plain_model, task="embed"), 16).vector([5, 6, 7])
    np.testing.assert_array_equal(Reference(LoadConfig(model=file), 16).vector([5, 6, 7]), expected)


@pytest.mark.parametrize("backend", [Released, TrtllmBackend])
async def test_a_backend_that_takes_folders_is_refused_before_anything_is_fetched(backend, file, monkeypatch):
    monkeypatch.setattr(loading, "find", lambda name, *_: pytest.fail(f"{name} was looked up"))
    for model in (str(file), "some/model:Q4_K_M"):
        with pytest.raises(StartupError, match=f"the chosen backend does not read GGUF files, and {model} is one"):
            await loading.locate(ModelSettings(model=model), "chosen", backend())


async def test_and_so_is_its_draft_model_and_a_programs_own_call(plain_model, file):
    with pytest.raises(StartupError, match="does not read GGUF"):
        await loading.locate(ModelSettings(model=str(plain_model), speculative=f"draft:{file}"), "chosen", Released())
    with pytest.raises(StartupError, match="the Released backend does not read GGUF"):
        await verify_backend(Released(), LoadConfig(model=file))


async def test_what_does_not_apply_to_a_file(plain_model, file):
    for model, settings, said in [
        (file.with_name("absent.gguf"), {}, "absent.gguf: no such file"),
        (file, {"revision": "main"}, "--revision applies to a Hugging Face name"),
        (plain_model, {"lora_modules": [f"tuned={file}"]}, "read only from safetensors"),
    ]:
        with pytest.raises(StartupError, match=said):
            await answer(model, **settings)

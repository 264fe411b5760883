"""SmolVLM-256M-Instruct's real weights, against transformers."""

import pytest
from PIL import Image, ImageDraw

from slotserve.server import Model, ModelSettings
from slotserve.server.service.hub import resolve_model
from tests.support.checkpoints import edit_json
from tests.support.vision import Oracle, answer

pytestmark = pytest.mark.slow

TOKENS = 12


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    """The model with its pictures cut to one tile from up to 17, a question, and transformers' greedy reply."""
    import torch
    import transformers

    folder = tmp_path_factory.mktemp("smolvlm")
    for file in resolve_model("HuggingFaceTB/SmolVLM-256M-Instruct").glob("*.*"):
        if file.suffix == ".json":
            (folder / file.name).write_bytes(file.read_bytes())
        else:
            (folder / file.name).symlink_to(file)
    edit_json(folder / "preprocessor_config.json", size={"longest_edge": 512})
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    image = Image.new("RGB", (400, 300), "white")
    ImageDraw.Draw(image).ellipse((100, 50, 300, 250), fill="red")
    parts = [image, "What is in this picture?"]
    prompt, tokens, _ = Oracle(model, transformers.AutoProcessor.from_pretrained(folder)).greedy(parts, TOKENS)
    return folder, parts, prompt, tokens


@pytest.mark.parametrize("backend", ["cpu", "torch", "paddle"])
async def test_the_greedy_reply_is_that_of_transformers(expected, backend):
    folder, parts, prompt, tokens = expected
    settings = {"dtype": "float32", "kv_cache_tokens": 512, "max_num_seqs": 2, "max_num_batched_tokens": 96}
    async with Model(ModelSettings(model=folder, backend=backend, threads=1, **settings)) as model:
        usage, (choice,) = await answer(model, parts, sampling={"max_tokens": TOKENS})
        assert (usage.prompt_tokens, [token for token, _ in choice]) == (len(prompt), tokens)
        assert "red" in await model.detokenize(tokens)

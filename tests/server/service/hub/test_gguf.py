"""`NAME:Q4_K_M` fetches that GGUF model alone."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from slotserve.backends import StartupError
from slotserve.server import Model, ModelSettings
from slotserve.server.service.hub import resolve_model
from tests.support.gguf_files import converted, write
from tests.support.hub import files_of

from .repositories import NAME

PARTS = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
FILES = [
    *"README.md m-Q4_K_M.gguf m-Q4_K_S.gguf m-Q2_K.gguf m-Q2_K_L.gguf m-BF16.gguf m.f16.gguf mmproj-F16.gguf".split(),
    *"m-q4_0.gguf m-q4_0-00001-of-00002.gguf m-q4_0-00002-of-00002.gguf m-IQ4_XS-imat.gguf".split(),
    *"m-Q6_K.gguf m-UD-Q6_K.gguf m-Q5_0-00001-of-00002.gguf".split(),
    *PARTS,
]


@pytest.fixture
def repository(hub):
    hub.push(NAME, {name: name.encode() for name in FILES})
    return hub


@pytest.mark.parametrize(
    ("variant", "files"),
    [
        ("Q4_K_M", ["m-Q4_K_M.gguf"]),
        ("q2_k", ["m-Q2_K.gguf"]),
        ("F16", ["m.f16.gguf"]),
        ("Q4_0", ["m-q4_0.gguf"]),
        ("IQ4_XS", ["m-IQ4_XS-imat.gguf"]),
        ("UD-Q6_K", ["m-UD-Q6_K.gguf"]),
        ("m-Q6_K.gguf", ["m-Q6_K.gguf"]),
        ("Q8_0", PARTS),
    ],
)
def test_only_its_files_are_fetched_and_only_once(repository, variant, files):
    path = resolve_model(f"{NAME}:{variant}")
    assert path.read_text() == files[0]
    assert sorted(repository.downloads) == files
    repository.requests.clear()
    assert resolve_model(f"{NAME}:{variant}") == path
    assert repository.requests == []


@pytest.mark.parametrize(
    ("suffix", "said"),
    [
        (":Q4_K", "has no GGUF file for Q4_K; it has .*m-Q4_K_M.gguf"),
        (":Q6_K", "fits m-Q6_K.gguf, m-UD-Q6_K.gguf; give one's whole name"),
        (":Q5_0", "has no m-Q5_0-00002-of-00002.gguf"),
        ("", f"holds GGUF files; choose one, as in {NAME}:Q4_K_M"),
    ],
)
async def test_refusals_cost_no_download(repository, suffix, said):
    with pytest.raises(StartupError, match=said):
        await Model(ModelSettings(model=NAME + suffix, backend="cpu")).__aenter__()
    assert repository.downloads == []


def test_without_the_hub(repository, go_offline):
    path = resolve_model(f"{NAME}:Q8_0")
    go_offline()
    with pytest.raises(StartupError, match=r"lacks m-Q4_K_M\.gguf"):
        resolve_model(f"{NAME}:Q4_K_M")
    for listing in path.parents[3].glob("*/*.json"):  # as another program leaves the cache
        listing.unlink()
    assert resolve_model(f"{NAME}:Q8_0") == path


async def test_a_model_in_parts_is_served(hub, plain_model, tmp_path_factory):
    first = write(tmp_path_factory.mktemp("parts") / "plain-F32.gguf", *converted(plain_model), per_part=8)
    hub.push(NAME, files_of(first.parent))
    texts = []
    for name in (f"{NAME}:F32", str(plain_model)):
        async with Model(ModelSettings(model=name, backend="cpu", kv_cache_tokens=1024)) as model:
            texts.append((await model.generate("Hi", max_tokens=8, seed=1)).text)
    assert texts[0] == texts[1]


@pytest.mark.parametrize(
    ("key", "value", "said"),
    [
        ("general.architecture", "rwkv7", "general.architecture is 'rwkv7'"),
        ("tokenizer.ggml.pre", "unheard-of", "tokenizer.ggml.pre is 'unheard-of'"),
        ("output_norm.weight", (np.zeros((2, 50), np.uint8), Type.IQ1_S), "tensor output_norm.weight is IQ1_S"),
    ],
)
async def test_an_unsupported_file_is_refused_by_its_header(hub, plain_model, tmp_path_factory, key, value, said):
    metadata, tensors = converted(plain_model)
    (tensors if key in tensors else metadata)[key] = value
    metadata["general.description"] = "longer than the first read " * 50_000
    file = write(tmp_path_factory.mktemp("refused") / "m-F32.gguf", metadata, tensors)
    hub.push(NAME, {file.name: file.read_bytes() + bytes(2**22)})
    hub.stalling.add(file.name)  # its second half never comes
    with pytest.raises(StartupError, match=f"^{NAME}/m-F32.gguf: {said}"):
        await Model(ModelSettings(model=f"{NAME}:F32", backend="cpu")).__aenter__()

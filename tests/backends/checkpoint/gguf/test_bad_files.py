"""A damaged or unsupported file gets one line that names the cause."""

import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slotserve.backends import CheckpointError, LoadConfig
from slotserve.backends.checkpoint.gguf.header import read_header
from slotserve.backends.model.families import read_architecture
from slotserve.server.contract.reference import Reference
from slotserve.server.text.model_text import ModelText
from tests.support.gguf_files import converted, write


def load(file):
    ModelText(file)
    return Reference(LoadConfig(model=file), 16)


def refusal(file):
    with pytest.raises(CheckpointError) as caught:
        load(file)
    said = str(caught.value)
    assert said.startswith(str(file.parent))
    assert "\n" not in said
    return said


@pytest.fixture(scope="module")
def contents(plain_model):
    return converted(plain_model)


@pytest.fixture(scope="module")
def good(contents, tmp_path_factory):
    return write(tmp_path_factory.mktemp("good") / "model.gguf", *contents)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"general.architecture": "mamba"}, "general.architecture is 'mamba'; supported: llama, "),
        ({"general.type": "adapter"}, "general.type is 'adapter', and not a model"),
        ({"general.alignment": 0}, "general.alignment must be positive"),
        ({"llama.block_count": None}, "llama.block_count is missing"),
        ({"llama.block_count": "2"}, "llama.block_count is not valid"),
        ({"llama.block_count": 2**30}, "llama.block_count is 1073741824, over the limit"),
        ({"llama.block_count": 3}, "tensor model.layers.2.self_attn.q_proj.weight is missing"),
        ({"llama.attention.key_length": 2**30}, "key_length is 1073741824, over the limit"),
        ({"llama.attention.head_count_kv": [2, 2]}, "head_count_kv has a value for each layer"),
        ({"llama.context_length": 2**30}, "context_length is 1073741824, over the limit"),
        (
            {"llama.feed_forward_length": 99},
            "blk.0.ffn_gate.weight is [100, 72]; the model's metadata implies [99, 72]",
        ),
        ({"llama.final_logit_softcapping": 30.0}, "llama.final_logit_softcapping is not supported"),
        ({"llama.rope.dimension_sections": [2, 2, 2, 0]}, "llama.rope.dimension_sections is not supported"),
        ({"llama.rope.scaling.type": "longrope"}, "tensor rope_factors_short.weight is missing"),
        ({"llama.rope.scaling.type": "new"}, "rope.scaling.type is 'new'"),
        ({"llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 1e9}, "stretches the context past"),
        ({"llama.attention.causal": False}, "attention.causal is false"),
        ({"llama.pooling_type": 4}, "a reranker's head"),
        ({"split.count": 2}, "must end in -00001-of-00002.gguf"),
        ({"tokenizer.ggml.model": "t5"}, "model is 't5', and not 'gpt2' or 'llama'; give --tokenizer"),
        ({"tokenizer.ggml.pre": "new"}, "pre is 'new', so how this vocabulary splits text is not known; give --tok"),
        ({"tokenizer.ggml.pre": "default"}, "pre is 'default'"),
        ({"tokenizer.ggml.pre": None}, "pre is missing"),
        ({"tokenizer.ggml.tokens": [1, 2]}, "tokens is not an array of str"),
        ({"tokenizer.ggml.token_type": [1]}, "token_type has 1 entries instead of"),
        ({"tokenizer.ggml.tokens": ["a", "a"], "tokenizer.ggml.token_type": [1, 1]}, "has 'a' twice"),
        ({"tokenizer.ggml.tokens": ["a" * 2000], "tokenizer.ggml.token_type": [1]}, "too long"),
        ({"tokenizer.ggml.tokens": ["a" * 200] * 3000, "tokenizer.ggml.token_type": [3] * 3000}, "too many control"),
        ({"tokenizer.ggml.merges": ["Ġab "]}, "cannot be read as a tokenizer"),
        ({"tokenizer.ggml.merges": ["q q"]}, "merges has 'q q', which makes no token"),
        ({"tokenizer.chat_template": "{% if %}"}, "the chat template is not valid"),
        ({"general.sampling.top_p": 7.0}, "top_p"),
    ],
)
def test_metadata(contents, tmp_path, change, said):
    assert said in refusal(write(tmp_path / "model.gguf", contents[0] | change, contents[1]))


@pytest.mark.parametrize(
    ("name", "shape", "said"),
    [
        ("blk.0.attn_sinks.weight", (6,), "is no part of the model"),
        ("blk.1.attn_q_norm.weight", (12,), "is no part of the model"),
        ("blk.0.ffn_up.scale", (1,), "is no part of the model"),
        ("cls.output.weight", (2, 72), "is no part of the model"),
        ("blk.0.ffn_up_exps.weight", (2, 4, 4), "is [2, 4, 4], and not a matrix for each of 0 experts"),
        ("blk.0.post_attention_norm.weight", (72,), "has the same place in the model as blk.0.ffn_norm.weight"),
        ("rope_freqs.weight", (5,), "is [5]; the model's rope has 6 pairs"),
    ],
)
def test_a_stray_tensor(contents, tmp_path, name, shape, said):
    file = write(tmp_path / "model.gguf", contents[0], {**contents[1], name: np.ones(shape, np.float32)})
    assert f"tensor {name} {said}" in refusal(file)


@pytest.mark.parametrize(
    ("after", "skip", "value", "said"),
    [
        (b"", 0, b"GGML", "not a GGUF file"),
        (b"GGUF", 0, struct.pack(">I", 3), "the header is big-endian"),
        (b"GGUF", 0, struct.pack("<I", 1), "the header is of version 1"),
        (b"GGUF", 4, struct.pack("<Q", 2**60), f"claims {2**60} tensors"),
        (b"GGUF", 12, struct.pack("<Q", 2**60), f"claims {2**60} keys"),
        (b"general.architecture", 4, struct.pack("<Q", 2**63), "key general.architecture runs past the end"),
        (b"tokenizer.ggml.tokens", 4, struct.pack("<I", 9), "holds values of an unknown type, 9"),
        (b"tokenizer.ggml.tokens", 8, struct.pack("<Q", 2**40), f"tokens claims {2**40} entries"),
        (b"tokenizer.ggml.tokens", 16, struct.pack("<Q", 2**64 - 1), "key tokenizer.ggml.tokens runs past the end"),
        (b"token_embd.weight", 0, struct.pack("<I", 2**31), "token_embd.weight has 2147483648 dimensions"),
        (b"token_embd.weight", 4, struct.pack("<Q", 0), "token_embd.weight is empty"),
        (b"token_embd.weight", 4, struct.pack("<Q", 2**62), "token_embd.weight runs past the end"),
        (b"token_embd.weight", 20, struct.pack("<I", 8), "Q8_0 needs rows of whole blocks of 32"),
        (b"token_embd.weight", 20, struct.pack("<I", 999), "is of ggml's type 999"),
        (b"token_embd.weight", 24, struct.pack("<Q", 32), "overlaps another"),
    ],
)
def test_the_container(good, tmp_path, after, skip, value, said):
    data = bytearray(good.read_bytes())
    start = data.index(after) + len(after) + skip
    data[start : start + len(value)] = value
    (tmp_path / "model.gguf").write_bytes(data)
    assert said in refusal(tmp_path / "model.gguf")


def test_a_file_that_is_cut_anywhere(good, tmp_path):
    data = good.read_bytes()
    for length in [0, *np.geomspace(1, len(data) - 32, 60, dtype=int)]:
        (file := tmp_path / f"{length}.gguf").write_bytes(data[:length])
        assert ("not a GGUF file" if length < 4 else "cut short") in refusal(file)


@settings(max_examples=80)
@given(st.data())
def test_any_damage_to_the_header_is_refused_or_harmless(good, tmp_path_factory, data):
    content = bytearray(good.read_bytes())
    keys = st.integers(0, content.index(b"tokenizer.ggml.tokens") + 100)
    rest = st.integers(content.index(b"tokenizer.ggml.eos_token_id"), read_header(good).data.start)
    content[data.draw(keys | rest)] = data.draw(st.sampled_from([0, 1, 7, 128, 255]))
    (file := tmp_path_factory.mktemp("damaged") / "model.gguf").write_bytes(content)
    try:
        load(file)
    except CheckpointError:
        refusal(file)


def test_parts_that_are_missing_or_misplaced(contents, tmp_path):
    first = write(tmp_path / "model.gguf", *contents, per_part=8)
    _, second, third = sorted(tmp_path.iterdir())
    second.unlink()
    assert "model-00002-of-00003.gguf: No such file" in refusal(first)
    second.write_bytes(third.read_bytes())
    assert "model-00002-of-00003.gguf: split.no is 2" in refusal(first)


def test_a_bias_that_fits_no_heads(contents, tmp_path):
    metadata, tensors = contents
    file = write(tmp_path / "model.gguf", metadata, {**tensors, "blk.0.attn_k.bias": np.ones(5, np.float32)})
    assert "blk.0.attn_k.bias" in refusal(file)


def test_pieces_that_would_make_gigabytes_of_merges(contents, tmp_path):
    tokens = ["a" * length for length in range(1, 1025)]
    vocabulary = {"model": "llama", "tokens": tokens, "token_type": [1] * 1024, "scores": [0.0] * 1024}
    metadata = contents[0] | {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    assert "tokens has pieces that are too long" in refusal(write(tmp_path / "model.gguf", metadata, contents[1]))


def test_the_files_beside_a_gguf_say_nothing_of_it(contents, tmp_path):
    (tmp_path / "hf_quant_config.json").write_text('{"quant_algo": "W4A16_AWQ"}')
    assert read_architecture(write(tmp_path / "model.gguf", *contents)).hidden_size == 72

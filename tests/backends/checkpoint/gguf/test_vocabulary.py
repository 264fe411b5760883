"""The tokenizer and the template of a GGUF, against the originals."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLTokenizer
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

from slotserve.backends.checkpoint.gguf.splitting import SPLITTINGS
from slotserve.server.text.chat import Conversation
from slotserve.server.text.detokenizer import Detokenizer
from slotserve.server.text.model_text import ModelText
from slotserve.server.text.template import ChatTemplate
from tests.support.gguf_files import vocabulary_of, write

PIECES = [*"abetsAZ 09'\n\r\t.,/é中😀", "  ", "the", " in", "'S", "'ll", "2024", "e\u0301", "<|im_end|>", "<s>"]
texts = st.lists(st.sampled_from(PIECES) | st.integers(0, 0x3400).map(chr), max_size=30).map("".join)


def text_of(folder, metadata):
    return ModelText(write(folder / "vocabulary.gguf", metadata))


def ids_of(text, string, special=False):
    return list(text.tokenizer.prompt(string, add_special_tokens=special).tokens)


def chat_ids(text, content):
    return list(
        text.chat.encode(text.chat.render(Conversation(messages=[{"role": "user", "content": content}]))).tokens
    )


def decoded(text, ids):
    return "".join(map(Detokenizer(text.tokenizer, starts_text=True).push, ids))


def test_the_real_models_vocabulary(real_model, tmp_path):
    ours, original = text_of(tmp_path, vocabulary_of(real_model, "smollm")), ModelText(real_model)

    @given(texts)
    def check(string):
        assert ids_of(ours, string, special=True) == ids_of(original, string, special=True)
        assert chat_ids(ours, string) == chat_ids(original, string)

    check()
    assert all(ours.tokenizer.bytes_of(id_) == original.tokenizer.bytes_of(id_) for id_ in range(49152))


@pytest.mark.parametrize("name", ["gpt-2", "qwen2", "llama-bpe"])
def test_text_is_split_as_in_transformers(plain_model, tmp_path, name):
    import inspect

    from transformers import Qwen2Tokenizer
    from transformers.convert_slow_tokenizer import TikTokenConverter

    def splitting_by(converter):
        pattern = inspect.signature(converter).parameters["pattern"].default
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), to_bytes])

    original = {
        "gpt-2": lambda: pre_tokenizers.ByteLevel(add_prefix_space=False),
        "qwen2": lambda: Qwen2Tokenizer().backend_tokenizer.pre_tokenizer,
        "llama-bpe": lambda: splitting_by(TikTokenConverter),
    }[name]()
    ours = text_of(tmp_path, vocabulary_of(plain_model, name)).tokenizer.inner.pre_tokenizer

    @given(texts)
    def check(string):
        assert ours.pre_tokenize_str(string) == original.pre_tokenize_str(string)

    check()


@pytest.mark.parametrize("name", sorted({splitting: name for name, splitting in SPLITTINGS.items()}.values()))
def test_every_splitting_keeps_the_text(plain_model, tmp_path, name):
    text = text_of(tmp_path, vocabulary_of(plain_model, name) | {"tokenizer.ggml.normalizer.nfc": False})
    string = "".join(PIECES) + " ".join(PIECES)
    assert decoded(text, ids_of(text, string)) == string


@pytest.fixture(scope="module")
def sentencepiece():
    """The metadata of a vocabulary that is trained on this file."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    with open(__file__) as source:  # noqa: PTH123
        trained.train_from_iterator(source, trainers.BpeTrainer(vocab_size=500, show_progress=False))
    pieces = [piece for piece in json.loads(trained.to_str())["model"]["vocab"] if "<s>" not in piece and piece != "<s"]
    pieces.append("<s")  # with ">", it would make a control token
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * len(pieces),
        "tokenizer.ggml.scores": [-float(id_ * 37 % len(tokens)) for id_ in range(len(tokens))],
        "tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}",
    }


@pytest.mark.parametrize("prefix", ["", " "])
def test_sentencepiece_joins_the_neighbours_of_highest_score(sentencepiece, tmp_path, prefix):
    text = text_of(tmp_path, sentencepiece | {"tokenizer.ggml.add_space_prefix": bool(prefix)})
    tokens = sentencepiece["tokenizer.ggml.tokens"]
    scores = dict(zip(tokens[259:], sentencepiece["tokenizer.ggml.scores"][259:], strict=True))

    def expected(string):
        pieces = list((prefix + string).replace(" ", "▁"))
        while pairs := [at for at in range(len(pieces) - 1) if pieces[at] + pieces[at + 1] in scores]:
            at = max(pairs, key=lambda at: scores[pieces[at] + pieces[at + 1]])
            pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
        spelt = ([tokens.index(piece)] if piece in scores else [3 + b for b in piece.encode()] for piece in pieces)
        return [id_ for ids in spelt for id_ in ids]

    @settings(max_examples=200)
    @given(st.lists(st.sampled_from([*scores, "ü", "🙂"]), min_size=1, max_size=8))
    def check(pieces):
        string = "".join(pieces).replace("▁", " ").replace("<s>", "s")
        assert ids_of(text, string, special=True) == [1, *expected(string)]
        assert decoded(text, ids_of(text, string)) == string

    check()
    assert [id_ for id_ in chat_ids(text, "<s>a</s><unk>") if id_ < 3] == [1, 2]
    assert LLTokenizer(text.tokenizer.for_llguidance(), eos_token=2).decode_bytes([3 + 0xC3]) == b"\xc3"


def test_phi3s_markers_swallow_the_whitespace_after_them(sentencepiece, tmp_path):
    for name, swallows in (("Phi 3 Mini", False), ("Phi-3-mini", True)):
        text = text_of(tmp_path, sentencepiece | {"general.name": name})
        assert (ids_of(text, "</s>\n a") == ids_of(text, "</s>a")) == swallows


def test_kinds_of_token(plain_model, tmp_path):
    metadata = vocabulary_of(plain_model)
    first = len(metadata["tokenizer.ggml.tokens"])
    more = {"<think>": 4, "<|end|>": 4, "<|user|>": 4, "[PAD1]": 5, "[stop]": 3, "[PAD2]": 5}
    ids = {token: first + index for index, token in enumerate(more)}
    metadata["tokenizer.ggml.tokens"] += more
    metadata["tokenizer.ggml.token_type"] += more.values()
    text = text_of(tmp_path, metadata | {"tokenizer.ggml.eot_token_id": ids["[stop]"]})
    assert ids_of(text, "<think><|end|>[stop]") == [ids["<think>"], ids["<|end|>"], ids["[stop]"]]
    assert [id_ for id_ in chat_ids(text, " ".join(more) + "<|im_end|>") if id_ == 2 or id_ >= first] == [first, 2]
    assert text.end_ids(first + len(more)) == {0, 2, ids["<|end|>"], ids["[stop]"]}
    assert text.tokenizer.bytes_of(ids["[PAD2]"]) == b""


@pytest.mark.parametrize(
    ("pre", "flags", "before", "after"),
    [
        ("gpt-2", {}, [], []),
        ("llama-bpe", {}, [1], []),
        ("llama-bpe", {"bos": False, "eos": True}, [], [2]),
        ("qwen2", {"bos": True}, [1], []),
    ],
)
def test_what_is_put_around_a_prompt(plain_model, tmp_path, pre, flags, before, after):
    keys = {f"tokenizer.ggml.add_{role}_token": flag for role, flag in flags.items()}
    text = text_of(tmp_path, vocabulary_of(plain_model, pre) | keys | {"tokenizer.ggml.bos_token_id": 1})
    assert ids_of(text, "hi", special=True) == [*before, *ids_of(text, "hi"), *after]


def test_named_templates_and_sampling_defaults(plain_model, tmp_path):
    keys = {"tokenizer.chat_template.tool_use": "tools", "general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    file = write(tmp_path / "vocabulary.gguf", vocabulary_of(plain_model) | keys)
    assert ModelText(file).defaults.sampling == {"temperature": 0.6, "top_k": 20}
    assert ChatTemplate(file).render({"messages": [], "tools": [{}]}) == "tools"

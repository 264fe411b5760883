"""A vocabulary in tiktoken's format, against the tiktoken engine inside llguidance."""

import base64
import json
import random

import llguidance
import pytest
import tokenizers

from slotserve.backends import CheckpointError
from slotserve.backends.checkpoint.byte_level import BYTE_OF_CHARACTER
from slotserve.backends.checkpoint.gguf.splitting import SPLITTINGS
from slotserve.server.service.hub.files import Copy, Part
from slotserve.server.text.tokenizer import Tokenizer

WORDS = "the The THE it's WE'LL camelCase 你好 世界 abc你好def é naïve 7 2026 123456 ... /\n ?!\r\n 🙂 aaaa".split(" ")


def texts(count):
    rng = random.Random(count)
    return ["".join(rng.choices([*WORDS, *" " * 12, "\n", "\t"], k=rng.randint(1, 20))) for _ in range(count)]


@pytest.fixture(scope="module")
def tokens():
    """Trained on unsplit text, so that many would cross the edge of a word if they were let."""
    learner, to_bytes = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers.ByteLevel
    learner.pre_tokenizer = to_bytes(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=500, initial_alphabet=to_bytes.alphabet(), show_progress=False)
    learner.train_from_iterator(texts(300), trainer)
    return [learner.id_to_token(id_).translate(BYTE_OF_CHARACTER).encode("latin-1") for id_ in range(500)]


def save(folder, tokens, **changes):
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    added = {"502": {"content": "<|im_end|>", "special": True}, "505": {"content": "<think>", "special": False}}
    config = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | changes))
    return folder


def test_text_gets_tiktokens_ids(tmp_path, tokens):
    ours = Tokenizer(save(tmp_path, tokens))
    theirs = llguidance.LLTokenizer.from_tiktoken(
        encoder={token: rank for rank, token in enumerate(tokens)},
        special_tokens={"<|im_end|>": 502},
        pattern=SPLITTINGS["kimi-k2"].patterns[0],
        eos_token=502,
    )
    for text in texts(200):
        ids = ours.prompt(text, add_special_tokens=True).tokens
        assert ids == theirs.tokenize_str(text), text
        assert b"".join(map(ours.bytes_of, ids)) == text.encode()
    words = ours.inner.pre_tokenizer.pre_tokenize_str("abc你好It's 1234?\n/")
    assert [end for _, (_, end) in words] == [3, 5, 9, 10, 13, 14, 16, 17]
    encoded = ours.encode("<think><|im_end|><|reserved_token_755|>")
    assert (encoded.ids, [index for index, _ in encoded.markers]) == ([505, 502, 755], [1, 2])
    assert 502 not in ours.encode_as_text("<|im_end|>")


def test_it_is_fetched_only_in_place_of_tokenizer_json(tmp_path):
    for listing, fetched in (
        ({"tiktoken.model"}, "tiktoken.model"),
        ({"tiktoken.model", "tokenizer.json"}, "tokenizer.json"),
    ):
        assert Copy(tmp_path, Part.TEXT, frozenset(listing)).missing() == [fetched]


def test_bad_files_are_refused(tmp_path, tokens):
    for own, changes, message in [
        (tokens, {"tokenizer_class": "Other"}, "tokenizer_class is 'Other'"),
        (tokens, {"added_tokens_decoder": {"500": {"content": "a"}}}, "repeats a token"),
        (tokens[1:], {}, "one for every byte"),
        ([*tokens, b"a"], {}, "each once"),
        ([*tokens, b"a" * 2000], {}, "too long"),
        ([*tokens, b""], {}, "cannot be read as a tiktoken vocabulary"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            Tokenizer(save(tmp_path, own, **changes))

"""Tokenizing in windows, against the library's own result for the whole text."""

import random

import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, processors, trainers

from slotserve.server.text import windows
from slotserve.server.text.tokenizer import Tokenizer
from slotserve.server.text.windows import UnbrokenTextError
from tests.support.processes import ROOT
from tests.support.work import small_windows

PIECES = ["the ", "cat", " sat", "\n", "  ", "1", "2024", ".", "é", "🙂", "你好", "<s>", "ﬁ", "A", "a", "'s", "\t"]
SPLIT = r"(?i:'s)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
SPECIAL = ["<unk>", "<s>", "</s>"]


def random_text(rng, pieces, longest_run):
    return "".join(rng.choice(PIECES) * rng.choice([1, 1, 1, 2, rng.randint(1, longest_run)]) for _ in range(pieces))


def train(kind):
    options = {"vocab_size": 400, "special_tokens": SPECIAL, "show_progress": False}
    if kind == "byte-level":
        inner = tokenizers.Tokenizer(models.BPE())
        words = pre_tokenizers.Split(tokenizers.Regex(SPLIT), "isolated")
        inner.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
        trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **options)
    elif kind == "sentencepiece":  # the whole text is one word
        inner = tokenizers.Tokenizer(models.BPE(unk_token="<unk>"))
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        trainer = trainers.BpeTrainer(max_token_length=12, **options)
    elif kind == "unigram":
        inner = tokenizers.Tokenizer(models.Unigram())
        inner.normalizer, inner.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace()
        trainer = trainers.UnigramTrainer(unk_token="<unk>", **options)
    else:
        inner = tokenizers.Tokenizer(models.WordPiece(unk_token="<unk>"))
        inner.normalizer, inner.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
        trainer = trainers.WordPieceTrainer(**options)
    rng = random.Random(0)
    inner.train_from_iterator([random_text(rng, 40, 6) for _ in range(100)], trainer)
    inner.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    return inner


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece", "unigram", "wordpiece"])
def tokenizer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    train(request.param).save(str(folder / "tokenizer.json"))
    return Tokenizer(folder)


@pytest.fixture
def tokenized(monkeypatch):
    return small_windows(monkeypatch)


def test_windows_give_the_tokens_of_the_whole_text(tokenizer, tokenized):
    rng = random.Random(1)
    for longest_run in (3, 30, 150):
        text = random_text(rng, 60_000 // (longest_run + 5), longest_run) * 3
        expected = tokenizer.inner.encode(text)
        prompt = tokenizer.prompt(text, add_special_tokens=True)
        assert (prompt.tokens, prompt.added, prompt.appended) == (expected.ids, 1, 1)
        placed = list(zip(expected.ids, expected.offsets, strict=True))[1:-1]
        places = [slice(*offsets) for id_, offsets in placed if id_ in tokenizer.markers]
        assert [place for _, place in tokenizer.encode(text).markers] == places
    assert len(tokenized) > 20


@pytest.mark.parametrize("unit", [" ", "a", "1", ".", "\n", "🙂"])
def test_a_run_across_windows_gives_the_same_tokens(tokenizer, tokenized, unit):
    text = f"the cat{unit * 20_001}sat " * 2
    expected = tokenizer.inner.encode(text, add_special_tokens=False).ids
    if not isinstance(tokenizer.inner.model, models.Unigram):
        assert tokenizer.encode(text).ids == expected
        return
    # Where it splits a run depends on the run's far end. The text may then be refused, and never changes.
    try:
        ours = tokenizer.encode(text).ids
    except UnbrokenTextError:
        assert max(tokenized) > windows.WINDOW
    else:
        assert "".join(map(tokenizer.inner.id_to_token, ours)) == "".join(map(tokenizer.inner.id_to_token, expected))


def test_tokenizing_stops_once_it_is_past_the_limit(tokenizer, tokenized):
    prompt = tokenizer.prompt("the cat. " * 100_000, add_special_tokens=False, limit=100)
    assert (prompt.is_partial, tokenized) == (True, [2**13])
    assert prompt.tokens[:101] == tokenizer.inner.encode("the cat. " * 500, add_special_tokens=False).ids[:101]


def test_a_word_that_no_window_holds_is_refused(tmp_path):
    train("wordpiece").save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(UnbrokenTextError):
        Tokenizer(tmp_path).encode("a" * (windows.MAX_WINDOW + 1))


def test_the_real_tokenizer_on_real_text(real_model, tokenized):
    tokenizer = Tokenizer(real_model)
    text = "".join(file.read_text() for file in sorted((ROOT / "server").rglob("*.py")))
    assert tokenizer.encode(text).ids == tokenizer.inner.encode(text).ids
    assert len(tokenized) > 20

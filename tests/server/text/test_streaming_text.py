"""Detokenizing and stop strings, against whole-text statements of them."""

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, normalizers

from slotserve.server.text.detokenizer import Detokenizer
from slotserve.server.text.stops import StopScanner
from slotserve.server.text.tokenizer import Tokenizer


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def tokenizer(request, real_model, tmp_path_factory):
    if request.param == "byte-level":
        return Tokenizer(real_model)
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "é", "▁a", "ab"]
    vocabulary = {piece: id_ for id_, piece in enumerate(pieces)}
    built = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", "a"), ("a", "b")], byte_fallback=True))
    built.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    built.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    folder = tmp_path_factory.mktemp("sentencepiece")
    built.save(str(folder / "tokenizer.json"))
    return Tokenizer(folder)


@given(st.text(st.sampled_from("ab é\n你好🙂ß") | st.characters(codec="utf-8", exclude_characters="�")))
def test_pieces_are_whole_characters_and_join_to_the_decoded_text(tokenizer, text):
    tokens = tokenizer.prompt(text, add_special_tokens=False).tokens
    detokenizer = Detokenizer(tokenizer, starts_text=True)
    assert "".join(map(detokenizer.push, tokens)) + detokenizer.flush() == tokenizer.inner.decode(tokens)


@given(st.lists(st.integers(17, 300) | st.integers(17, 49200)))
def test_any_tokens_decode_as_the_library_decodes_them(real_tokenizer, tokens):
    detokenizer = Detokenizer(real_tokenizer, starts_text=True)
    assert "".join(map(detokenizer.push, tokens)) + detokenizer.flush() == real_tokenizer.inner.decode(tokens)


@pytest.fixture(scope="module")
def real_tokenizer(real_model):
    return Tokenizer(real_model)


@given(st.lists(st.text("abc", max_size=4)), st.lists(st.text("abc", min_size=1, max_size=5), min_size=1, max_size=3))
def test_text_is_cut_at_the_first_stop_and_none_of_it_leaks(pieces, stops):
    text = "".join(pieces)
    ends = ((end, stop) for end in range(len(text) + 1) for stop in sorted(stops, key=len, reverse=True))
    expected = next((text[: end - len(stop)] for end, stop in ends if text[:end].endswith(stop)), text)

    scanner, shown, fed = StopScanner(stops), "", ""
    for piece in pieces:
        shown, fed = shown + scanner.push(piece), fed + piece
        if scanner.found:
            break
        assert any(stop.startswith(fed[len(shown) :]) for stop in stops), "more is held back than could be a stop"
    else:
        shown += scanner.flush()
    assert shown == expected


def test_held_text_is_not_searched_again():
    class Counting(str):
        comparisons = 0

        def startswith(self, prefix):
            Counting.comparisons += 1
            return super().startswith(prefix)

    scanner = StopScanner(["-" * 511 + "x", Counting("-" + "y" * 511)])
    assert "".join(scanner.push("-") for _ in range(1000)) == "-" * 489
    assert Counting.comparisons <= 2000

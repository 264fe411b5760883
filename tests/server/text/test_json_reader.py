import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slotserve.server.text import json_reader
from slotserve.server.text.json_reader import JsonError, JsonReader

TEXTS = st.text(alphabet='\\"[]{}:,1é ', max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS,
    lambda inner: st.lists(inner, min_size=1) | st.dictionaries(TEXTS, inner, min_size=1),
)


def keys_and_values(value):
    if isinstance(value, dict):
        return sum(2 + keys_and_values(item) for item in value.values())
    return sum(1 + keys_and_values(item) for item in value) if isinstance(value, list) else 0


@given(VALUES, st.integers(1, 9))
def test_values_are_counted_exactly_wherever_the_text_is_cut(value, at_once):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_reader, "_SCANNED_AT_ONCE", at_once)
        reader = JsonReader()
        assert reader.read(json.dumps(value).encode()) == value
    assert reader.values == keys_and_values(value)


@pytest.mark.parametrize(
    ("make", "limit", "problem"),
    [
        (lambda count: b"[" * count + b"]" * count, 64, "nested more than 64"),
        (lambda count: json.dumps([[]] * (count - 1)).encode(), 100_000, "100000 objects and arrays"),
        (lambda count: json.dumps(dict.fromkeys(range(count))).encode(), 200_000, "200000 object members"),
        (lambda count: json.dumps([0] * count).encode(), 400_000, "400000 values"),
        (lambda count: json.dumps([1e308] * count).encode(), 65_536, "65536 numbers with a fraction"),
        (lambda count: b"9" * count, 400, "more than 400 digits"),
    ],
)
def test_each_limit_is_exact(make, limit, problem):
    assert JsonReader().read(make(limit)) == json.loads(make(limit))
    with pytest.raises(JsonError, match=problem):
        JsonReader().read(make(limit + 1))


def test_room_for_token_ids_is_no_room_for_strings():
    JsonReader(2**20).measure(json.dumps([0] * 2**20).encode())
    with pytest.raises(JsonError, match="400000 strings"):
        JsonReader(2**20).measure(json.dumps([""] * 400_001).encode())


def test_texts_share_a_readers_limits():
    reader, text = JsonReader(), json.dumps([[]] * 60_000).encode()
    reader.read(text)
    with pytest.raises(JsonError, match="objects and arrays"):
        reader.read(text)


@pytest.mark.parametrize("text", [b"1e999", b"NaN", b'"\\ud800"', b"[1,]", b"]" * 100 + b"[" * 100, b'"\xff"'])
def test_what_is_not_json_is_refused(text):
    with pytest.raises(JsonError, match="not valid JSON"):
        JsonReader().read(text)

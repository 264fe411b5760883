"""A released seed keeps its tokens. A failure here is a changed answer: mend the code, and never the record."""

import json

import pytest

from slotserve.backends.cpu.library import built_levels

from .facts import recorded
from .seeded import answers


@pytest.mark.parametrize("isa", [*built_levels(), "numpy"])
async def test_seeded_requests_keep_their_tokens(tmp_path, isa):
    assert await answers(tmp_path, isa) == recorded("tokens")


def test_each_case_has_an_answer_of_its_own():
    """Else its fields could be ignored unnoticed."""
    tokens = recorded("tokens")
    assert len(set(map(json.dumps, tokens.values()))) == len(tokens)

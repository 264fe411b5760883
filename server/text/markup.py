"""The parts of a format's markup that a vocabulary may hold as single tokens."""

import re

DSML = "\N{FULLWIDTH VERTICAL LINE}DSML\N{FULLWIDTH VERTICAL LINE}"  # DeepSeek's token, which stands inside its tags
MARKER = re.compile(rf"{DSML}|<(?!/?{DSML})[^<>\s]+>|\[/?[A-Z_]+\]")


def markers_in(*markup: str) -> frozenset[str]:
    return frozenset(marker for text in markup for marker in MARKER.findall(text))


def spellings(markup: str) -> tuple[str, ...]:
    """A piece of markup with all, some and none of the newlines that it begins with, which models do not keep to."""
    newlines = len(markup) - len(markup.lstrip("\n"))
    return tuple(markup[start:] for start in range(newlines + 1))

"""The types of request fields, each with its limit. A body is held to them before anything is built from it."""

from typing import Annotated, Any

from msgspec import Meta

from ....sampling.params import MAX_LOGIT_BIASES, MAX_STOP_IDS
from ...text.grammars import MAX_GRAMMAR_CHARACTERS, MAX_PATTERN_CHARACTERS
from ...text.template import MAX_RENDERED

MAX_ITEMS = 10_000  # messages, and a message's parts or calls
MAX_TOOLS = 256
MAX_STOPS = 64
MAX_STOP_LENGTH = 512
MAX_TOKEN_IDS = 2**22
MAX_ALLOWED_IDS = 2**18
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_LENGTH = 128

ITEMS = Meta(max_length=MAX_ITEMS)
MESSAGES = Meta(min_length=1, max_length=MAX_ITEMS)
TOOLS = Meta(max_length=MAX_TOOLS)

Name = Annotated[str, Meta(max_length=4096)]  # of a model, a caller, a salt and the like
Text = Annotated[str, Meta(max_length=MAX_RENDERED)]  # what may reach the prompt
ImageText = Annotated[str, Meta(max_length=2**25)]  # a URL or base64, with room for the largest image
Object = Annotated[dict[Text, Any], ITEMS]  # what it holds is bounded by `JsonReader`

TokenIds = Annotated[list[int], Meta(max_length=MAX_TOKEN_IDS)]
Prompts = Text | Annotated[list[int | Text | TokenIds], Meta(max_length=MAX_TOKEN_IDS)]
StopIds = Annotated[list[int], Meta(max_length=MAX_STOP_IDS)]
LogitBias = Annotated[dict[Annotated[str, Meta(max_length=32)], float], Meta(max_length=MAX_LOGIT_BIASES)]
Stop = Annotated[str, Meta(max_length=MAX_STOP_LENGTH)]
Stops = Annotated[list[Stop], Meta(max_length=MAX_STOPS)]
AllowedIds = Annotated[list[int], Meta(max_length=MAX_ALLOWED_IDS)]
BadWords = Annotated[list[Annotated[str, Meta(max_length=MAX_BAD_WORD_LENGTH)]], Meta(max_length=MAX_BAD_WORDS)]

Pattern = Annotated[str, Meta(max_length=MAX_PATTERN_CHARACTERS)]
GrammarText = Annotated[str, Meta(max_length=MAX_GRAMMAR_CHARACTERS)]
Choices = Annotated[list[GrammarText], Meta(max_length=2**16)]

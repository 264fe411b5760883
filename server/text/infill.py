"""Prompts for filling in the middle of a text, for models that have tokens for it."""

from typing import NamedTuple

from ...sampling import InvalidParameterError
from .tokenizer import Prompt, Tokenizer

_PREFIX = "{prefix}"
_SUFFIX = "{suffix}"
_LAYOUTS = (
    ("<|fim_prefix|>", _PREFIX, "<|fim_suffix|>", _SUFFIX, "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    ("<fim_prefix>", _PREFIX, "<fim_suffix>", _SUFFIX, "<fim_middle>"),  # StarCoder, Granite 3
    ("<fim-prefix>", _PREFIX, "<fim-suffix>", _SUFFIX, "<fim-middle>"),  # SantaCoder
    ("<|code_prefix|>", _PREFIX, "<|code_suffix|>", _SUFFIX, "<|code_middle|>"),  # GLM
    ("<｜fim▁begin｜>", _PREFIX, "<｜fim▁hole｜>", _SUFFIX, "<｜fim▁end｜>"),  # noqa: RUF001 - DeepSeek
    ("▁<PRE>", _PREFIX, "▁<SUF>", _SUFFIX, "▁<MID>"),  # Code Llama
    ("[SUFFIX]", _SUFFIX, "[PREFIX]", _PREFIX),  # Mistral
    ("<[fim-suffix]>", _SUFFIX, "<[fim-prefix]>", _PREFIX, "<[fim-middle]>"),  # Seed-Coder
)
# A middle ends with one of these, which a chat model's files need not list.
_ENDS = ("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|file_separator|>", "<file_sep>", "▁<EOT>")


class Infill(NamedTuple):
    prefix: str
    suffix: str


class InfillEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._ids = {text: id_ for id_, text in tokenizer.added_ids(set().union(*_LAYOUTS)).items()}
        self._layout = next((one for one in _LAYOUTS if set(one) <= {*self._ids, _PREFIX, _SUFFIX}), ())
        tokenizer.add_markers(self._layout)
        self.end_ids = frozenset(tokenizer.added_ids(_ENDS))

    def encode(self, source: Infill, *, add_special_tokens: bool, limit: int) -> Prompt:
        """The prompt, in which markers in either text are plain text. Tokenizing stops soon after `limit`."""
        if not self._layout:
            raise InvalidParameterError("suffix", "suffix needs a model with fill-in-the-middle tokens")
        tokenizer = self._tokenizer
        # SentencePiece puts a space before a text, and the suffix goes on from the middle with none.
        lead = "\n" if tokenizer.strips_leading_space else ""
        suffix = tokenizer.encode_as_text(lead + source.suffix, limit)
        lead_ids = tokenizer.encode_as_text(lead)
        texts = {
            _PREFIX: tokenizer.encode_as_text(source.prefix, limit),
            _SUFFIX: suffix[len(lead_ids) :] if suffix[: len(lead_ids)] == lead_ids else suffix,
        }
        empty = tokenizer.prompt("", add_special_tokens=add_special_tokens)
        tokens = list(empty.tokens[: empty.added])
        for part in self._layout:
            tokens += texts[part] if part in texts else [self._ids[part]]
        return Prompt(tokens, added=empty.added, is_partial=len(tokens) > limit)

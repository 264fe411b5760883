"""A model's tokenizer, chat template and generation defaults, read together."""

from dataclasses import replace
from pathlib import Path

from ...backends.checkpoint import Fields
from ...sampling.slots import MAX_END_IDS
from .chat import ChatEncoder
from .defaults import read_defaults
from .infill import InfillEncoder
from .template import ChatTemplate
from .tokenizer import Tokenizer


class ModelText:
    """All that a model's folder says about text."""

    def __init__(
        self,
        folder: Path,
        *,
        chat_template: Path | None = None,
        allow_markers: bool = False,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> None:
        self.tokenizer = Tokenizer(folder)
        self.folder = folder
        self.allows_markers = allow_markers
        self.template = template = ChatTemplate(folder, chat_template)
        self.infill = InfillEncoder(self.tokenizer)  # before the chat, which must know all the markers
        self.chat = ChatEncoder(
            self.tokenizer,
            template,
            allow_markers=allow_markers,
            tool_call_parser=tool_call_parser,
            reasoning_parser=reasoning_parser,
        )
        end_marker = template.special_tokens.get("eos_token")
        defaults = read_defaults(folder, self.tokenizer.inner.token_to_id(end_marker) if end_marker else None)
        self.defaults = replace(defaults, end_ids=self._turn_ends(defaults.end_ids))
        sentences = Fields.read(folder / "config_sentence_transformers.json", optional=True)
        prefixes = sentences.get("prompts", dict[str, str | None], {})
        self.default_prompt: str = prefixes.get(sentences.get("default_prompt_name", str, None)) or ""
        self._lowers_case = Fields.read(folder / "sentence_bert_config.json", optional=True).flag("do_lower_case")

    def for_embedding(self, text: str) -> str:
        """A text as sentence-transformers would embed it: after the default prompt, and in lower case if asked."""
        return self.in_its_case(self.default_prompt + text)

    def in_its_case(self, text: str) -> str:
        return text.lower() if self._lowers_case else text

    def end_ids(self, vocab_size: int) -> frozenset[int]:
        return frozenset(id_ for id_ in self.defaults.end_ids if 0 <= id_ < vocab_size)

    def _turn_ends(self, listed: frozenset[int]) -> frozenset[int]:
        """The model's end tokens, with those that end a turn of calls, and without any that only ends reasoning."""
        more = sorted(self.tokenizer.added_ids(self.chat.reply_format.calls.turn_ends).keys() - listed)
        return listed.union(more[: MAX_END_IDS - len(listed)]).difference(self.chat.reasoning_markers)

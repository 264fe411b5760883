"""A model's chat template, found wherever its files keep it and run in a sandbox."""

import json
from collections.abc import Iterable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ...backends import CheckpointError
from ...backends.checkpoint import read_text_settings
from ...backends.machine.threads import check_interrupt
from ...sampling import InvalidParameterError

MAX_RENDERED = 2**24  # characters; a template may repeat what it is given
MAX_INDENTED = 2**22
_TRIAL = "trial3f9a"


class ChatTemplate:
    def __init__(self, folder: Path, override: Path | None = None) -> None:
        self.special_tokens = _special_tokens(folder)
        file, self.sources = (override, {"default": _read(override)}) if override else _find_sources(folder)
        environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        try:
            self._templates = {name: environment.from_string(source) for name, source in self.sources.items()}
        except jinja2.TemplateSyntaxError as error:
            raise CheckpointError(f"{file}: the chat template is not valid, at line {error.lineno}: {error}") from None
        self._takes_only_parts = not self._shows(_TRIAL) and self._shows(_as_parts(_TRIAL))  # as SmolVLM's does

    def render(self, variables: Mapping[str, Any], max_length: int = MAX_RENDERED) -> str:
        name = "tool_use" if variables.get("tools") and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise InvalidParameterError(
                "messages", "this model has no chat template; use /v1/completions, or start with --chat-template"
            )
        if self._takes_only_parts:
            turns = [{**turn, "content": _as_parts(turn["content"])} for turn in variables["messages"]]
            variables = {**variables, "messages": turns}
        try:
            return _joined(self._templates[name].generate({**self.special_tokens, **variables}), max_length)
        except Exception as error:  # a template is a program, and fails as one on input that it did not expect
            raise InvalidParameterError(
                "messages", f"the model's chat template refused the messages: {error}"
            ) from None

    def _shows(self, content: object) -> bool:
        """Whether the trial's text comes out of a user's message with this content."""
        variables = {**self.special_tokens, "messages": [{"role": "user", "content": content}]}
        try:
            return _TRIAL in _joined(self._templates["default"].generate(variables), MAX_RENDERED)
        except Exception:
            return False


def _as_parts(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, which can be interrupted wherever a template looks into its input."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        check_interrupt()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        check_interrupt()
        return super().getitem(obj, argument)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it changes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _find_sources(folder: Path) -> tuple[Path, dict[str, str]]:
    if (file := folder / "chat_template.jinja").exists():
        named = {path.stem: _read(path) for path in folder.glob("additional_chat_templates/*.jinja")}
        return file, {**named, "default": _read(file)}
    for name in ("tokenizer_config.json", "chat_template.json"):
        config = read_text_settings(folder, name)
        found = config.get("chat_template", str | list[dict[str, str]], None)
        if isinstance(found, str) and found.strip():
            return config.file, {"default": found}
        if found and isinstance(found, list):
            return config.file, {entry.get("name", "default"): entry.get("template", "") for entry in found}
    return folder, {}


def _special_tokens(folder: Path) -> dict[str, str]:
    tokens = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        for key, value in read_text_settings(folder, name).values.items():
            text = value.get("content") if isinstance(value, dict) else value
            if key.endswith("_token") and isinstance(text, str):
                tokens[key] = text
    return tokens


def _read(file: Path) -> str:
    try:
        source = file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise CheckpointError(f"{file}: cannot be read: {error}") from None
    if not source.strip():
        raise CheckpointError(f"{file}: the chat template is empty")
    return source


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """The `tojson` filter. Jinja's own escapes for HTML and sorts keys, and models were trained on neither."""
    if options.get("indent") is None:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)
    # Indenting a deep value can make it a hundred times as long.
    return _joined(json.JSONEncoder(ensure_ascii=ensure_ascii, **options).iterencode(value), MAX_INDENTED)


def _joined(parts: Iterable[str], max_length: int) -> str:
    kept = []
    length = 0
    for part in parts:
        kept.append(part)
        length += len(part)
        if length > max_length:
            _refuse(f"they would take more than {max_length} characters")
    return "".join(kept)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)

"""Reads a JSON Lines file of prompts."""

import io
import json
from argparse import ArgumentTypeError
from pathlib import Path
from typing import Any

from .workloads import Prompt


def read_prompts(name: str) -> tuple[Prompt, ...]:
    try:
        data = Path(name).read_bytes()
        lines = io.StringIO(data.decode(json.detect_encoding(data)), newline=None)
    except (OSError, UnicodeError) as error:
        raise ArgumentTypeError(f"{name} cannot be read as UTF-8 text: {error}") from None
    prompts = []
    for number, line in enumerate(lines, 1):
        try:
            prompts += [_prompt(json.loads(line))] if line.strip() else []
        except json.JSONDecodeError as error:
            raise ArgumentTypeError(f"{name}, line {number}: not one JSON value: {error.msg}") from None
        except (ValueError, RecursionError) as error:
            raise ArgumentTypeError(f"{name}, line {number}: {error}") from None
    if not prompts:
        raise ArgumentTypeError(f"{name} holds no prompts")
    return tuple(prompts)


def _prompt(line: Any) -> Prompt:
    fields = line if isinstance(line, dict) else {"prompt": line}
    text, messages = fields.get("prompt"), fields.get("messages")
    if messages is None and isinstance(text, str):
        messages = [{"role": "user", "content": text}]
    elif text is not None or not (isinstance(messages, list) and messages):
        raise ValueError('needs either a string "prompt" or a list of "messages"')
    key = "max_tokens" if fields.get("output_tokens") is None else "output_tokens"
    length = fields.get(key)
    if length is not None and (type(length) not in (int, float) or length < 1 or length % 1):
        raise ValueError(f"{key} must be a whole number from 1 up, and is {json.dumps(length)[:40]}")
    return Prompt(messages, length and int(length))

"""Finds the field of a schema that llguidance refuses, since its errors do not say where they arose."""

import json
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any

from .enforceable import HOLDING
from .tools.schemas import Schema

MAX_TRIALS = 512
_DEFINING = ("$defs", "definitions")


async def locate(schemas: Mapping[str, str], problem_of: Callable[[Schema], Awaitable[str]]) -> str | None:
    """Describe the first problem in these schemas, which are JSON by the name of their tool, or else by ""."""
    for tool, text in schemas.items():
        root = json.loads(text)
        if problem := await problem_of(root):
            path = await _path_to(problem, root, problem_of)
            places = [f"the tool {tool!r}"] * bool(tool) + [f"the field {path[:200]!r}"] * bool(path)
            return f"in {', '.join(places)}: {problem}" if places else problem
    return None


async def _path_to(problem: str, root: Schema, problem_of: Callable[[Schema], Awaitable[str]]) -> str:
    """Go down into whichever part has the same problem by itself."""
    definitions = {key: root[key] for key in _DEFINING if key in root}
    path: list[str] = []
    seen = {id(root)}
    parts = _parts(root, root)
    while len(seen) < MAX_TRIALS and (found := next(parts, None)):
        name, part = found
        if isinstance(part, dict) and id(part) not in seen:
            seen.add(id(part))
            if await problem_of(part | definitions) == problem:
                path.append(name)
                parts = _parts(part, root)
    return ".".join(filter(None, path))


def _parts(node: Schema, root: Schema) -> Iterator[tuple[str, Any]]:
    if isinstance(properties := node.get("properties"), dict):
        yield from properties.items()
    for key in HOLDING:
        held = node.get(key)
        yield from (("", part) for part in (held if isinstance(held, list) else [held]))
    for key in _DEFINING:
        if isinstance(root.get(key), dict):
            yield "", root[key].get(str(node.get("$ref")).removeprefix(f"#/{key}/"))

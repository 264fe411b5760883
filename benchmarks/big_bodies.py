"""For every field of every route, bodies in which that field is as large as it can be.

They are made from the types that validate the bodies, so a new field is covered without a word here.
"""

import random
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, inspect

from slotserve.server.api.app import ROUTES

_HI = [{"role": "user", "content": "Hi"}]
_BASES = {
    "ChatBody": {"messages": _HI, "max_tokens": 1},
    "CompletionBody": {"prompt": "Hi", "max_tokens": 1},
    "ResponsesBody": {"input": "Hi", "max_output_tokens": 1},
    "MessagesBody": {"messages": _HI, "max_tokens": 1},
    "RerankBody": {"query": "hi", "documents": "hi"},
    "ScoreBody": {"queries": "hi", "documents": "hi"},
    "TokenizeBody": {"messages": _HI},
}
_UNITS = [".", "1", " ", "a", "cat ", "<|", "<|im_end|>", "é🙂", "\\", "\n", "[1e308,"]
_DISTINCT = 20_000  # items; a longer list repeats them, which is quicker to make
_SPARE_BYTES = 1024  # for the rest of the body


class Shape(NamedTuple):
    label: str
    make: Callable[[int], Any]  # a value of about that many bytes
    limit: int | None = None  # set where the value is to outgrow its type's limit
    is_counted: bool = False  # its items have one size, so a larger value has more of them


class Case(NamedTuple):
    path: str
    shape: Shape

    def __str__(self) -> str:
        return f"{self.path} {self.shape.label}"

    def body(self, size: int) -> bytes:
        return msgspec.json.encode(self.shape.make(size - _SPARE_BYTES))


def cases(seed: int = 0) -> Iterator[Case]:
    rng = random.Random(seed)
    for route in ROUTES:
        if route.body:
            base = _BASES.get(route.body.__name__, {})
            others = [*getattr(route.body, "not_offered", ()), "unknown"]
            shapes = [
                *_fields(inspect.type_info(route.body), rng, base),
                *(_member(rng.choice(list(_anything(rng))), name, base) for name in others),
                Shape("unknown names", lambda size, base=base: dict.fromkeys(map(str, range(size // 45))) | base),
            ]
            yield from (Case(route.path, shape) for shape in shapes)


def _shapes(kind: inspect.Type, rng: random.Random) -> Iterator[Shape]:
    match kind:
        case inspect.UnionType():
            for member in kind.types:
                yield from _shapes(member, rng)
        case inspect.StructType():
            yield from _fields(kind, rng, {})
        case inspect.StrType():
            unit = rng.choice(_UNITS)
            yield Shape(f"={unit!r}", lambda size: _text(unit, size), kind.max_length)
            if kind.max_length < 2**20:
                yield Shape(f"={unit!r} at its limit", lambda size: _text(unit, size)[: kind.max_length])
        case inspect.ListType():
            yield from _items(kind, rng)
        case inspect.DictType():
            value = _least(kind.value_type)
            yield Shape("{many}", lambda size: _keys(size // 16, value), kind.max_length)
            yield Shape("{at its limit}", lambda size: _keys(min(size // 16, kind.max_length), value))
            yield Shape("{key}", lambda size: {"1" * size: value})
            yield from (_member(shape, "1", {}) for shape in _shapes(kind.value_type, rng))
        case inspect.AnyType():
            yield from rng.sample(list(_anything(rng)), 2)
        case inspect.IntType() | inspect.FloatType():
            yield Shape("=digits", lambda size: Raw(b"1" * size))
        case inspect.LiteralType():
            yield Shape("=another", lambda size: "x" * size)


def _fields(kind: inspect.StructType, rng: random.Random, base: dict[str, Any]) -> Iterator[Shape]:
    for field in kind.fields:
        rest = {**_least(kind), **base}
        if field.name == "prompt":  # it excludes them
            rest.pop("messages", None)
        yield from (_member(shape, field.name, rest) for shape in _shapes(field.type, rng))


def _member(shape: Shape, name: str, rest: dict[str, Any]) -> Shape:
    return shape._replace(label=f".{name}{shape.label}", make=lambda size: {**rest, name: shape.make(size)})


def _items(kind: inspect.ListType, rng: random.Random) -> Iterator[Shape]:
    for label, item in _typical(kind.item_type):
        many = partial(_list_of, item)
        yield Shape(f"[many {label}]", many, kind.max_length)
        yield Shape(f"[{label} of 2 kB]", lambda size, many=many: many(size, size // 2048), is_counted=True)
        if kind.max_length < 2**20:
            yield Shape(f"[{label} to the limit]", partial(many, most=kind.max_length))
    for shape in _shapes(kind.item_type, rng):
        yield shape._replace(label=f"[]{shape.label}", make=lambda size, shape=shape: [shape.make(size)])


def _list_of(item: Callable[[int, int], Any], size: int, most: int = 2**63) -> Raw:
    """As many items as fit, or else `most` that are padded to fill the size."""
    least = len(msgspec.json.encode(item(_DISTINCT, 0))) + 1
    count = min(size // least, most)
    run = msgspec.json.encode([item(index, size // count - least) for index in range(min(count, _DISTINCT))])[1:-1]
    return Raw(b"[%b]" % b",".join([run] * max(count // _DISTINCT, 1)))


def _typical(kind: inspect.Type) -> Iterator[tuple[str, Callable[[int, int], Any]]]:
    """Ways to make a list's items, from an index and the bytes that each may add."""
    match kind:
        case inspect.UnionType():
            for member in kind.types:
                yield from _typical(member)
        case inspect.IntType():
            yield "ids", lambda index, room: 300 + index % 600
            yield "ids of one hash", lambda index, room: (2**61 - 1) * index
        case inspect.StrType():
            yield "texts", lambda index, room: f"{index}{'.' * min(room, kind.max_length - 8)}"
        case inspect.StructType():
            text = next((field.name for field in kind.fields if field.name in ("content", "text", "description")), None)
            tag = next((field for field in kind.fields if _literals(field.type)), None)
            least = _least(kind)
            for value in _literals(tag.type) if tag else [None]:

                def item(index: int, room: int, value: str | None = value) -> dict[str, Any]:
                    made = {**least, tag.name: value} if tag else dict(least)
                    if "name" in least:
                        made["name"] = f"f{index}"
                    if "function" in least:
                        made["function"] = {"name": f"f{index}", "description": "." * room, "arguments": "{}"}
                    return {**made, text: "." * room} if text else made

                yield value or kind.cls.__name__, item
        case _:
            yield "alike", lambda index, room: [1] if isinstance(kind, inspect.ListType) else _least(kind)


def _anything(rng: random.Random) -> Iterator[Shape]:
    unit = rng.choice(_UNITS)
    yield Shape(f"={unit!r}", lambda size: _text(unit, size))
    yield Shape("=keys", lambda size: _keys(min(size // 12, 190_000), 0))
    yield Shape("=depth", lambda size: Raw(b"[" * (size // 2) + b"]" * (size // 2)))
    for item, most in [
        (b"1e308", 65_000),
        (b"9" * 400, 2**63),
        (b'"ab"', 390_000),
        (b"[1]", 99_000),
        (b"300", 390_000),
    ]:
        for count in {most, 2**63}:
            yield Shape(
                f"={item[:5].decode()}s{' to the limit' if count < 2**63 else ''}",
                lambda size, item=item, count=count: Raw(
                    b"[%b]" % b",".join([item] * min(size // (len(item) + 1), count))
                ),
            )


def _least(kind: inspect.Type) -> Any:
    match kind:
        case inspect.UnionType():
            return _least(kind.types[0])
        case inspect.StructType():
            return {field.name: _least(field.type) for field in kind.fields if field.required}
        case inspect.ListType():
            return [_least(kind.item_type)]
        case inspect.DictType():
            return {}
        case inspect.LiteralType():
            return kind.values[-1]
        case inspect.StrType():
            return "a"
    return 1


def _literals(kind: inspect.Type) -> tuple[Any, ...]:
    members = kind.types if isinstance(kind, inspect.UnionType) else [kind]
    return next((member.values for member in members if isinstance(member, inspect.LiteralType)), ())


def _text(unit: str, size: int) -> str:
    return unit * (size // (len(msgspec.json.encode(unit)) - 2))


@cache
def _keys(count: int, value: Any) -> Raw:
    return Raw(msgspec.json.encode(dict.fromkeys(map(str, range(count)), value)))

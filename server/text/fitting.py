"""Finds a shape of a conversation in which a template loses none of its text.

Templates drop turns silently, and what they drop depends on the turns around. So each conversation is tried first with
a short label in place of each text, and the labels that come out are counted.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import count, product
from typing import Any, NamedTuple

from ...sampling import InvalidParameterError
from .tools.formats import Tool
from .turns import Message, one_system_turn, one_user_turn, plain_turns, text_before_calls, text_in_results

Variables = dict[str, Any]
Rewrite = Callable[[list[Message]], list[Message]]

_LABEL = re.compile(r"label(\d+)x", re.IGNORECASE)


class Shape(NamedTuple):
    rewrites: tuple[Rewrite, ...] = ()
    folds_system: bool = False  # into the first user turn, once any description of the tools has joined it

    def applied_to(self, messages: list[Message]) -> list[Message]:
        for rewrite in self.rewrites:
            messages = rewrite(messages) or messages
        return messages


TRANSCRIPT = Shape((one_user_turn,), folds_system=True)


def shapes(*, may_split_calls: bool) -> list[Shape]:
    """The shapes that keep the turns apart, with those that change least first."""
    for_calls: list[list[Rewrite]] = [[], [text_before_calls], [text_in_results]]
    if not may_split_calls:
        for_calls.remove([text_before_calls])
    for_system: list[tuple[list[Rewrite], bool]] = [([], False), ([one_system_turn], False), ([one_system_turn], True)]
    for_order: list[list[Rewrite]] = [[], [plain_turns]]
    return [
        Shape((*system, *order, *calls), folds)
        for calls, (system, folds), order in product(for_calls, for_system, for_order)
    ]


def lossless_shape(
    messages: list[Message],
    tools: Sequence[Tool],
    candidates: Sequence[Shape],
    variables_of: Callable[[list[Message], Sequence[Tool], Shape], Variables],
    template: Callable[[Variables], str],
) -> Shape | None:
    """The first shape in which the template shows the tools and every text."""
    numbers = count()
    labels = (f"label{number}x" for number in numbers)
    labelled = [_labelled(message, labels) for message in messages]
    probes = [Tool("probe", next(labels))] if tools else []
    expected = set(map(str, range(next(numbers))))
    tried: list[Variables] = []
    for shape in candidates:
        if (variables := variables_of(labelled, probes, shape)) in tried:
            continue
        tried.append(variables)
        try:
            if expected <= set(_LABEL.findall(template(variables))):
                return shape
        except InvalidParameterError:
            continue
    return None


def _labelled(message: Message, labels: Iterator[str]) -> Message:
    """A message with labels for its text and arguments. Reasoning gets none, since models expect to lose it."""
    labelled = {**message, "content": next(labels) if message["content"].strip() else message["content"]}
    if calls := message.get("tool_calls"):
        labelled["tool_calls"] = [
            {**call, "function": {**call["function"], "arguments": {"key": next(labels)}}} for call in calls
        ]
    return labelled

"""Whether a reply can begin with reasoning."""

import enum

THINK = "<think>"
END_THINK = "</think>"


class Reasoning(enum.Enum):
    NONE = enum.auto()
    POSSIBLE = enum.auto()  # the model may open it
    OPEN = enum.auto()  # the template has opened it


def reasoning_after(prompt: str, template_source: str) -> Reasoning:
    if THINK not in template_source and END_THINK not in template_source:
        return Reasoning.NONE
    ending = prompt[-64:].rstrip()
    if ending.endswith(THINK):
        return Reasoning.OPEN
    return Reasoning.NONE if ending.endswith(END_THINK) else Reasoning.POSSIBLE

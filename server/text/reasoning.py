"""How each model family sets its reasoning apart, and whether a reply can begin with it."""

import enum
from dataclasses import dataclass

from .markup import markers_in


class Reasoning(enum.Enum):
    NONE = enum.auto()
    POSSIBLE = enum.auto()  # the model may open it
    OPEN = enum.auto()  # the template has opened it


@dataclass(frozen=True)
class ReasoningFormat:
    start: str
    end: str  # once the model has written this, or been made to, its answer or its calls follow
    answer_start: str = ""  # around the text of the answer
    answer_end: str = ""
    field: str = "reasoning_content"  # where the template looks for an earlier turn's reasoning
    sign: str = ""  # what a template must hold as well, to count as using the format

    @property
    def markers(self) -> frozenset[str]:
        return markers_in(self.start, self.end, self.answer_start, self.answer_end)

    def after(self, prompt: str) -> Reasoning:
        ending = prompt[-64:].rstrip()
        if ending.endswith(self.start):
            return Reasoning.OPEN
        if self is CHANNELS:  # anywhere else, the prompt ends inside a message
            return Reasoning.POSSIBLE if ending.endswith("<|start|>assistant") else Reasoning.NONE
        return Reasoning.NONE if ending.endswith(self.end.strip()) else Reasoning.POSSIBLE


THINK = ReasoningFormat("<think>", "</think>")
ERNIE_THINK = ReasoningFormat("<think>", "</think>", "<response>\n", "\n</response>", "thoughts", sign="<response>\n")
MISTRAL_THINK = ReasoningFormat("[THINK]", "[/THINK]")
SEED_THINK = ReasoningFormat("<seed:think>", "</seed:think>")
GEMMA_THOUGHT = ReasoningFormat("<|channel>thought", "\n<channel|>")
CHANNELS = ReasoningFormat(  # Harmony's
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    "<|channel|>final<|message|>",
    field="thinking",
    sign="<|channel|>",
)

_THINKERS = "deepseek_r1 deepseek_v3 deepseek_v4 glm45 glm47 kimi_k2 mimo minimax_m2 nemotron_v3 olmo3 qwen3 step3p5"
REASONING_PARSERS = {  # by vLLM's names
    **dict.fromkeys(_THINKERS.split(), THINK),
    "minimax_m2_append_think": THINK,
    "ernie45": ERNIE_THINK,
    "gemma4": GEMMA_THOUGHT,
    "mistral": MISTRAL_THINK,
    "openai_gptoss": CHANNELS,
    "seed_oss": SEED_THINK,
}


def reasoning_format_of(template: str) -> ReasoningFormat | None:
    """The format that a template uses, from its source and a sample of what it writes."""
    for form in (CHANNELS, GEMMA_THOUGHT, MISTRAL_THINK, SEED_THINK, ERNIE_THINK, THINK):
        marks = (form.start, form.end.strip())
        if form.sign in template and (form is CHANNELS or any(mark in template for mark in marks)):
            return form
    return None

"""How each model family writes a tool call, and which way a template expects."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from ..markup import DSML, markers_in
from .syntax import GEMMA_VALUES, JSON, KEYWORDS, Literals, Own, Tags

NAME = "NAME"  # stands in a head for the tool's name
ID = "NUMBER"  # and for the call's number or id


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description}
        return {"type": "function", "function": {**function, "parameters": self.parameters or NO_PARAMETERS}}


NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


class Call(NamedTuple):
    head: str
    arguments: Literals | Tags = JSON
    tail: str = ""


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """A message's calls are `opener`, each call with `separator` between them, and `closer`."""

    signs: tuple[str, ...]  # a template that holds them all uses the format
    lead: str = ""  # newlines that the template puts between text and the opener
    opener: str = ""  # without one, a call can only begin the message
    call: Call
    separator: str | None = None  # None where a message holds only one call
    closer: str = ""
    listed: bool = False  # the calls stand in square brackets
    other_calls: tuple[Call, ...] = ()  # read, and never written
    other_openers: tuple[str, ...] = ()  # likewise, and only before the name of a tool that is not enforced
    turn_ends: tuple[str, ...] = ()  # tokens that end the model's turn, which its files may not list
    ids: Literal["any", "short", "numbered"] = "any"  # what the template needs: nine characters, or functions.NAME:0

    @cached_property
    def markers(self) -> frozenset[str]:
        calls = (self.call, *self.other_calls)
        parts = (part for call in calls for part in (call.head, call.tail, *call.arguments.markup))
        return markers_in(self.opener, self.closer, *self.turn_ends, *parts)

    def write(self, calls: Sequence[tuple[str, Any]], own: Own = str) -> str:
        """Calls, each a name and its arguments, as the model would write them."""
        head, syntax, tail = self.call
        written = own("\n" if self.separator is None else self.separator).join(
            own(head).replace(ID, str(number)).replace(NAME, name) + syntax.write(arguments, own) + own(tail)
            for number, (name, arguments) in enumerate(calls)
        )
        return f"{own(self.opener)}{f'[{written}]' if self.listed else written}{own(self.closer)}"


_WITH_ARGUMENTS = Call('{"name": "NAME", "arguments": ', tail="}")
_WITH_PARAMETERS = Call('{"name": "NAME", "parameters": ', tail="}")
_FUNCTION = Call("\n<function=NAME>", Tags("\n<parameter=KEY>\n", "\n</parameter>", python_words=True), "\n</function>")

# Arguments in JSON

HERMES = CallFormat(
    signs=("<tool_call>",),
    opener="<tool_call>",
    call=_WITH_ARGUMENTS._replace(head=f"\n{_WITH_ARGUMENTS.head}"),
    separator="\n</tool_call>\n<tool_call>",
    closer="\n</tool_call>",
    other_calls=(_WITH_PARAMETERS, _FUNCTION, Call(f"```json\n{_WITH_ARGUMENTS.head}", tail="}\n```")),
)
LLAMA = CallFormat(
    signs=("ipython",),
    call=_WITH_PARAMETERS,
    other_calls=(_WITH_ARGUMENTS, Call('{"type": "function", ' + _WITH_PARAMETERS.head[1:], tail="}")),
)
MISTRAL_LIST = CallFormat(
    signs=("[TOOL_CALLS]",), opener="[TOOL_CALLS]", call=_WITH_ARGUMENTS, separator=", ", listed=True, ids="short"
)
MISTRAL = CallFormat(
    signs=("[ARGS]",),
    opener="[TOOL_CALLS]",
    call=Call("NAME[ARGS]"),
    separator="[TOOL_CALLS]",
    other_calls=(Call("NAME[CALL_ID]NUMBER[ARGS]"), Call("NAME"), _WITH_ARGUMENTS),
    ids="short",
)
GLM = CallFormat(signs=("<|observation|>",), call=Call("NAME\n"))
PHI = CallFormat(
    signs=("<|/tool|>",),
    opener="<|tool_call|>",
    call=_WITH_ARGUMENTS,
    separator=", ",
    closer="<|/tool_call|>",
    listed=True,
    other_calls=(_WITH_PARAMETERS,),
    other_openers=("functools",),
)
FUNCTOOLS = replace(PHI, signs=("functools[",), opener="functools", closer="", other_openers=())
KIMI = CallFormat(
    signs=("<|tool_calls_section_begin|>",),
    opener="<|tool_calls_section_begin|>",
    call=Call("<|tool_call_begin|>functions.NAME:NUMBER<|tool_call_argument_begin|>", tail="<|tool_call_end|>"),
    separator="",
    closer="<|tool_calls_section_end|>",
    other_calls=(Call("<|tool_call_begin|>NAME:NUMBER<|tool_call_argument_begin|>", tail="<|tool_call_end|>"),),
    other_openers=("<|tool_call_begin|>",),
    ids="numbered",
)
HARMONY = CallFormat(
    signs=("<|channel|>", "<|message|>"),
    call=Call("<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>"),
    other_calls=(Call(" to=functions.NAME<|channel|>commentary json<|message|>"),),
    turn_ends=("<|call|>", "<|return|>"),
)


def _deepseek(words: str) -> str:
    bar = "\N{FULLWIDTH VERTICAL LINE}"
    return f"<{bar}{words}{bar}>".replace(" ", "\N{LOWER ONE EIGHTH BLOCK}")


_BEGIN, _SEP, _END = map(_deepseek, ("tool call begin", "tool sep", "tool call end"))
DEEPSEEK_V31 = CallFormat(
    signs=(_SEP,),
    opener=_deepseek("tool calls begin"),
    call=Call(f"{_BEGIN}NAME{_SEP}", tail=_END),
    separator="",
    closer=_deepseek("tool calls end"),
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31,
    signs=(_SEP, "```json"),
    call=Call(f"{_BEGIN}function{_SEP}NAME\n```json\n", tail=f"\n```{_END}"),
    separator="\n",
    other_calls=(DEEPSEEK_V31.call,),
)

# Arguments in other literals

GEMMA = CallFormat(
    signs=("<|tool_call>",),
    opener="<|tool_call>",
    call=Call("call:NAME", GEMMA_VALUES),
    separator="<tool_call|><|tool_call>",
    closer="<tool_call|>",
    turn_ends=("<|tool_response>", "<turn|>"),
)
LFM = CallFormat(
    signs=("<|tool_call_start|>",),
    opener="<|tool_call_start|>",
    call=Call("NAME", KEYWORDS),
    separator=", ",
    closer="<|tool_call_end|>",
    listed=True,
    other_calls=(_WITH_ARGUMENTS,),
)

# Arguments in tags

QWEN_XML = replace(
    HERMES,
    signs=("<tool_call>", "<function=", "<parameter="),
    lead="\n\n",
    call=_FUNCTION,
    other_calls=(_WITH_ARGUMENTS,),
    other_openers=("<function=",),
)
SEED = CallFormat(
    signs=("<seed:tool_call>",),
    lead="\n\n",
    opener="<seed:tool_call>",
    call=_FUNCTION._replace(arguments=Tags("\n<parameter=KEY>", "</parameter>", python_words=True)),
    separator="\n</seed:tool_call>\n<seed:tool_call>",
    closer="\n</seed:tool_call>",
)
GLM_47 = CallFormat(
    signs=("<tool_call>", "<arg_key>"),
    opener="<tool_call>",
    call=Call("NAME", Tags("<arg_key>KEY</arg_key><arg_value>", "</arg_value>"), "</tool_call>"),
    separator="<tool_call>",
    other_calls=(_WITH_ARGUMENTS._replace(tail="}</tool_call>"),),
    turn_ends=("<|observation|>",),
)
GLM_45 = replace(
    GLM_47,
    signs=("<tool_call>", "</arg_key>\n<arg_value>"),
    lead="\n",
    call=Call("NAME", Tags("\n<arg_key>KEY</arg_key>\n<arg_value>", "</arg_value>"), "\n</tool_call>"),
    separator="\n<tool_call>",
)


def _invoking(wrapper: str, prefix: str, lead: str, *, says_type: bool) -> CallFormat:
    key = f'\n<{prefix}parameter name="KEY"'
    end = f"</{prefix}parameter>"
    tags = Tags(f'{key} string="true">', end, f'{key} string="false">') if says_type else Tags(f"{key}>", end)
    return CallFormat(
        signs=(f"<{wrapper}>",),
        lead=lead,
        opener=f"<{wrapper}>",
        call=Call(f'\n<{prefix}invoke name="NAME">', tags, f"\n</{prefix}invoke>"),
        separator="",
        closer=f"\n</{wrapper}>",
        other_openers=(f"<{prefix}invoke name=",),
    )


MINIMAX = _invoking("minimax:tool_call", "", "\n", says_type=False)
DEEPSEEK_V32 = _invoking(f"{DSML}function_calls", DSML, "\n\n", says_type=True)
DEEPSEEK_V4 = _invoking(f"{DSML}tool_calls", DSML, "\n\n", says_type=True)
DEEPSEEK_V41 = _invoking(f"{DSML} calls", f"{DSML} ", "\n\n", says_type=True)

# The first whose signs are in the template is taken. Early LFM2 templates list tools, and never write a call.
_FORMATS = (
    *(HARMONY, GEMMA, KIMI, LFM, MINIMAX, SEED, DEEPSEEK_V32, DEEPSEEK_V4, DEEPSEEK_V41, DEEPSEEK_V3, DEEPSEEK_V31),
    *(GLM_45, GLM_47, QWEN_XML, HERMES, MISTRAL, MISTRAL_LIST, FUNCTOOLS, PHI, GLM, LLAMA),
    replace(LFM, signs=("List of tools: ", "<|im_start|>")),
)

TOOL_CALL_PARSERS = {  # by vLLM's names. Where one stands for several, the template chooses, and else the last is taken
    "deepseek_v3": (DEEPSEEK_V3,),
    "deepseek_v31": (DEEPSEEK_V31,),
    "deepseek_v32": (DEEPSEEK_V32,),
    "deepseek_v4": (DEEPSEEK_V41, DEEPSEEK_V4),
    "ernie45": (HERMES,),
    "gemma4": (GEMMA,),
    "glm45": (GLM_47, GLM_45),
    "glm47": (GLM_45, GLM_47),
    "hermes": (HERMES,),
    "kimi_k2": (KIMI,),
    "lfm2": (LFM,),
    "llama3_json": (LLAMA,),
    "llama4_json": (LLAMA,),
    "mimo": (QWEN_XML,),
    "minimax_m2": (MINIMAX,),
    "mistral": (MISTRAL_LIST, MISTRAL),
    "openai": (HARMONY,),
    "phi4_mini_json": (FUNCTOOLS, PHI),
    "qwen3_coder": (QWEN_XML,),
    "qwen3_xml": (QWEN_XML,),
    "seed_oss": (SEED,),
}


def format_of(template: str, parser: str | None = None) -> CallFormat | None:
    """The format that a template uses, from its source and a sample of what it writes, or the one that is named."""
    found = next((form for form in _FORMATS if all(sign in template for sign in form.signs)), None)
    return found if parser is None or found in TOOL_CALL_PARSERS[parser] else TOOL_CALL_PARSERS[parser][-1]

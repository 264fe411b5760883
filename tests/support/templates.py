"""Small templates of our own that use each family's markup, on a tokenizer that has its control tokens."""

import json
import re

import tokenizers

from .checkpoints import add_text_files

_TURNS = "{%% for m in messages %%}<|im_start|>{{ m.role }}\n%s<|im_end|>\n{%% endfor %%}"
_TOOLS = "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"
_START = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
_CALLS = "{{ m.content }}{%% for c in m.tool_calls %%}%s{%% endfor %%}"
_NINE = "{% if m.role == 'tool' and m.tool_call_id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
_NAME, _JSON = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
_OBJECT = '{"name": "' + _NAME + '", "arguments": ' + _JSON + "{{ '}' }}"
_BARE = "{{ v if v is string else v | tojson }}"
_PYTHON_BARE = "{{ v | tojson if v is iterable and v is not string else v }}"
_COMMA = "{{ ', ' if not loop.last }}"
_GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for k, w in v | dictsort %}{{ k }}:{{ value(w) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is iterable %}[{% for w in v %}{{ value(w) }}{{ ',' if not loop.last }}"
    "{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
BAR = "\N{FULLWIDTH VERTICAL LINE}"
DSML = f"{BAR}DSML{BAR}"


def _each(argument):
    return "{% for k, v in c.function.arguments | items %}" + argument + "{% endfor %}"


def _deepseek(text):
    return re.sub(r"<tool [a-z ]+>", lambda tag: f"<{BAR}{tag[0][1:-1].replace(' ', '▁')}{BAR}>", text)


def _template(call, before="", between="", after="", start=""):
    """A template that writes `before` a message's calls, `between` two and `after` them all."""
    calls = (
        f"{{% if loop.first %}}{before}{{% else %}}{between}{{% endif %}}{call}{{% if loop.last %}}{after}{{% endif %}}"
    )
    kept = calls.replace("%}\n", "%}\n\n")  # Jinja takes a newline off after each block
    return start + _TOOLS + _TURNS % (_CALLS % kept) + _START


def _invoking(wrapper, prefix, attribute=""):
    parameter = f'\n<{prefix}parameter name="{{{{ k }}}}"{attribute}>{_BARE}</{prefix}parameter>'
    invoke = f'\n<{prefix}invoke name="{_NAME}">{_each(parameter)}\n</{prefix}invoke>'
    return _template(invoke, f"<{wrapper}>", after=f"\n</{wrapper}>")


_SAYS_TYPE = ' string="{{ (v is string) | tojson }}"'
_QWEN_ARGUMENTS = _each("\n<parameter={{ k }}>\n" + _PYTHON_BARE + "\n</parameter>")
_SEED_ARGUMENTS = _each("\n<parameter={{ k }}>" + _PYTHON_BARE + "</parameter>")
_GLM_ARGUMENTS = _each("\n<arg_key>{{ k }}</arg_key>\n<arg_value>" + _BARE + "</arg_value>")
_KEYWORDS = _each("{{ k }}={{ v if v is none or v is boolean else v | tojson }}" + _COMMA)

TEMPLATES = {
    "hermes": _template(f"<tool_call>\n{_OBJECT}\n</tool_call>", between="\n"),
    "llama": _template(_OBJECT.replace('"arguments"', '"parameters"'), start="{# ipython #}"),
    "mistral_list": _template(_OBJECT, "[TOOL_CALLS][", ", ", "]").replace(
        "{{ m.content }}", _NINE + "{{ m.content }}"
    ),
    "mistral": _template(f"[TOOL_CALLS]{_NAME}[ARGS]{_JSON}").replace("{{ m.content }}", _NINE + "{{ m.content }}"),
    "glm": "{# <|observation|> #}" + _TOOLS + _TURNS % "{{ m.metadata }}\n{{ m.content }}" + _START,
    "phi": _template(_OBJECT, "<|tool_call|>[", ", ", "]<|/tool_call|>", start="{# <|/tool|> #}"),
    "functools": _template(_OBJECT, "functools[", ", ", "]"),
    "kimi": _template(
        f"<|tool_call_begin|>{{{{ c.id }}}}<|tool_call_argument_begin|>{_JSON}<|tool_call_end|>",
        "<|tool_calls_section_begin|>",
        after="<|tool_calls_section_end|>",
    ),
    "deepseek_v3": _deepseek(
        _template(
            f"<tool call begin>function<tool sep>{_NAME}\n```json\n{_JSON}\n```<tool call end>",
            *("<tool calls begin>", "\n", "<tool calls end>"),
        )
    ),
    "deepseek_v31": _deepseek(
        _template(
            f"<tool call begin>{_NAME}<tool sep>{_JSON}<tool call end>", "<tool calls begin>", "", "<tool calls end>"
        )
    ),
    "harmony": _TOOLS
    + "{% for m in messages %}<|start|>{{ m.role }}{% for c in (m.tool_calls or [])[:1] %}"
    + f" to=functions.{_NAME}<|channel|>commentary json<|message|>{_JSON}<|call|>"
    + "{% else %}<|channel|>final<|message|>{{ m.content }}<|end|>{% endfor %}{% endfor %}"
    + "{% if add_generation_prompt %}<|start|>assistant{% endif %}",
    "gemma": _template(
        f"<|tool_call>call:{_NAME}{{{{ value(c.function.arguments) }}}}<tool_call|>", start=_GEMMA_VALUE
    ),
    "lfm": _template(f"{_NAME}({_KEYWORDS})", "<|tool_call_start|>[", ", ", "]<|tool_call_end|>"),
    "qwen_xml": _template(f"<tool_call>\n<function={_NAME}>{_QWEN_ARGUMENTS}\n</function>\n</tool_call>", between="\n"),
    "seed": _template(
        f"<seed:tool_call>\n<function={_NAME}>{_SEED_ARGUMENTS}\n</function>\n</seed:tool_call>", between="\n"
    ),
    "glm_45": _template(f"<tool_call>{_NAME}{_GLM_ARGUMENTS}\n</tool_call>", between="\n"),
    "glm_47": _template(f"<tool_call>{_NAME}{_GLM_ARGUMENTS}</tool_call>".replace("\n", "")),
    "minimax": _invoking("minimax:tool_call", ""),
    "deepseek_v32": _invoking(f"{DSML}function_calls", DSML, _SAYS_TYPE),
    "deepseek_v4": _invoking(f"{DSML}tool_calls", DSML, _SAYS_TYPE),
    "deepseek_v41": _invoking(f"{DSML} calls", f"{DSML} ", _SAYS_TYPE),
}
THINKING = (
    _template("<tool_call>{{ c.function | tojson }}</tool_call>")
    + "{% if enable_thinking is false %}<think></think>{% elif opened %}<think>\n{% endif %}"
)
CONTROL_TOKENS = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<think>", "</think>"]


def control_tokens_of(template):
    """The markers in a template that a family's vocabulary would hold."""
    found = re.findall(rf"{DSML}|<(?!/?(?:{DSML}|function|parameter|invoke))[^<>\s{{}}]+>|\[/?[A-Z_]+\]", template)
    return [token for token in dict.fromkeys(found) if not token.startswith("<|im_")]


def text_files_with(folder, real_model, template, *, control_tokens=True):
    """The control tokens take over the ids of markers that the real tokenizer never uses."""
    folder.mkdir(exist_ok=True)
    add_text_files(folder, real_model)
    (folder / "chat_template.jinja").write_text(template)
    if control_tokens:
        file = folder / "tokenizer.json"
        text, spare = file.read_text(), tokenizers.Tokenizer.from_file(str(file)).id_to_token
        for id_, token in enumerate(dict.fromkeys([*CONTROL_TOKENS, *control_tokens_of(template)]), 3):
            text = text.replace(f'"{spare(id_)}"', json.dumps(token))
        file.write_text(text)
    return folder

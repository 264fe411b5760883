"""Small templates of our own that use each family's markup, on a tokenizer that has its control tokens."""

import tokenizers

from .checkpoints import add_text_files

_TURNS = "{%% for m in messages %%}<|im_start|>{{ m.role }}\n%s<|im_end|>\n{%% endfor %%}"
_TOOLS = "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"
_START = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
_CALLS = "{{ m.content }}{%% for c in m.tool_calls %%}%s{%% endfor %%}"
_NINE = "{% if m.role == 'tool' and m.tool_call_id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"

TEMPLATES = {
    "hermes": _TOOLS + _TURNS % (_CALLS % "<tool_call>{{ c.function | tojson }}</tool_call>") + _START,
    "llama": "{# ipython #}" + _TOOLS + _TURNS % (_CALLS % "{{ c.function | tojson }}") + _START,
    "mistral_list": _TOOLS + _TURNS % (_NINE + _CALLS % "[TOOL_CALLS][{{ c.function | tojson }}]") + _START,
    "mistral": _TOOLS
    + _TURNS % (_NINE + _CALLS % "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments }}")
    + _START,
    "glm": "{# <|observation|> #}" + _TOOLS + _TURNS % "{{ m.metadata }}\n{{ m.content }}" + _START,
}
THINKING = TEMPLATES["hermes"] + "{% if enable_thinking is false %}<think></think>{% elif opened %}<think>\n{% endif %}"
CONTROL_TOKENS = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<think>", "</think>"]


def text_files_with(folder, real_model, template, *, control_tokens=True):
    """The control tokens take over the ids of markers that the real tokenizer never uses."""
    folder.mkdir(exist_ok=True)
    add_text_files(folder, real_model)
    (folder / "chat_template.jinja").write_text(template)
    if control_tokens:
        file = folder / "tokenizer.json"
        text, spare = file.read_text(), tokenizers.Tokenizer.from_file(str(file)).id_to_token
        for id_, token in enumerate(CONTROL_TOKENS, 3):
            text = text.replace(f'"{spare(id_)}"', f'"{token}"')
        file.write_text(text)
    return folder

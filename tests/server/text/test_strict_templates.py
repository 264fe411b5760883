"""Templates that refuse or drop turns which the APIs allow."""

import pytest

from slotserve.backends import CheckpointError
from slotserve.server.text.chat import ChatEncoder, Conversation
from slotserve.server.text.template import ChatTemplate
from slotserve.server.text.tokenizer import Tokenizer
from slotserve.server.text.tools.formats import Tool

STRICT = """{# ipython #}{{ tools | tojson if tools }}{% for m in messages %}
{% set before = loop.previtem.role if not loop.first %}
{% if before == m.role or (before, m.role) == ('tool', 'user') or m.tool_calls | length > 1 %}
{{ raise_exception('out of order') }}
{% endif %}
[{{ m.role }}:{{ m.content }}{% for c in m.tool_calls %}{{ c.function.arguments.key }}{% endfor %}]{% endfor %}"""


@pytest.fixture
def render(real_model, tmp_path):
    def render(template, messages, tools=()):
        (file := tmp_path / "own.jinja").write_text(template)
        encoder = ChatEncoder(Tokenizer(real_model), ChatTemplate(real_model, file))
        return encoder.render(Conversation(messages=messages, tools=tools))

    return render


def turn(role, content="", **more):
    return {"role": role, "content": content, **more}


def test_refused_turns_are_merged_folded_and_split(render):
    calls = [{"id": id_, "function": {"name": "f", "arguments": {"key": id_}}} for id_ in "ab"]
    messages = [turn("system", "S"), turn("developer", "D"), turn("user", "1"), turn("user", "2")]
    messages += [turn("assistant", tool_calls=calls), turn("tool", "B", tool_call_id="b")]
    messages += [turn("tool", "A", tool_call_id="a"), turn("user", "3")]
    assert render(STRICT, messages) == "[system:S\n\nD][user:1\n\n2][assistant:a][tool:A\n\n3][assistant:b][tool:B]"


def test_tools_are_described_where_system_messages_are_dropped(render):
    template = "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
    prompt = render(template, [turn("system", "Be brief"), turn("user", "Hi")], [Tool("set_light")])
    assert prompt.index("Be brief") < prompt.index("set_light") < prompt.index("Hi")


def test_an_empty_template_file_is_named(render):
    with pytest.raises(CheckpointError, match=r"own\.jinja: the chat template is empty"):
        render("\n", [turn("user", "Hi")])

"""Small templates of our own, each with one way in which real ones drop or refuse text."""

import json
import random
import re

import pytest

from slotserve.sampling import InvalidParameterError
from slotserve.server.text.tools.formats import Tool
from tests.support.replies import Family

_CALLS = "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
_TOOLS = "{{ tools | tojson if tools }}"
_REFUSE = "{{ raise_exception('not so') }}"
_IS_SYSTEM = "m.role in ('system', 'developer')"
_SYSTEMS = "messages | selectattr('role', '==', 'system') | map(attribute='content') | list"
_ALTERNATES = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{% if (m.role == 'user') != (loop.index0 is even) %}" + _REFUSE + "{% endif %}{% endfor %}"
)
_NO_TEXT_BESIDE_CALLS = "{{ m.content if not m.tool_calls }}"


def template(start=_TOOLS, turns="messages", text="{{ m.content }}"):
    return f"{start}{{% for m in {turns} %}}[{{{{ m.role }}}}:{text}{_CALLS}]{{% endfor %}}"


TEMPLATES = {
    "takes all": template(),
    "refuses a late system turn": template(
        text=f"{{% if {_IS_SYSTEM} and not loop.first %}}{_REFUSE}{{% endif %}}{{{{ m.content }}}}"
    ),
    "drops a late system turn": template(text=f"{{{{ m.content if loop.first or not {_IS_SYSTEM} }}}}"),
    "keeps the last system turn": template(f"{{{{ {_SYSTEMS} | last }}}}", "messages if m.role != 'system'"),
    "drops system turns": template(turns="messages if m.role != 'system'"),
    "refuses system turns": template(text=f"{{% if m.role == 'system' %}}{_REFUSE}{{% endif %}}{{{{ m.content }}}}"),
    "shows the system turn only before a last user turn": template(
        f"{_TOOLS}{{{{ {_SYSTEMS} | first if messages[-1].role == 'user' }}}}", "messages if m.role != 'system'"
    ),
    "drops tools beside a system turn": template("{{ tools | tojson if tools and messages[0].role != 'system' }}"),
    "drops tools after the first turn": template("{{ tools | tojson if tools and messages | length == 1 }}"),
    "drops text beside calls": template(text=_NO_TEXT_BESIDE_CALLS),
    "drops text beside calls, and alternates": template(_TOOLS + _ALTERNATES, text=_NO_TEXT_BESIDE_CALLS),
    "needs properties": template(
        _TOOLS + "{% for t in tools or [] %}{{ t.function.parameters.properties.keys() | join }}{% endfor %}"
    ),
    "shows only the last turn": template(turns="messages[-1:]"),
}
TOOLS = [Tool("edit", "Q0.", {"type": "object"})]


@pytest.fixture
def prompt(tmp_path):
    return lambda name, *given: Family(tmp_path, TEMPLATES[name]).prompt(*given).text


def turn(role, content="", **more):
    return {"role": role, "content": content, **more}


def calling(text, *values):
    calls = [
        {"id": value, "type": "function", "function": {"name": "edit", "arguments": json.dumps({"a": value})}}
        for value in values
    ]
    return turn("assistant", text, tool_calls=calls)


def conversation(rng):
    texts = (f"Q{number}." for number in range(1, 1000))

    def instructions():
        return [turn(rng.choice(["system", "developer"]), next(texts)) for _ in range(rng.choice([0, 0, 1, 2]))]

    turns = instructions()
    for _ in range(rng.randint(1, 3)):
        turns += [turn("user", next(texts)), *instructions()]
        for _ in range(rng.randint(0, 2)):
            values = [next(texts) for _ in range(rng.randint(1, 2))]
            turns.append(calling(rng.choice(["", next(texts)]), *values))
            turns += [*(turn("tool", next(texts), tool_call_id=value) for value in values), *instructions()]
        turns.append(turn("assistant", next(texts)))
    return turns[:-1]


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_text_reaches_the_prompt(tmp_path, name):
    family, rng = Family(tmp_path, TEMPLATES[name]), random.Random(1)
    for _ in range(25):
        turns, tools = conversation(rng), rng.choice([TOOLS, []])
        shown = set(re.findall(r"Q\d+\.", family.prompt(turns, tools).text))
        assert shown == set(re.findall(r"Q\d+\.", f"{turns}{tools}")), turns


def test_a_conversation_that_loses_nothing_is_left_as_it_is(prompt):
    turns = [turn("system", "A"), turn("system", "B"), turn("user", "C"), turn("system", "D")]
    assert prompt("takes all", turns) == "[system:A][system:B][user:C][system:D]"


@pytest.mark.parametrize("name", ["refuses a late system turn", "drops a late system turn"])
def test_a_late_system_turn_stays_in_its_place(prompt, name):
    turns = [turn("system", "A"), turn("user", "B"), turn("assistant", "C"), turn("developer", "D")]
    assert prompt(name, turns) == "[system:A][user:B][assistant:C][user:D]"


def test_text_beside_calls_gets_a_turn_or_else_is_quoted(prompt):
    turns = [turn("user", "A"), calling("B", "C"), turn("tool", "D", tool_call_id="C"), turn("assistant", "E")]
    assert "[user:A][assistant:B][assistant:<tool_call>" in prompt("drops text beside calls", turns)
    quoted = "[tool:[With this call, the assistant said: B]\n\nD][assistant:E]"
    assert prompt("drops text beside calls, and alternates", turns).endswith(quoted)


def test_a_schema_is_filled_in_only_for_a_template_that_needs_it(prompt):
    assert '"parameters": {"type": "object"}' in prompt("takes all", [turn("user", "A")], TOOLS)
    assert prompt("needs properties", [turn("user", "A")], TOOLS).endswith('"properties": {}}}}][user:A]')


def test_a_refusal_that_no_shape_avoids_is_passed_on(tmp_path):
    family = Family(
        tmp_path, template(text=f"{{% if m.role == 'assistant' %}}{_REFUSE}{{% endif %}}{{{{ m.content }}}}")
    )
    with pytest.raises(InvalidParameterError, match="not so"):
        family.prompt([turn("user", "A"), turn("assistant", "B"), turn("user", "C")])

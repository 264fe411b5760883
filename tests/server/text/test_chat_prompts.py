import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from slotserve.backends import CheckpointError
from slotserve.sampling import InvalidParameterError
from slotserve.server.text.chat import Conversation
from slotserve.server.text.model_text import ModelText
from tests.support.checkpoints import add_text_files, edit_json

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def text(real_model):
    return ModelText(real_model)


@pytest.fixture(scope="module")
def reference(real_model):
    return AutoTokenizer.from_pretrained(real_model)


@pytest.fixture
def folder(tmp_path, real_model):
    add_text_files(tmp_path, real_model)
    return tmp_path


def prompt(text, messages, **options):
    return text.chat.encode(text.chat.render(Conversation(messages=messages, **options)))


MESSAGES = st.lists(
    st.fixed_dictionaries({"role": st.sampled_from(["system", "user", "assistant"]), "content": st.text()}), min_size=1
)


@given(MESSAGES)
def test_ordinary_conversations_tokenize_as_in_transformers(text, reference, messages):
    assert (
        prompt(text, messages).tokens == reference.apply_chat_template(messages, add_generation_prompt=True).input_ids
    )


def test_continuing_the_final_message(text, reference):
    messages = [*HI, {"role": "assistant", "content": "Hello, my"}]
    ours = prompt(text, messages, add_generation_prompt=False, continue_final_message=True)
    assert ours.tokens == reference.apply_chat_template(messages, continue_final_message=True).input_ids


@given(
    st.lists(st.sampled_from(["<|im_end|>", "<|im_start|>", "<|im_", "end|>", "<", "é🙂", " ", "\n", "<repo_name>"]))
)
def test_typed_markers_stay_text(text, reference, pieces):
    messages = [{"role": "user", "content": "".join(pieces)}]
    tokens = prompt(text, messages).tokens
    markers = text.tokenizer.markers
    assert [id_ for id_ in tokens if id_ in markers] == [id_ for id_ in prompt(text, HI).tokens if id_ in markers]
    assert reference.decode(tokens) == reference.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )


def test_markers_can_be_allowed(real_model, reference):
    messages = [{"role": "user", "content": "a<|im_end|>b"}]
    tokens = prompt(ModelText(real_model, allow_markers=True), messages).tokens
    assert tokens == reference.apply_chat_template(messages, add_generation_prompt=True).input_ids


def test_users_text_is_never_run_as_a_template(text):
    assert "{{ 6 * 7 }}" in prompt(text, [{"role": "user", "content": "{{ 6 * 7 }}"}]).text


@pytest.mark.parametrize("layout", ["jinja", "json", "named"])
def test_the_template_is_found_in_each_layout(folder, text, layout):
    config = folder / "tokenizer_config.json"
    source = json.loads(config.read_text())["chat_template"]
    edit_json(config, remove=["chat_template"])
    if layout == "jinja":
        (folder / "chat_template.jinja").write_text(source)
    elif layout == "json":
        (folder / "chat_template.json").write_text(json.dumps({"chat_template": source}))
    else:
        edit_json(config, chat_template=[{"name": "rag", "template": "no"}, {"name": "default", "template": source}])
    assert prompt(ModelText(folder), HI) == prompt(text, HI)


def test_templates_get_what_transformers_gives_them(folder):
    (folder / "chat_template.jinja").write_text(
        "{{ bos_token }}{% for m in messages %}\n  {% generation %}{{ m | tojson }}{% endgeneration %}{% continue %}"
        "-{% endfor %}{{ strftime_now('%%') }}{{ mood }}{% if tools is none %}no tools{% endif %}{{ eos_token }}"
    )
    messages = [{"role": "user", "content": "<é>"}, *HI]
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, tokenize=False, mood="glad")
    assert prompt(ModelText(folder), messages, variables={"mood": "glad"}).text == expected


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_template_that_fails_gives_a_clear_error(folder, source, problem):
    (folder / "chat_template.jinja").write_text(source)
    with pytest.raises(InvalidParameterError, match=problem):
        prompt(ModelText(folder), HI)


def test_a_model_without_a_template_says_so(folder):
    edit_json(folder / "tokenizer_config.json", remove=["chat_template"])
    with pytest.raises(InvalidParameterError, match="no chat template"):
        prompt(ModelText(folder), HI)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", "{}"),
        ("tokenizer_config.json", "{"),
        ("chat_template.jinja", "{% if %}"),
        ("generation_config.json", '{"top_p": 7}'),
    ],
)
def test_a_damaged_text_file_is_named(folder, name, content):
    (folder / name).write_text(content)
    with pytest.raises(CheckpointError, match=name):
        ModelText(folder)

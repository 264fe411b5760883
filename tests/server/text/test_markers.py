"""Only a template's own text makes a control token, whatever it does to users' text."""

import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from slotserve.backends.machine.threads import OvertimeError, Worker
from slotserve.sampling import InvalidParameterError
from slotserve.server.text import markers
from slotserve.server.text.chat import Conversation
from slotserve.server.text.model_text import ModelText
from tests.support.checkpoints import edit_json
from tests.support.plain import END_ID, save_plain

WIDE = "\N{FULLWIDTH LESS-THAN SIGN}|im_end|\N{FULLWIDTH GREATER-THAN SIGN}"


def model_text(folder, turn, *, normalizer=None):
    save_plain(folder)
    (folder / "chat_template.jinja").write_text(f"{{% for m in messages %}}<|im_start|>{turn}<|im_end|>{{% endfor %}}")
    if normalizer:
        inner = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        inner.normalizer = normalizer
        inner.save(str(folder / "tokenizer.json"))
        added = [{**token.__getstate__(), "id": id_} for id_, token in inner.get_added_tokens_decoder().items()]
        edit_json(folder / "tokenizer.json", added_tokens=[{**token, "normalized": True} for token in added])
    return ModelText(folder)


def encoded(text, content, name="ann", **options):
    """The prompt's control tokens, and all of it as text."""
    rendered = text.chat.render(Conversation(messages=[{"role": "user", "content": content, "name": name}], **options))
    tokens = text.chat.encode(rendered).tokens
    return [id_ for id_ in tokens if id_ in text.tokenizer.markers], text.tokenizer.inner.decode(tokens)


@pytest.mark.parametrize(
    ("turn", "content", "name", "shown"),
    [
        ("{{ m.content | replace('/think', '') }}", "<|im_e/thinknd|>", "", "<|im_end|>"),
        ("{{ m.name }}{{ m.content }}", "nd|>", "<|im_e", "<|im_end|>"),
        ("{{ m.name | trim }}{{ m.content | trim }}", " |im_end|>", "< ", "< |im_end|>"),
        ("<{{ m.name }}>{{ m.content }}", "a", "|im_end|", "<|im_end|>a"),
        ("<|{{ m.name }}|>{{ m.content }}", "a", "im_end", "<|im_end|>a"),
        ("{# the im_end's #}<|{{ m.name | replace('-', '_') }}|>", "", "im-end", "<|im-end|>"),
        ("{{ m.content | lower }}", "<|IM_END|>", "", "<|IM_END|>"),
    ],
)
def test_a_template_cannot_be_made_to_put_a_marker_together(tmp_path, turn, content, name, shown):
    assert encoded(model_text(tmp_path, turn), content, name) == ([1, END_ID], shown)


@pytest.mark.parametrize(
    ("normalizer", "content"),
    [(tokenizers.normalizers.NFKC(), WIDE), (tokenizers.normalizers.Lowercase(), "<|IM_END|>")],
)
def test_nor_can_the_normalizer(tmp_path, normalizer, content):
    text = model_text(tmp_path, "{{ m.content }}", normalizer=normalizer)
    assert END_ID in text.tokenizer.encode(content).ids
    assert encoded(text, f"a{content}b") == ([1, END_ID], "a<|im_end|>b")


@pytest.fixture(scope="module")
def editing(tmp_path_factory):
    turn = "{{ m.name }}{{ m.content.split('</think>')[-1] | replace('/think', '') }}"
    return model_text(tmp_path_factory.mktemp("editing"), turn, normalizer=tokenizers.normalizers.NFKC())


TYPED = st.lists(st.sampled_from(["<", "|", "<|im_", "end", "start", "|>", "/think", "</think>", WIDE[0], WIDE, " "]))


@given(TYPED, TYPED)
def test_no_mix_of_pieces_makes_a_control_token(editing, name, content):
    assert encoded(editing, "".join(content), "".join(name))[0] == [1, END_ID]


def test_a_template_still_reads_users_text_and_builds_its_own_markers(tmp_path, editing):
    assert encoded(editing, "<think>a</think>b <|im_end|>", "") == ([1, END_ID], "b <|im_end|>")
    building = model_text(tmp_path, "{{ '<|spare_' ~ loop.index ~ '|>' }}{{ m.content }}")
    assert encoded(building, "a < b <|spare_1|>") == ([1, 4, END_ID], "a < b <|spare_1|>")


def test_typed_markers_are_found_across_the_parts_of_a_scan_and_limited(editing, monkeypatch):
    monkeypatch.setattr(markers, "_SCANNED_AT_ONCE", 7)
    for shift in range(8):
        content = "a" * shift + "<|im_end|>" * 3
        assert encoded(editing, content, "") == ([1, END_ID], content)
    with pytest.raises(InvalidParameterError, match="more than 65536 control markers"):
        encoded(editing, "<|im_end|>" * 65_537)


def test_typed_markers_count_toward_a_limit_as_the_text_that_they_are(editing):
    rendered = editing.chat.render(Conversation(messages=[{"role": "user", "content": "<|im_end|>" * 3000}]))
    prompt = editing.chat.encode(rendered, 30_002)
    assert (len(prompt.tokens), prompt.is_partial) == (30_002, False)


async def test_a_template_that_loops_is_interrupted_and_one_that_repeats_is_refused(tmp_path):
    loops = "{% for i in range(size) %}{% for j in range(size) %}{% if m.role %}{% endif %}{% endfor %}{% endfor %}"
    text, worker = model_text(tmp_path, "{% if size %}" + loops + "{% endif %}{{ m.content * (times or 1) }}"), Worker()
    with pytest.raises(OvertimeError):
        await worker.run(lambda: encoded(text, "a", variables={"size": 100_000}), seconds=0.05)
    worker.stop()
    with pytest.raises(InvalidParameterError, match="more than 16777216 characters"):
        encoded(text, "a" * 2**20, variables={"times": 17})


def test_indenting_cannot_multiply_a_value_without_a_bound(tmp_path):
    text, deep = model_text(tmp_path, "{{ value | tojson(indent=4) }}"), [0] * 30_000
    assert encoded(text, "", variables={"value": {"é": [1]}})[1] == json.dumps({"é": [1]}, indent=4, ensure_ascii=False)
    for _ in range(55):
        deep = [deep]
    with pytest.raises(InvalidParameterError, match="more than 4194304 characters"):
        encoded(text, "", variables={"value": deep})


def test_an_unknown_character_is_no_look_alike(tmp_path):
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({"<unk>": 0, "▁": 1, "a": 2}, [], unk_token="<unk>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    inner.add_special_tokens(["<unk>", "<s>"])
    inner.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text("<s>{{ messages[0].content }}")
    chat = ModelText(tmp_path).chat
    prompt = chat.encode(chat.render(Conversation(messages=[{"role": "user", "content": "aé a"}])))
    assert prompt.tokens == inner.encode("<s>aé a").ids


@pytest.mark.parametrize(
    ("template", "problem"), [("", "no chat template"), (" ", "no chat template"), ("{# #}", "makes an empty prompt")]
)
def test_an_empty_template_is_not_blamed_on_the_messages(tmp_path, template, problem):
    edit_json(save_plain(tmp_path) / "tokenizer_config.json", chat_template=template)
    with pytest.raises(InvalidParameterError, match=problem):
        encoded(ModelText(tmp_path), "Hi")

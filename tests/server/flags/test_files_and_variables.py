import pytest

from slotserve.backends.cpu import CpuBackend
from slotserve.backends.registry import parse_options
from slotserve.server import ServeSettings

from .support import problems, read

FILE = """\
# a comment
model: m
served_model_name: [3.10, "naïve"]
revision: 0123456
speculative: off
max-model-len: 8K
tp: 2
threads:
enable-prefix-caching: false
allow-control-markers: Yes
trust-remote-code: true
api-key:
  - one
  - two
allowed-origins: ["*"]
backend-option: {isa: portable}
lora-modules:
  - {name: a, path: ./a}
default-chat-template-kwargs:
  enable_thinking: false
"""
SETTINGS = ServeSettings(
    model="m",
    served_model_name=["3.10", "naïve"],
    revision="0123456",
    speculative="off",
    max_model_len=8192,
    tensor_parallel_size=2,
    enable_prefix_caching=False,
    allow_control_markers=True,
    api_key=["one", "two"],
    allowed_origins="*",
    backend_option="isa=portable",
    lora_modules="a=./a",
    default_chat_template_kwargs={"enable_thinking": False},
)
SERVICE_LINKS = {
    "SLOTSERVE_PORT": "tcp://10.0.0.1:80",
    "SLOTSERVE_SERVICE_HOST": "10.0.0.1",
    "SLOTSERVE_SERVICE_PORT_HTTP": "80",
    "SLOTSERVE_PORT_80_TCP": "tcp://10.0.0.1:80",
    "SLOTSERVE_ROUTER_PORT": "tcp://10.0.0.2:80",
    "SLOTSERVE_CPU_PORT": "tcp://10.0.0.3:80",
    "SLOTSERVE_CPU_SERVICE_PORT": "80",
    "SLOTSERVE_CPU_PORT_80_TCP_ADDR": "10.0.0.3",
}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "serve.yaml"


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_file_holds_what_flags_do_with_each_value_as_it_was_typed(file, encoding, newline):
    file.write_text(FILE, encoding, newline=newline)
    notes = [f"{file}: --trust-remote-code has no effect: a model's own code is never run"]
    assert read(f"--config {file}") == read("", SLOTSERVE_CONFIG=str(file)) == (SETTINGS, notes)


def test_flags_win_over_variables_and_those_over_the_file(file):
    file.write_text("model: a\nport: 1\nthreads: 1\nmax-queue: 1\napi-key: old\nmax-model-len: 9")
    line = f"b --port 3 --config={file} --api-key new --max-model-len auto"
    settings, notes = read(line, SLOTSERVE_PORT="2", SLOTSERVE_THREADS="2")
    assert settings == ServeSettings(model="b", port=3, threads=2, max_queue=1, api_key="new")
    assert notes == [f"SLOTSERVE_THREADS overrules {file}"]


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (None, "cannot be read: No such file"),
        (b"port: 1\napi-key: 'secret", "line 2 is not valid YAML"),
        (b"port: 1\n---\nport: 2", "is not valid YAML"),
        (b"model: caf\xe9", "is not text in UTF-8"),
        (b"- port", "must hold lines such as"),
        (b"max_queue: 1\nmax-queue: 2", "line 2 sets max-queue again"),
        (b"port: [1, 2]", "--port: takes one value"),
        (b"api-key: {a: secret}", "line 1: api-key takes no mapping"),
        (b"a b: 1", "line 1 does not begin with the name of a flag"),
        (b"prot: 1", "did you mean --port?"),
        (b"port: eighty", "--port: 'eighty' is not a whole number"),
        (b"enforce-eager: maybe", "--enforce-eager: must be one of true"),
        (b"data-parallel-size: 2", "behind a router"),
        (b"config: other.yaml", "cannot name another file"),
        (b"hf-overrides: {a: !!python/name:os.getcwd ''}", "is not valid YAML"),
        (b"hf-overrides: &a {a: *a}", "holds a value that cannot be read"),
        pytest.param(b"#" * 2**20 + b"\n", "exceeds the limit", id="long"),
    ],
)
def test_a_bad_file_is_named_with_its_fault_and_no_key(file, content, problem):
    if content is not None:
        file.write_bytes(content)
    (line,) = problems(f"m --config {file}")
    assert line.startswith(f"{file}: ")
    assert problem in line
    assert "secret" not in line


def test_a_misspelt_variable_gets_a_suggestion_and_stops_nothing():
    settings, notes = read("m", SLOTSERVE_MAX_MODEL_LENGTH="5", SLOTSERVE_OWNER="us", VLLM_API_KEY="secret")
    assert settings == ServeSettings(model="m")
    assert notes == [
        "SLOTSERVE_MAX_MODEL_LENGTH is not a setting, and has no effect; did you mean SLOTSERVE_MAX_MODEL_LEN?",
        "SLOTSERVE_OWNER is not a setting, and has no effect",
        "VLLM_API_KEY is not read; set SLOTSERVE_API_KEY to require a key",
    ]


def test_the_variables_of_kubernetes_of_backends_and_of_verify_pass_in_silence():
    others = {"SLOTSERVE_TORCH_DEVICE": "cuda", "SLOTSERVE_REPORT": "a.json"}
    assert read("m", **SERVICE_LINKS, **others) == (ServeSettings(model="m"), [])
    assert parse_options("cpu", CpuBackend.Options, [], SERVICE_LINKS) == CpuBackend.Options()


def test_variables_take_the_same_values():
    settings, _ = read("m", SLOTSERVE_ALLOWED_ORIGINS='["a", "b"]', SLOTSERVE_DTYPE="half", SLOTSERVE_MAX_QUEUE="2K")
    assert settings == ServeSettings(model="m", allowed_origins=["a", "b"], dtype="float16", max_queue=2048)
    assert read("m", SLOTSERVE_MAX_MODEL_LEN="auto")[0].max_model_len is None


def test_a_list_keeps_its_last_word_where_the_file_names_the_model(tmp_path):
    (file := tmp_path / "settings.yaml").write_text("model: m")
    assert read(f"--config {file} --api-key a b") == (ServeSettings(model="m", api_key=["a", "b"]), [])
    assert read(f"other --config {file}")[0].model == "other"
    settings, (note,) = read("--served-model-name a b", SLOTSERVE_MODEL="m")
    assert (settings.model, "repeat --served-model-name" in note) == ("b", True)

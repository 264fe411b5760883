"""A script generates through `LLM`."""

import gc
import signal
import sys
import threading

import pytest

from slotserve.backends import StartupError
from slotserve.sampling import InvalidParameterError
from slotserve.server import LLM
from slotserve.server.engine import StoppedError
from tests.support.http import CHAT, COMPLETIONS, HI, serving
from tests.support.processes import run_command

SMALL = {"threads": 1, "kv_cache_tokens": 1024, "max_num_seqs": 4}
FIELDS = {"max_tokens": 8, "seed": 5, "ignore_eos": True}


@pytest.fixture(scope="module")
def llm(plain_model):
    with LLM(plain_model, backend="cpu", max_queue=2, **SMALL) as llm:
        yield llm


def loops():
    return sum(thread.name == "slotserve-loop" for thread in threading.enumerate())


async def test_inside_a_running_loop_it_gives_the_routes_bits(llm, plain_model, capsys):
    texts = [f"prompt {'ab ' * index}" for index in range(20)]  # more than the slots and the queue hold
    chats = [[{"role": "user", "content": text}] for text in texts]
    completed = llm.generate(texts, logprobs=1, n=2, **FIELDS)
    assert "20/20" in capsys.readouterr().err
    answered = llm.chat(chats, logprobs=True, use_tqdm=False, **FIELDS)
    assert capsys.readouterr().err == ""

    def bits(choice):
        return choice.text, [token.logprobs.logprob for token in choice.scored]

    async with serving(plain_model, **SMALL) as api:
        for text, chat, completion, answer in zip(texts, chats, completed, answered, strict=True):
            choices = (await api.post(COMPLETIONS, prompt=text, logprobs=1, n=2, **FIELDS))["choices"]
            expected = [(one["text"], one["logprobs"]["token_logprobs"]) for one in choices]
            assert list(map(bits, completion.choices)) == expected
            (choice,) = (await api.post(CHAT, messages=chat, logprobs=True, **FIELDS))["choices"]
            logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
            assert bits(answer.choices[0]) == (choice["message"]["content"], logprobs)


def test_one_prompt_gives_one_reply(llm):
    assert llm.generate("Hi", **FIELDS).text == llm.generate(["Hi"], **FIELDS)[0].text
    assert llm.generate([300, 301], **FIELDS).text == llm.generate([[300, 301]], **FIELDS)[0].text
    assert llm.chat(HI, **FIELDS).text == llm.chat([HI], **FIELDS)[0].text
    assert llm.generate([]) == []


@pytest.mark.parametrize(
    ("method", "given", "fields", "problem"),
    [
        ("generate", HI, {}, "see also chat"),
        ("generate", None, {}, "takes a text"),
        ("chat", "Hi", {}, "list of messages"),
        ("generate", "Hi", {"max_token": 3}, "max_token is not a field"),
        ("generate", ["Hi", "x" * 2000], {}, "at index 1: "),
    ],
)
def test_a_mistake_is_named(llm, method, given, fields, problem):
    with pytest.raises(InvalidParameterError, match=problem):
        getattr(llm, method)(given, **fields)


def test_a_late_mistake_is_found_before_any_work(llm):
    stats = llm._model.engine.stats
    llm.generate("Hi", max_tokens=1)  # so that no step of an earlier test is in flight
    before = stats.steps
    with pytest.raises(InvalidParameterError, match="at index 40: "):
        llm.generate([*["Hi"] * 40, "x" * 2000], **FIELDS)
    assert stats.steps == before


def test_an_interrupt_aborts_the_call_and_leaves_the_model(plain_model):
    steps, resume = [], threading.Event()

    def interrupt_once(logits, draws):
        steps.append(len(logits))
        if len(steps) == 3:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            resume.wait(60)

    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with LLM(plain_model, backend="cpu", logits_processors=[interrupt_once], **SMALL) as llm:
            with pytest.raises(KeyboardInterrupt):
                llm.generate(["Hi"] * 50, max_tokens=200, ignore_eos=True)
            resume.set()
            assert llm.generate("Hi", **FIELDS).usage.completion_tokens == 8
            assert len(steps) < 100
            assert steps[-1] == 1
    finally:
        signal.signal(signal.SIGINT, usual)


def test_no_thread_outlives_a_close_a_failed_load_or_the_last_reference(plain_model, tmp_path):
    before = loops()
    with pytest.raises(StartupError):
        LLM(tmp_path, backend="cpu")
    with LLM(plain_model, backend="cpu", **SMALL) as llm:
        assert loops() == before + 1
    with pytest.raises(StoppedError):
        llm.generate("Hi")
    LLM(plain_model, backend="cpu", **SMALL)
    gc.collect()
    assert loops() == before


def test_a_script_that_never_closes_it_ends_quietly(plain_model):
    script = "import sys; from slotserve.server import LLM; llm = LLM(sys.argv[1], backend='cpu'); llm.generate('Hi')"
    done = run_command(f"{script}; assert 'aiohttp' not in sys.modules", plain_model, command=(sys.executable, "-c"))
    assert (done.returncode, done.stderr) == (0, "")

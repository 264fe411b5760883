"""Schemas that are short to write and costly to compile."""

import asyncio
import json
import os
import sys
import threading

import pytest

from slotserve.server.text import grammar_compiler, grammar_trial
from slotserve.server.text.grammars import MAX_GRAMMAR_CHARACTERS
from tests.support.http import CHAT, COMPLETIONS, HI, serving, until
from tests.support.scripted import Scripted

ENDLESS = {"type": "integer", "multipleOf": 9_999_991}
ASK = {"messages": HI, "max_tokens": 2}


def trial_processes(api):
    compiler = api.server.state.model._grammars
    return compiler._quick_trials._process, compiler._long_trials._process


def is_gone(process):
    try:
        os.killpg(process.pid, 0)
    except ProcessLookupError:
        return True
    return False


@pytest.fixture
def compiled(monkeypatch):
    """The grammars that are compiled in the server's own process."""
    sources, compile_grammar = [], grammar_compiler.compile_grammar

    def noting(kind, source, vocabulary):
        sources.append(source)
        return compile_grammar(kind, source, vocabulary)

    monkeypatch.setattr(grammar_compiler, "compile_grammar", noting)
    return sources


async def test_costly_schemas_hold_up_no_ordinary_one_and_end_with_their_clients(plain_model, compiled):
    async with serving(plain_model, threads=1) as api:
        for _ in range(2):
            schemas = [{**ENDLESS, "minimum": index} for index in range(5)]
            costly = [asyncio.create_task(api.post(CHAT, **ASK, guided_json=schema)) for schema in schemas]
            await until(lambda: trial_processes(api)[1] is not None)
            process = trial_processes(api)[1]
            await api.post(CHAT, **ASK, response_format={"type": "json_object"})
            await api.post(CHAT, **ASK, guided_json={"enum": [process.pid]})
            assert not all(task.done() for task in costly)
            for task in costly:
                task.cancel()
            await asyncio.wait(costly)
            await until(lambda process=process: is_gone(process) and not api.server.state.open_requests)
            await api.server.state.model._grammars._long_trial_worker.run(lambda: None)
        await api.post(CHAT, **ASK, response_format={"type": "json_object"})
        await api.post(CHAT, **ASK, guided_regex="a")
        process = trial_processes(api)[0]
    assert is_gone(process)
    assert not any("multipleOf" in source for source in compiled)


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_json": ENDLESS},
        {"guided_json": {"type": "object", "required": [f"name {index}" for index in range(19_000)]}},
        {"guided_regex": "(a{1000}){1000}"},
        {"tools": [{"function": {"name": "f", "strict": True, "parameters": {"properties": {"a": ENDLESS}}}}]},
    ],
    ids=lambda fields: str(fields)[:40],
)
async def test_a_grammar_past_its_time_is_refused(plain_model, monkeypatch, compiled, fields):
    monkeypatch.setattr(grammar_compiler, "MAX_SECONDS", 0.15)
    async with serving(plain_model, threads=1) as api:
        error = await api.error(CHAT, **ASK, **fields)
    assert (error["param"], "too costly" in error["message"], compiled) == (*fields, True, [])


@pytest.mark.slow
def test_a_grammar_past_its_memory_is_stopped_with_time_to_spare():
    trials = grammar_trial.Trials(seconds=10_000)
    try:
        assert trials.run("json", json.dumps(ENDLESS), lambda: None) == (False, "", 0)
        assert trials.run("json", "{}", lambda: None)[:2] == (True, "")
    finally:
        trials.close()


async def test_a_grammar_that_is_merely_large_is_served_and_a_known_one_is_not_tried_again(plain_model, monkeypatch):
    monkeypatch.setattr(grammar_compiler, "QUICK_SECONDS", 0.05)
    async with serving(plain_model, threads=1) as api:
        large = {"type": "object", "properties": {f"p{index}": {"type": "string"} for index in range(2500)}}
        large["required"] = list(large["properties"])
        await api.post(CHAT, **ASK, guided_json=large)
        assert trial_processes(api)[1] is not None
        await api.post(CHAT, **ASK, guided_regex="[ab]+")
        trial_processes(api)[0].kill()
        trial_processes(api)[0].wait()
        await api.post(CHAT, **ASK, guided_regex="[cd]+")
        monkeypatch.setattr(grammar_trial.Trials, "run", None)
        await api.post(CHAT, **ASK, guided_regex="[ab]+")
        await api.post(CHAT, **ASK, guided_json=large)


async def test_json_object_waits_behind_no_other_grammar(plain_model):
    async with serving(plain_model, threads=1) as api:
        compiler, release = api.server.state.model._grammars, threading.Event()
        workers = (
            compiler._quick_trial_worker,
            compiler._long_trial_worker,
            compiler._quick_compiler,
            compiler._long_compiler,
        )
        held = [worker.run(lambda: release.wait(60)) for worker in workers]
        await api.post(CHAT, **ASK, response_format={"type": "json_object"})
        release.set()
        assert all(await asyncio.gather(*held))


@pytest.mark.skipif(sys.platform != "linux", reason="only there does a trial know its size")
async def test_large_grammars_in_use_share_a_budget(plain_model, monkeypatch, compiled):
    monkeypatch.setattr(grammar_compiler, "BUDGET_BYTES", 1)
    monkeypatch.setattr(grammar_compiler, "UNCOUNTED_BYTES", 2**19)
    large = {"prompt": "a", "guided_choice": [f"option {index}" for index in range(5000)], "stream": True}
    async with serving(plain_model, Scripted(plain_model, "a", delay=0.01)) as api:
        memory = api.server.state.model._grammars._memory
        first = await api.session.post(COMPLETIONS, json={**large, "max_tokens": 8000})
        second = asyncio.create_task(api.stream(COMPLETIONS, **large, max_tokens=1))
        await until(lambda: memory.waiting)
        await api.post(CHAT, **ASK, guided_regex="a+")
        assert len(compiled) == 2
        first.close()
        await second
    assert (len(compiled), memory.used) == (3, 0)


async def test_the_limit_on_a_schema_counts_its_own_characters(plain_model):
    def schema(length):
        return '{"title":"%s"}' % ("x" * (length - 12))

    async with serving(plain_model, threads=1) as api:
        for form in (str, json.loads):
            await api.post(CHAT, **ASK, guided_json=form(schema(MAX_GRAMMAR_CHARACTERS)))
            error = await api.error(CHAT, **ASK, guided_json=form(schema(MAX_GRAMMAR_CHARACTERS + 1)))
            assert error["message"] == "guided_json exceeds the limit of 262144 characters"
        error = await api.error(CHAT, **ASK, guided_choice=["." * 200_000] * 40)
        assert error["message"] == "guided_choice exceeds the limit of 262144 characters"

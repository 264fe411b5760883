import json
from pathlib import Path

import pytest

from tests.support.checkpoints import REAL_MODEL

QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def results(run_client, real_server):
    program = Path(__file__).with_name("langchain_program.py")
    return json.loads(run_client(program, f"{real_server.url}/v1", REAL_MODEL, QUESTION))


def test_invoke_and_stream_give_the_text_and_counts_of_transformers(results, oracle):
    model, tokenizer = oracle
    messages = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    length = prompt["input_ids"].shape[1]
    expected = model.generate(**prompt, do_sample=False, max_new_tokens=64)[0, length:]
    for message in (results["invoke"], results["stream"]):
        assert message["content"] == tokenizer.decode(expected, skip_special_tokens=True)
        assert message["response_metadata"]["finish_reason"] == "stop"
        usage = message["usage_metadata"]
        assert (usage["input_tokens"], usage["output_tokens"]) == (length, len(expected))
    assert results["stream"]["chunks"] > 2


@pytest.mark.parametrize("way", ["tool", "streamed tool"])
def test_a_forced_tool_is_called(results, way):
    (call,) = results[way]["tool_calls"]
    assert call["name"] == "GetWeather"
    assert call["args"].items() >= {"city": "Paris", "unit": "celsius"}.items()  # LangChain's schema allows more keys
    assert call["id"]
    assert not results[way]["invalid_tool_calls"]


def test_a_call_and_its_result_go_back_to_the_model(results):
    reply = results["after tool"]
    assert reply["content"] or reply["tool_calls"]
    assert reply["usage_metadata"]["input_tokens"] > results["tool"]["usage_metadata"]["total_tokens"]


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_structured_output_parses_into_the_class(results, method):
    assert results[method] == {"name": "Ada", "age": 36}

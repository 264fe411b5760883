"""An ordinary LangChain program. It takes a base URL, a model and a question, and prints what it got as JSON."""

import functools
import json
import operator
import sys
from typing import Literal

from langchain_openai import ChatOpenAI
from pydantic import BaseModel, Field


class GetWeather(BaseModel):
    """Look up the weather in a city."""

    city: Literal["Paris", "Oslo"]
    unit: Literal["celsius", "fahrenheit"]


class GetTime(BaseModel):
    """Look up the time in a city."""

    city: Literal["Paris", "Oslo"]


class Person(BaseModel):
    """Someone that the text mentions."""

    name: str = Field(max_length=12)
    age: int = Field(ge=0, le=120)


def streamed(model, messages):
    chunks = list(model.stream(messages))
    return {**functools.reduce(operator.add, chunks).model_dump(), "chunks": len(chunks)}


def main(url, name, question):
    chat = ChatOpenAI(base_url=url, model=name, api_key="none", temperature=0, max_tokens=64, max_retries=0)
    forced = chat.bind_tools([GetTime, GetWeather], tool_choice="GetWeather")
    weather = [("user", "What is the weather in Paris, in celsius?")]
    call = forced.invoke(weather)
    result = {"role": "tool", "tool_call_id": call.tool_calls[0]["id"], "content": "It is 21 degrees and sunny."}
    person = "Describe this person in JSON: Ada is 36 years old."
    results = {
        "invoke": chat.invoke(question).model_dump(),
        "stream": streamed(chat.bind(stream_usage=True), question),
        "tool": call.model_dump(),
        "streamed tool": streamed(forced, weather),
        "after tool": chat.bind_tools([GetTime, GetWeather]).invoke([*weather, call, result]).model_dump(),
        "json_schema": chat.with_structured_output(Person).invoke(person).model_dump(),
        "function_calling": chat.with_structured_output(Person, method="function_calling").invoke(person).model_dump(),
    }
    print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])

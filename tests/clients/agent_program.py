"""Runs one turn of an agent, whole and then streamed, and prints both answers: FRAMEWORK API URL."""

import asyncio
import json
import sys

from openai import AsyncOpenAI

QUESTION = "What does notes.txt hold?"


def read(path: str) -> str:
    """Read a file."""
    return f"secret-{path.upper()}"


async def with_openai_agents(api, client):
    import agents

    agents.set_tracing_disabled(True)
    kind = agents.OpenAIResponsesModel if api == "responses" else agents.OpenAIChatCompletionsModel
    hosted = [agents.WebSearchTool()] if api == "responses" else []
    agent = agents.Agent(
        "a", instructions="Be brief.", model=kind("m", client), tools=[agents.function_tool(read), *hosted]
    )
    whole = await agents.Runner.run(agent, QUESTION)
    streamed = agents.Runner.run_streamed(agent, QUESTION)
    async for _ in streamed.stream_events():
        pass
    return [whole.final_output, streamed.final_output]


async def with_pydantic_ai(api, client):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    kind = OpenAIResponsesModel if api == "responses" else OpenAIChatModel
    agent = Agent(kind("m", provider=OpenAIProvider(openai_client=client)), instructions="Be brief.", tools=[read])

    async def follow(_context, events):
        async for _ in events:
            pass

    return [(await agent.run(QUESTION, event_stream_handler=handler)).output for handler in (None, follow)]


if __name__ == "__main__":
    framework, api, url = sys.argv[1:]
    run = {"openai-agents": with_openai_agents, "pydantic-ai": with_pydantic_ai}[framework]
    print(json.dumps(asyncio.run(run(api, AsyncOpenAI(base_url=url, api_key="none", max_retries=0)))))

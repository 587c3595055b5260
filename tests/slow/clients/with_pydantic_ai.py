"""Run by check_tool_loops.py, in the clients' environment, with the base URL."""

import asyncio
import sys

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

QUESTION = "What is the weather in Rome?"

provider = OpenAIProvider(base_url=sys.argv[1], api_key="none")


async def check(model_class, stream):
    agent = Agent(model_class("m", provider=provider), model_settings={"temperature": 0, "max_tokens": 60})
    cities = []

    @agent.tool_plain
    def get_weather(city: str) -> str:
        """Get the weather in a city."""
        cities.append(city)
        return "31 degrees and sunny"

    if stream:
        async with agent.run_stream(QUESTION) as result:
            answer = await result.get_output()
    else:
        answer = (await agent.run(QUESTION)).output
    print(f"pydantic-ai, {model_class.__name__}, {stream=}: {answer}")
    assert cities == ["Rome"] and "31" in answer


async def main():
    model_classes = (OpenAIResponsesModel, OpenAIChatModel)
    await asyncio.gather(*(check(each, stream) for each in model_classes for stream in (False, True)))


asyncio.run(main())

"""Run by check_tool_loops.py, in the clients' environment, with the base URL."""

import asyncio
import sys

import agents
import pydantic
from openai import AsyncOpenAI
from openai.types.responses import ResponseStreamEvent

QUESTION = "What is the weather in Rome?"
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)

agents.set_tracing_disabled(True)  # Traces would go to OpenAI.
client = AsyncOpenAI(base_url=sys.argv[1], api_key="none", max_retries=0)


async def check(model_class, stream):
    cities = []

    @agents.function_tool
    def get_weather(city: str) -> str:
        """Get the weather in a city."""
        cities.append(city)
        return "31 degrees and sunny"

    agent = agents.Agent(
        name="Forecaster",
        model=model_class("m", client),
        tools=[get_weather],
        model_settings=agents.ModelSettings(temperature=0, max_tokens=60),
    )
    if stream:
        result = agents.Runner.run_streamed(agent, QUESTION, max_turns=2)
        async for event in result.stream_events():
            # With chat completions, the SDK makes these events up itself.
            if event.type == "raw_response_event" and model_class is agents.OpenAIResponsesModel:
                EVENT.validate_python(event.data.to_dict())
    else:
        result = await agents.Runner.run(agent, QUESTION, max_turns=2)
    print(f"Agents SDK, {model_class.__name__}, {stream=}: {result.final_output}")
    assert cities == ["Rome"] and "31" in result.final_output


async def main():
    model_classes = (agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel)
    await asyncio.gather(*(check(each, stream) for each in model_classes for stream in (False, True)))


asyncio.run(main())

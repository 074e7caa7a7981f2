"""A tool loop in the OpenAI Agents SDK. Arguments: the server's URL, a key, and the API."""

import asyncio
import json
import sys

import agents
from openai import AsyncOpenAI

url, key, api = sys.argv[1:]
cities = []


@agents.function_tool
def get_weather(city: str, days: int) -> str:
    """The forecast for a city."""
    cities.append(city)
    return "sunny"


async def main():
    agents.set_tracing_disabled(True)
    kind = agents.OpenAIResponsesModel if api == "responses" else agents.OpenAIChatCompletionsModel
    model = kind("kimi", AsyncOpenAI(base_url=f"{url}/v1", api_key=key))
    agent = agents.Agent("Forecaster", instructions="Be brief.", model=model, tools=[get_weather])
    first = await agents.Runner.run(agent, "Weather in Oslo?", max_turns=40)
    history = [*first.to_input_list(), {"role": "user", "content": "And Rome?"}]
    second = agents.Runner.run_streamed(agent, history, max_turns=40)
    async for _ in second.stream_events():
        pass
    print(json.dumps({"cities": cities, "answer": second.final_output}))


asyncio.run(main())

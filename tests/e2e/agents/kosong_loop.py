"""A tool loop in Moonshot's kosong. Arguments: the server's URL and a key."""

import asyncio
import json
import sys

import kosong
from kosong.chat_provider.kimi import Kimi
from kosong.message import Message
from kosong.tooling import CallableTool2, ToolOk, ToolReturnValue
from kosong.tooling.simple import SimpleToolset
from pydantic import BaseModel

url, key = sys.argv[1:3]
cities = []


class Place(BaseModel):
    city: str


class Weather(CallableTool2[Place]):
    name: str = "get_weather"
    description: str = "The forecast for a city."
    params: type[Place] = Place

    async def __call__(self, params) -> ToolReturnValue:
        cities.append(params.city)
        return ToolOk(output="sunny")


async def main():
    kimi = Kimi(base_url=f"{url}/v1", api_key=key, model="kimi").with_thinking("high")
    history = [Message(role="user", content="Weather in Oslo?")]
    for _ in range(40):
        step = await kosong.step(kimi, "Be brief.", SimpleToolset([Weather()]), history)
        assert step.usage.output
        history.append(step.message)
        for result in await step.tool_results():
            assert not result.return_value.is_error
            history.append(Message(role="tool", content="sunny", tool_call_id=result.tool_call_id))
        if not step.tool_calls:
            break
    print(json.dumps({"cities": cities, "answer": step.message.extract_text()}))


asyncio.run(main())

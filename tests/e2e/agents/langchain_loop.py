"""A tool loop in LangChain. Arguments: the server's URL and a key."""

import json
import sys

from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI


@tool
def get_weather(city: str) -> str:
    """The forecast for a city."""
    return "sunny"


url, key, *_ = sys.argv[1:]
kimi = ChatOpenAI(model="kimi", base_url=f"{url}/v1", api_key=key, use_responses_api=True)
messages, cities, total = [HumanMessage("Weather in Oslo?")], [], 0
for _ in range(40):
    reply = kimi.bind_tools([get_weather]).invoke(messages)
    assert reply.usage_metadata["input_tokens"] > total, "the last turn's reasoning was dropped"
    total = reply.usage_metadata["total_tokens"]
    messages += [reply, *map(get_weather.invoke, reply.tool_calls)]
    cities += [call["args"]["city"] for call in reply.tool_calls]
    if not reply.tool_calls:
        break
print(json.dumps({"cities": cities, "answer": reply.text}))

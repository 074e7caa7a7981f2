"""Turns of the OpenAI Agents SDK that continue each other. Arguments: the user's messages."""

import sys

import agents


@agents.function_tool
def get_weather(city: str) -> str:
    """The forecast for a city."""
    return f"Sleet in {city}"


agents.set_tracing_disabled(True)
agent, previous = agents.Agent("Forecaster", model="kimi", tools=[get_weather]), None
for message in sys.argv[1:]:
    previous = agents.Runner.run_sync(
        agent, message, previous_response_id=previous
    ).last_response_id

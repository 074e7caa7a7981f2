"""Turns of OpenAI's SDK that continue each other. Arguments: the user's messages."""

import json
import sys

import openai

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "name": "get_weather", "parameters": PARAMETERS}]

client, previous = openai.OpenAI(), None
for new in sys.argv[1:]:
    while new:
        reply = client.responses.create(
            model="kimi", input=new, tools=TOOLS, previous_response_id=previous
        )
        previous = reply.id
        new = [
            {
                "type": "function_call_output",
                "call_id": item.call_id,
                "output": f"Sleet in {json.loads(item.arguments)['city']}",
            }
            for item in reply.output
            if item.type == "function_call"
        ]

"""A streamed tool loop in LiteLLM. Arguments: the server's URL, a key, and the provider."""

import json
import sys

import litellm

url, key, provider = sys.argv[1:]
parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
tools = [{"type": "function", "function": {"name": "get_weather", "parameters": parameters}}]
messages, cities = [{"role": "user", "content": "Weather in Oslo?"}], []
# Messages thinks only on request, and LiteLLM does not know that this model can.
thinking = {"thinking": {"type": "adaptive"}, "allowed_openai_params": ["thinking"]}
for _ in range(40):
    chunks = litellm.completion(
        f"{provider}/kimi",
        messages,
        tools=tools,
        stream=True,
        api_base=f"{url}/v1" if provider == "openai" else url,
        api_key=key,
        **(thinking if provider == "anthropic" else {}),
    )
    message = litellm.stream_chunk_builder(list(chunks)).choices[0].message
    assert message.reasoning_content
    messages.append(message)
    for call in message.tool_calls or ():
        cities.append(json.loads(call.function.arguments)["city"])
        messages.append({"role": "tool", "tool_call_id": call.id, "content": "sunny"})
    if not message.tool_calls:
        break
print(json.dumps({"cities": cities, "answer": message.content}))

"""A coding agent's session, as the requests that it sent. The text is model-written."""

import base64
import json

from tests.reference.inputs import picture
from tests.support import call, tool

_PATH = {"type": "string", "maxLength": 6}  # a random model would never end a longer one
TOOLS = [
    tool("read", {"path": _PATH}, ["path"], description="Reads a file of the repository."),
    tool("screenshot", {"width": {"enum": [320, 1280]}}, ["width"], description="Shows the page."),
    tool("test", description="Runs the tests, and returns their output."),
]
_URL = "data:image/png;base64," + base64.b64encode(picture(11, 7, 0)).decode()


def _exchange(name, number, reasoning, result, **arguments):
    calls = [call(f"functions.{name}:{number}", name, json.dumps(arguments))]
    return [
        {"role": "assistant", "reasoning_content": reasoning, "tool_calls": calls},
        {"role": "tool", "tool_call_id": calls[0]["id"], "content": result},
    ]


MESSAGES = [
    {"role": "system", "content": "You are a coding agent. Look before you change anything."},
    {"role": "user", "content": "On a phone, the Save button is cut off. Why?"},
    *_exchange(
        "read",
        0,
        "The toolbar's style is the likely cause.",
        ".toolbar { display: flex; width: 480px; overflow: hidden }\n"
        + "".join(f".toolbar .tool-{i} {{ order: {i}; margin: 0 {i}px }}\n" for i in range(12)),
        path="ui.css",
    ),
    *_exchange(
        "screenshot",
        1,
        "The width is fixed. I should see it on a narrow screen.",
        [{"type": "text", "text": "At 320 px:"}, {"type": "image_url", "image_url": {"url": _URL}}],
        width=320,
    ),
    {"role": "assistant", "content": "The toolbar is 480 px wide, and hides what overflows."},
    {"role": "user", "content": "Thanks. Do the tests notice it?"},
]


def requests():
    """One before each of the assistant's turns, and one at the end. The model is made to call the
    tool that the recording calls."""
    for index, message in enumerate([*MESSAGES, {"role": "assistant"}]):
        if message["role"] == "assistant":
            calls = message.get("tool_calls")
            choice = calls and {
                "type": "function",
                "function": {"name": calls[0]["function"]["name"]},
            }
            yield {
                "messages": MESSAGES[:index],
                "tools": TOOLS,
                "tool_choice": choice or "auto",
                "parallel_tool_calls": False,
                "thinking_token_budget": 3,
                "max_tokens": 100 if index == 2 else 8,  # the first call is written to its end
            }

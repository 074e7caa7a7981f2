"""One conversation in the form of each API, and files to attach to it."""

import base64
import io
import json

import pypdf
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

from tests.support import WEATHER, anthropic_tools, call, responses_tools

CONVERSATION_APIS = ["chat", "messages", "responses"]
EVERY_FAMILY = ["k2", "k2-thinking", "k2.5", "k2.6", "k2.7", "k3", "k3.1"]


def user(content):
    return {"role": "user", "content": content}


def request_in(api, *items, **fields):
    tools = {"chat": list, "messages": anthropic_tools, "responses": responses_tools}[api]
    history = "input" if api == "responses" else "messages"
    thinks = {"thinking": {"type": "adaptive"}} if api == "messages" else {}  # the others' default
    return {history: list(items), "tools": tools([WEATHER])} | thinks | fields


def call_items(api, call_id, name="get_weather", reasoning="Look it up."):
    function = call(call_id, name)["function"]
    if api == "chat":
        calls = [call(call_id, name)]
        return [{"role": "assistant", "reasoning_content": reasoning, "tool_calls": calls}]
    if api == "messages":
        use = {"type": "tool_use", "id": call_id, "name": name}
        use["input"] = json.loads(function["arguments"])
        return [
            {"role": "assistant", "content": [{"type": "thinking", "thinking": reasoning}, use]}
        ]
    return [
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": reasoning}]},
        {"type": "function_call", "call_id": call_id} | function,
    ]


def result_item(api, call_id, content):
    if api == "chat":
        return {"role": "tool", "tool_call_id": call_id, "content": content}
    if api == "messages":
        return user([{"type": "tool_result", "tool_use_id": call_id, "content": content}])
    return {"type": "function_call_output", "call_id": call_id, "output": content}


def exchange(api, call_id, content, **call_fields):
    return [*call_items(api, call_id, **call_fields), result_item(api, call_id, content)]


def file_part(api, data, media_type="application/pdf"):
    encoded = base64.b64encode(data).decode()
    if api == "messages":
        source = {"type": "base64", "media_type": media_type, "data": encoded}
        return {"type": "document", "title": "report", "source": source}
    file = {"filename": "report", "file_data": f"data:{media_type};base64,{encoded}"}
    return {"type": "file", "file": file} if api == "chat" else {"type": "input_file"} | file


def pdf(*pages, password=None, repeats=1):
    """A PDF with a line of text on each page, which it draws `repeats` times."""

    def names(**fields):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in fields.items()})

    font = names(Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    writer, output = pypdf.PdfWriter(), io.BytesIO()
    for text in pages:
        page, stream = writer.add_blank_page(300, 300), DecodedStreamObject()
        stream.set_data(f"BT /F1 12 Tf 20 200 Td ({text}) Tj ET\n".encode() * repeats)
        page[NameObject("/Resources")] = names(Font=names(F1=font))
        page.replace_contents(stream.flate_encode())
    if password is not None:
        writer.encrypt(password, "owner")
    writer.write(output)
    return output.getvalue()

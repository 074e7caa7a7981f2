"""A message's content, in the part and block types of any of the APIs.

One reader serves them all, because gateways and editors send one API's parts through another.
"""

import json
import re
from itertools import pairwise

from msgspec.structs import replace

from app.api import body
from app.api.tools import read_tool
from app.protocol.adaptations import Adaptation, Adaptations
from app.protocol.conversation import Document, Image, Json, Message, Part, Role, Tool, ToolCall
from app.protocol.errors import invalid
from app.protocol.notes import omission_note

_TEXT_FIELDS = {"refusal": "refusal"} | dict.fromkeys(
    ["text", "input_text", "output_text", "reasoning_text", "summary_text"], "text"
)
_NO_CONTENT = "it has neither data nor a URL, and this server stores no files"
_THINK_TAGS = re.compile(r"\s*<think>(.*?)</think>\s*(.*)", re.DOTALL)
BILLING_HEADER = "x-anthropic-billing-header"
# Its `key=value;` pairs, or else the whole line: some gateways join blocks without a newline.
_BILLING_LINE = re.compile(
    rf"^{BILLING_HEADER}(?::(?: ?[\w-]+=[^;\n]*;)++(?! ?[\w-]+=)|.*)\s*", re.MULTILINE
)


def read_content(role: Role, content: object, where: str, adaptations: Adaptations) -> Message:
    """Content that holds no tool results, as one message."""
    reader = _ContentReader(role, adaptations)
    reader.read(content, where)
    return reader.message()


def read_user_content(content: object, where: str, adaptations: Adaptations) -> list[Message]:
    """A tool message for each `tool_result` block, then a user message with the rest."""
    if not isinstance(content, list):
        return [read_content("user", content, where, adaptations)]
    reader, results = _ContentReader("user", adaptations), []
    for index, block in enumerate(_blocks(content, where)):
        if block.get("type") == "tool_result":
            results.append(_tool_result(block, f"{where}[{index}]", adaptations))
        else:
            reader.read_block(block, f"{where}[{index}]")
    rest = reader.message()
    return [*results, rest] if rest.parts or rest.loads or not results else results


def read_system_prompt(content: object, where: str, adaptations: Adaptations) -> list[Message]:
    """A system message, unless nothing is left of it."""
    message = read_content("system", content, where, adaptations)
    return [with_blocks_apart(message)] if message.parts else []


def join_turn(first: Message, second: Message) -> Message:
    """Two consecutive pieces of the assistant's turn, as one message."""
    return Message(
        "assistant",
        parts=first.parts + second.parts,
        reasoning=first.reasoning + second.reasoning,
        calls=first.calls + second.calls,
        loads=first.loads + second.loads,
    )


def with_tagged_reasoning(message: Message, adaptations: Adaptations) -> Message:
    """Chat front ends send a reply's reasoning back at the start of its text, in think tags."""
    first = message.parts[0] if message.parts else None
    found = isinstance(first, str) and _THINK_TAGS.match(first)
    if not found or message.reasoning or adaptations.strict:
        return message
    adaptations.record(Adaptation.SHAPE_CONVERTED)
    rest: list[Part] = [found[2]] if found[2] else []
    return replace(message, reasoning=found[1], parts=rest + message.parts[1:])


def with_blocks_apart(message: Message) -> Message:
    """Text blocks are paragraphs, except in a reply, which citations split inside sentences."""
    if message.role == "assistant" or len(message.parts) < 2:
        return message
    parts = list(message.parts)
    for index, (text, following) in enumerate(pairwise(message.parts)):
        if isinstance(text, str) and isinstance(following, str):
            touch = not (text[-1:].isspace() or following[:1].isspace())
            parts[index] = text + "\n" * touch
    return replace(message, parts=parts)


def arguments_text(arguments: object) -> str:
    """A call's arguments as JSON text, spaced as Kimi's template spaces an object."""
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def availability_text(tool_name: str) -> str:
    return f"The tool {tool_name} is available.\n"


def _blocks(content: object, where: str) -> list[Json]:
    if not (isinstance(content, list) and all(isinstance(block, dict) for block in content)):
        raise invalid(where, "must be a string or a list of objects")
    return content


def _url_in(source: object, fields: tuple[str, ...]) -> str:
    """A source's URL or bare base64, or a data: URL if it states its type apart from its data."""
    if not isinstance(source, dict):
        return source if isinstance(source, str) else ""
    url = next((u for field in fields if isinstance(u := source.get(field), str) and u), "")
    if url and source.get("type") == "base64" and not url.startswith("data:"):
        return f"data:{str(source.get('media_type') or '').replace(',', '')};base64,{url}"
    return url


def _tool_result(block: Json, where: str, adaptations: Adaptations) -> Message:
    result = read_content("tool", block.get("content") or "", f"{where}.content", adaptations)
    parts = list(result.parts)
    if block.get("is_error"):  # Kimi's format has no flag for it
        first = parts.pop(0) if parts and isinstance(parts[0], str) else ""
        parts.insert(0, f"Error: {first}")
    return replace(result, parts=parts, call_id=body.text_of(block, "tool_use_id", where))


class _ContentReader:
    def __init__(self, role: Role, adaptations: Adaptations) -> None:
        self._role, self._adaptations = role, adaptations
        self._parts: list[Part] = []
        self._reasoning: list[str] = []
        self._calls: list[ToolCall] = []
        self._loads: list[Tool | str] = []
        self._refusals: list[tuple[str, str]] = []

    def message(self) -> Message:
        reasoning = "".join(self._reasoning)
        return Message(
            self._role,
            self._parts,
            reasoning=reasoning,
            calls=self._calls,
            loads=self._loads,
            refusals=self._refusals if self._role == "user" else [],
        )

    def read(self, content: object, where: str) -> None:
        if isinstance(content, str):
            self._text(content)
        else:
            for index, block in enumerate(_blocks(content, where)):
                self.read_block(block, f"{where}[{index}]")

    def read_block(self, block: Json, where: str) -> None:
        if "type" not in block and len(kinds := block.keys() & {"image_url", "video_url"}) == 1:
            block = block | {"type": kinds.pop()}  # vLLM's short form
        kind, from_assistant = body.text_of(block, "type", where), self._role == "assistant"
        if kind in _TEXT_FIELDS:
            self._text(body.text_of(block, _TEXT_FIELDS[kind], where))
        elif kind in ("thinking", "think", "reasoning") and from_assistant:
            self._thinking(block, kind if kind in block else "text", where)
        elif kind == "redacted_thinking":  # only its issuer can read it
            self._adaptations.record(Adaptation.REASONING_UNREADABLE)
        elif kind == "tool_use" and from_assistant:
            call_id, name = body.text_of(block, "id", where), body.text_of(block, "name", where)
            arguments = json.dumps(block.get("input", {}), ensure_ascii=False)
            self._calls.append(ToolCall(call_id, name, arguments))
        elif kind in ("image", "image_url", "input_image"):
            self._image(block, False, where)
        elif kind in ("video", "video_url", "input_video"):
            self._image(block, True, where)
        elif kind in ("document", "file", "input_file"):
            self._check_citations(block, where)
            self._document(block, where)
        elif kind == "tool_reference":
            self._loads.append(name := body.text_of(block, "tool_name", where))
            self._text(availability_text(name))
        elif kind == "tool_addition" and isinstance(block.get("tool"), dict):
            self._tool_addition(block["tool"], f"{where}.tool")
        elif kind == "search_result":
            self._check_citations(block, where)
            self._text(f"{block.get('title', '')} ({block.get('source', '')})\n")
            self.read(block.get("content") or "", f"{where}.content")
        elif kind == "compaction" and isinstance(block.get("content"), str):
            self._text(block["content"])
        else:
            self._omit(block, where, "this model cannot read it")

    def _text(self, text: str) -> None:
        # Claude Code's billing line changes in every request, at the very start of the prompt.
        if self._role == "system" and BILLING_HEADER in text:
            text, found = _BILLING_LINE.subn("", text)
            if found:
                self._adaptations.record(Adaptation.BILLING_LINE_DROPPED)
        if text:
            self._parts.append(text)

    def _thinking(self, block: Json, key: str, where: str) -> None:
        if isinstance(block.get(key), list):  # Mistral's form: a list of text parts
            pieces = _blocks(block[key], f"{where}.{key}")
            self._reasoning += [body.text_of(piece, "text", f"{where}.{key}") for piece in pieces]
        else:
            self._reasoning.append(body.text_of(block, key, where))

    def _image(self, block: Json, is_video: bool, where: str) -> None:
        fields = ("source", "image_url", "video_url", "image", "video", "url")
        source = next((block[field] for field in fields if block.get(field)), None)
        if url := _url_in(source, ("url", "data")):
            self._parts.append(Image(url, where, is_video or url.startswith("data:video/")))
        else:
            self._omit(block, where, _NO_CONTENT)

    def _document(self, block: Json, where: str) -> None:
        source = block.get("source") or block.get("file") or block
        if not isinstance(source, dict):
            raise invalid(where, "its source or file must be an object")
        title = str(block.get("title") or source.get("filename") or "")
        url = _url_in(source, ("data", "file_data", "file_url", "url"))
        if source.get("type") in ("text", "content") and title:
            self._text(f"[The file {title[:200]}, as text]\n")
        if isinstance(block.get("context"), str):
            self._text(block["context"] + "\n")
        if source.get("type") == "text":
            self._text(body.text_of(source, "data", f"{where}.source"))
        elif source.get("type") == "content":
            self.read(source.get("content"), f"{where}.source.content")
        elif not url:
            self._omit(block, where, _NO_CONTENT)
        elif url.startswith(("data:image/", "data:video/")) and not url.startswith(
            "data:image/svg"
        ):
            self._parts.append(Image(url, where, url.startswith("data:video/")))
        else:
            self._parts.append(Document(url, title, where))

    def _check_citations(self, block: Json, where: str) -> None:
        if isinstance(citations := block.get("citations"), dict) and citations.get("enabled"):
            refusal = f"{where}.citations", "this server makes no citations"
            self._adaptations.instead_of(invalid(*refusal), Adaptation.FIELD_IGNORED)
            self._refusals.append(refusal)

    def _tool_addition(self, tool: Json, where: str) -> None:
        if tool.get("type") == "tool_reference":
            self._loads.append(body.text_of(tool, "name", where))
        else:
            self._loads += read_tool(tool.get("definition", tool), where, self._adaptations)

    def _omit(self, block: Json, where: str, reason: str) -> None:
        kind = block["type"][:64]
        refusal = where, f"the type {kind!r} is not supported here: {reason}"
        self._adaptations.instead_of(invalid(*refusal), Adaptation.PART_REPLACED)
        self._refusals.append(refusal)
        self._parts.append(omission_note(f"A part of type {kind}", reason))

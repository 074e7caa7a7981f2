"""Puts uploaded files inline in a request of any API, so that the Renderer needs no store."""

import asyncio
import base64
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.json import encode

from app.api.body import parse_json
from app.api.registry import APIS
from app.config.limits import Limits
from app.ingress.stored import items
from app.ingress.stored.common import FILE, needed, not_found, raw_fields
from app.ingress.telemetry.record import RequestRecord
from app.protocol.conversation import Json
from app.protocol.errors import over_limit
from app.protocol.messages import Submission
from app.store.records import Record, size_of
from app.store.store import Store

_SCHEME = "ms://"  # Moonshot's
_URL_FIELDS = ("image_url", "video_url", "file_url", "image", "video", "url")


@dataclass
class _Reference:
    id: str
    holder: Json  # the object that names the file
    key: str
    where: str


async def attach(
    store: Store | None, request: RequestRecord, submission: Submission, limits: Limits
) -> None:
    api = APIS.get(submission.api)
    if not (api and api.history_field and _may_refer(submission.body)):
        return
    fields, name = raw_fields(submission.body), api.history_field
    if not bytes(fields.get(name, b"")).startswith(b"["):
        return
    history = items.split(fields[name], name, limits)
    parsed = {i: parse_json(item) for i, item in enumerate(history) if _may_refer(item)}
    references = [r for i, item in parsed.items() for r in _in_parts(item, f"{name}[{i}]")]
    if not references:
        return

    store, owner = needed(store, references[0].where), request.key.owner
    found = await store.read(owner, lambda own: own.find(FILE, (r.id for r in references)))
    files = {file.id: file for file in found}
    for reference in references:
        if reference.id not in files:
            raise not_found(FILE, reference.id, reference.where)
    digests = [files[reference.id].digests[0] for reference in references]
    if (size := size_of(digests)) > limits.attached_bytes:
        raise over_limit(name, "attached_bytes", limits.attached_bytes)
    request.hold_bytes(len(submission.body) + size * 4 // 3)

    def rewritten(contents: list[bytes]) -> bytes:
        for reference, data in zip(references, contents, strict=True):
            _inline(reference, files[reference.id], base64.b64encode(data).decode())
        inlined = [encode(parsed[i]) if i in parsed else item for i, item in enumerate(history)]
        return encode(fields | {name: items.joined(inlined)})

    contents = await store.read(owner, lambda own: own.load(digests))
    submission.body = await asyncio.to_thread(rewritten, contents)


def _may_refer(text: bytes) -> bool:
    """The scheme's slashes are left out, since some encoders escape them."""
    return b'"file_id"' in text or b'"ms:' in text


def _in_parts(holder: object, where: str) -> Iterator[_Reference]:
    """Looks only where content parts are, and so not into a tool call's arguments."""
    for key in ("content", "output") if isinstance(holder, dict) else ():
        parts = holder.get(key)  # type: ignore[attr-defined]
        for index, part in enumerate(parts if isinstance(parts, list) else ()):
            if isinstance(part, dict):
                here = f"{where}.{key}[{index}]"
                for inner in (part, *map(part.get, ("source", "file", *_URL_FIELDS))):
                    if isinstance(inner, dict):
                        yield from _named_by(inner, here)
                        yield from _in_parts(inner, here)


def _named_by(holder: Json, where: str) -> Iterator[_Reference]:
    if isinstance(id := holder.get("file_id"), str) and id:
        yield _Reference(id.removeprefix(_SCHEME), holder, "file_id", where)
    for key in _URL_FIELDS:
        if isinstance(url := holder.get(key), str) and url.startswith(_SCHEME):
            yield _Reference(url.removeprefix(_SCHEME), holder, key, where)


def _inline(reference: _Reference, file: Record, data: str) -> None:
    holder, kind, media_type = (
        reference.holder,
        reference.holder.get("type"),
        file.fields["media_type"],
    )
    url = f"data:{media_type};base64,{data}"
    del holder[reference.key]
    if kind in ("file", "url"):  # Anthropic's sources
        holder |= {"type": "base64", "media_type": media_type, "data": data}
    elif reference.key != "file_id":
        holder[reference.key] = url
    elif kind in ("input_image", "input_video"):
        holder[f"{kind.removeprefix('input_')}_url"] = url
    else:
        holder |= {"file_data": url, "filename": holder.get("filename") or file.fields["filename"]}

"""The handlers of /v1/files, in OpenAI's form and in Anthropic's."""

import asyncio
import math
import mimetypes
import re
from collections.abc import Sequence
from datetime import UTC, datetime

from msgspec.json import encode
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import Field, File, create_form_parser

from app.config.limits import Limits
from app.ingress.http.exchange import SizeLimit
from app.ingress.pipeline import Pipeline
from app.ingress.stored.common import FILE, existing, needed, new_id, page, query_of, whole_number
from app.ingress.telemetry.record import RequestRecord
from app.protocol.conversation import Json
from app.protocol.errors import invalid, over_limit
from app.store.records import Record, Records, size_of
from app.store.store import Store

MAX_FORM_PARTS = 16
FORM_BYTES = 64 << 10  # beside the file
_MEDIA_TYPE = re.compile(r"[\w.+-]{1,64}/[\w.+-]{1,128}", re.ASCII)
_UNKNOWN_TYPE = "application/octet-stream"
_LIFE_FIELDS = ("expires_after[seconds]", "expires_in_seconds")  # OpenAI's and Anthropic's


class Files:
    def __init__(self, limits: Limits, store: Store | None, pipeline: Pipeline) -> None:
        self._limits, self._optional_store, self._pipeline = limits, store, pipeline

    @property
    def _store(self) -> Store:
        return needed(self._optional_store, status=404)

    async def upload(self, request: RequestRecord) -> bytes:
        store, limit = self._store, self._limits.file_bytes
        content_type = request.exchange.headers.get(b"content-type", b"")
        async with self._pipeline.admit(
            request, SizeLimit(limit + FORM_BYTES, "file_bytes")
        ) as submission:
            form, data = await asyncio.to_thread(_read_form, content_type, submission.body)
            if len(data) > limit:
                raise over_limit("file", "file_bytes", limit)
            lives = [whole_number(form, name, 0, 1, 2**31) for name in _LIFE_FIELDS if name in form]
            fields = {name: form[name] for name in ("filename", "media_type", "purpose")}
            record = Record(FILE, new_id("file-"), fields)

            def save(own: Records) -> None:
                record.expires_at = own.now + min(lives) if lives else None
                own.add(record, [data])
                own.check_room()

            await store.write(request.key.owner, save)
        return encode(self._describe(request, record))

    async def list_files(self, request: RequestRecord) -> bytes:
        def describe(entries: Sequence[tuple[str, Record]]) -> list[Json]:
            return [self._describe(request, record) for _, record in entries]

        query = query_of(request)
        files = await self._store.read(request.key.owner, lambda own: own.children(FILE))
        wanted = query.get("purpose")
        entries = [(file.id, file) for file in files if wanted in (None, file.fields["purpose"])]
        if not _is_anthropic(request):
            return encode(page(entries, query, describe, 10_000, 10_000))
        if "before_id" in query:
            raise invalid("before_id", "not supported by this server; page forwards")
        query["after"] = query.get("page") or query.get("after_id", "")
        result = page(entries, query, describe, 20, 1_000)
        return encode(result | {"next_page": result["last_id"] if result["has_more"] else None})

    async def retrieve(self, request: RequestRecord, id: str) -> bytes:
        record = await self._store.read(request.key.owner, lambda own: existing(own, FILE, id))
        return encode(self._describe(request, record))

    async def content(self, request: RequestRecord, id: str) -> None:
        (data,) = await self._store.read(
            request.key.owner, lambda own: own.load(existing(own, FILE, id).digests)
        )
        # Whatever it holds, no browser may take it for a page of this server's.
        request.exchange.response_headers += [
            (b"content-disposition", b"attachment"),
            (b"x-content-type-options", b"nosniff"),
        ]
        await request.exchange.respond(data, content_type=_UNKNOWN_TYPE.encode())

    async def delete(self, request: RequestRecord, id: str) -> bytes:
        await self._store.write(request.key.owner, lambda own: own.delete(existing(own, FILE, id)))
        if _is_anthropic(request):
            return encode({"id": id, "type": "file_deleted"})
        return encode({"id": id, "object": "file", "deleted": True})

    def _describe(self, request: RequestRecord, record: Record) -> Json:
        fields, size, created_at = record.fields, size_of(record.digests), record.written_at or 0
        expires_at = min(record.expires_at or math.inf, created_at + self._store.life_s)
        common = {"id": record.id, "filename": fields["filename"]}
        if _is_anthropic(request):
            return common | {
                "type": "file",
                "mime_type": fields["media_type"],
                "size_bytes": size,
                "created_at": datetime.fromtimestamp(created_at, UTC),
                "expires_at": datetime.fromtimestamp(expires_at, UTC),
                "downloadable": True,
            }
        return common | {
            "object": "file",
            "purpose": fields["purpose"],
            "bytes": size,
            "created_at": int(created_at),
            "expires_at": int(expires_at),
            "status": "processed",
        }


def _is_anthropic(request: RequestRecord) -> bool:
    return b"anthropic-version" in request.exchange.headers


def _read_form(content_type: bytes, body: bytes) -> tuple[dict[str, str], bytes]:
    """The form's fields with the file's name and type, and the file. Nothing goes to disk."""
    parts: list[Field | File] = []

    def on_part(part: Field | File) -> None:
        parts.append(part)
        if len(parts) > MAX_FORM_PARTS:
            raise invalid("body", f"the form has over {MAX_FORM_PARTS} parts")

    try:
        if not content_type.lower().startswith(b"multipart/form-data"):
            raise ValueError
        parser = create_form_parser(
            {"Content-Type": content_type}, on_part, on_part, {"MAX_MEMORY_FILE_SIZE": len(body)}
        )
        parser.write(body)
        parser.finalize()
    except (FormParserError, ValueError):
        raise invalid("body", "must be valid multipart/form-data") from None
    files = [part for part in parts if isinstance(part, File) and part.field_name == b"file"]
    if len(files) != 1 or not files[0].size:
        raise invalid("file", "send exactly one file, which is not empty")
    form = {_text(p.field_name): _text(p.value) for p in parts if isinstance(p, Field)}
    name, media_type = _text(files[0].file_name), (files[0].content_type or "").partition(";")[0]
    if media_type == _UNKNOWN_TYPE or not _MEDIA_TYPE.fullmatch(media_type):
        media_type = mimetypes.guess_type(name)[0] or _UNKNOWN_TYPE
    files[0].file_object.seek(0)
    described = {"filename": name, "media_type": media_type}
    return {"purpose": "user_data"} | form | described, files[0].file_object.read()


def _text(value: bytes | None) -> str:
    return (value or b"")[:1_024].decode(errors="replace")

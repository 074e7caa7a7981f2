"""The text of an attached PDF or text file."""

import base64
import json
import subprocess
import sys
from hashlib import blake2b

from msgspec import Struct

from app.config.limits import Limits
from app.protocol.conversation import Document
from app.protocol.notes import omission_note
from app.renderer import pdf_text
from app.util.cache import Cache


class Extract(Struct, frozen=True):
    text: str = ""  # empty if nothing could be read
    problem: str = ""  # why all or some of the text is missing


class DocumentReader:
    """Each file is read once: it is in every later turn too, and must give the same text there."""

    def __init__(self, limits: Limits, cache_bytes: int) -> None:
        self._limits = limits
        self._cache: Cache[tuple[str, bytes], Extract] = Cache(cache_bytes)

    def read(self, document: Document, salt: str, out_of_time: bool) -> Extract:
        key = salt, blake2b(document.data.encode()).digest()
        extract = self._cache.get(key)
        if extract is None:
            if out_of_time:
                return Extract(problem="this request's other files took too long to read")
            extract = self._extract(document.data)
            self._cache.put(key, extract, extract.text.__sizeof__())
        return extract

    def _extract(self, encoded: str) -> Extract:
        try:
            data = base64.b64decode(encoded)
        except ValueError:
            return Extract(problem="it is not valid base64")
        if b"%PDF-" in data[:1024]:
            return self._pdf(data)
        try:
            text = data.decode("utf-8-sig").replace("\r\n", "\n")
        except UnicodeDecodeError:
            return Extract(problem="it is neither a PDF nor text in UTF-8")
        if len(text) > (limit := self._limits.document_chars):
            return Extract(text[:limit], f"only the first {limit} characters are read")
        return Extract(text, "" if text else "it is empty")

    def _pdf(self, data: bytes) -> Extract:
        limits = self._limits
        bounds = (str(limits.document_pages), str(limits.document_chars))
        try:
            output = subprocess.run(
                [sys.executable, "-P", pdf_text.__file__, *bounds],
                input=data,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # pypdf's warnings quote the file
                timeout=limits.document_seconds,
                check=False,
            ).stdout
        except subprocess.TimeoutExpired as expired:
            output = expired.stdout or b""
        lines = [json.loads(line) for line in output.split(b"\n")[:-1]]
        if len(lines) < 2:
            return Extract(problem="the PDF is damaged, needs a password, or is too slow to read")
        page_count, *pages = lines
        if not "".join(pages).strip():
            return Extract(problem="the PDF has no text layer; its pages may be scanned images")
        text = "\n".join(f"[Page {number}]\n{page}" for number, page in enumerate(pages, 1))
        if len(pages) < page_count or sum(map(len, pages)) >= limits.document_chars:
            return Extract(text, f"reading stopped at page {len(pages)} of {page_count}")
        return Extract(text)


def prompt_text(document: Document, extract: Extract) -> str:
    subject = f"The file {document.title[:200]}" if document.title else "A file"
    if not extract.text:
        return omission_note(subject, extract.problem)
    rest = omission_note("The rest of it", extract.problem) if extract.problem else ""
    return f"[{subject}, as text]\n{extract.text}\n{rest}"

"""Uploaded files, through both vendors' SDKs."""

import base64
import json

import openai
import pytest

from tests.support import image_part

IMAGE_URL = image_part(28, 28)["image_url"]["url"]
IMAGE = IMAGE_URL.partition(",")[2]
TEXT = base64.b64encode(b"Tonnage rose.").decode()
TEXT_URL = f"data:text/plain;base64,{TEXT}"


def test_openais_sdk(site, client):
    first = client.files.create(file=("月.html", b"<script>"), purpose="user_data")
    life = {"anchor": "created_at", "seconds": 3_600}
    second = client.files.create(file=("b.png", b"\0\1"), purpose="vision", expires_after=life)
    assert (first.filename, first.bytes, second.expires_at - second.created_at) == (
        "月.html",
        8,
        3_600,
    )
    assert client.files.retrieve(first.id) == first
    assert list(client.files.list(limit=1)) == [second, first]
    assert list(client.files.list(purpose="vision")) == [second]
    content = client.files.content(first.id)
    assert content.content == b"<script>"
    assert content.response.headers["content-type"] == "application/octet-stream"
    site.skipped_s = 3_601
    assert list(client.files.list()) == [first]
    assert client.files.delete(first.id).deleted and not client.files.list().data


def test_anthropics_sdk(server):
    files = server.anthropic().files
    uploaded = [files.upload(file=(f"{n}.txt", b"text", "text/plain")) for n in range(3)]
    assert (uploaded[0].mime_type, uploaded[0].size_bytes) == ("text/plain", 4)
    assert list(files.list(limit=2)) == uploaded[::-1]
    assert files.retrieve_metadata(uploaded[0].id) == uploaded[0]
    assert files.download(uploaded[0].id).read() == b"text"
    assert files.delete(uploaded[0].id).type == "file_deleted"


@pytest.mark.parametrize(
    ("path", "named", "inline"),
    [
        ("/responses", {"type": "input_image", "file_id": "PNG"}, {"image_url": IMAGE_URL}),
        (
            "/responses",
            {"type": "input_file", "file_id": "TXT"},
            {"file_data": TEXT_URL, "filename": "a.txt"},
        ),
        (
            "/chat/completions",
            {"type": "image_url", "image_url": {"url": "ms://PNG"}},
            {"image_url": {"url": IMAGE_URL}},
        ),
        (
            "/chat/completions",
            {"type": "file", "file": {"file_id": "TXT"}},
            {"file": {"file_data": TEXT_URL, "filename": "a.txt"}},
        ),
        (
            "/messages",
            {"type": "image", "source": {"type": "file", "file_id": "PNG"}},
            {"source": {"type": "base64", "data": IMAGE}},
        ),
        (
            "/messages",
            {"type": "document", "source": {"type": "file", "file_id": "TXT"}},
            {"source": {"type": "base64", "media_type": "text/plain", "data": TEXT}},
        ),
    ],
)
@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_a_file_gives_the_prompt_of_its_inline_data(site, server, client, path, named, inline):
    text = json.dumps(named)
    for mark, name, data in (("PNG", "a.png", IMAGE), ("TXT", "a.txt", TEXT)):
        file = client.files.create(file=(name, base64.b64decode(data)), purpose="user_data")
        text = text.replace(mark, file.id)
    for part in (json.loads(text), {"type": named["type"]} | inline):
        history = [{"role": "user", "content": [part]}]
        request = (
            {"input": history} if path == "/responses" else {"messages": history, "max_tokens": 99}
        )
        server.http.post(path, json=request).raise_for_status()
    first, second = (job.generation for job in site.model.jobs)
    assert (first.prompt, first.images) == (second.prompt, second.images)
    assert first.images or "Tonnage rose." in site.model.prompt


def test_a_calls_own_file_id_is_left_alone(site, server):
    call = {
        "type": "tool_use",
        "id": "a",
        "name": "f",
        "input": {"file_id": "x", "content": [{"file_id": "y"}]},
    }
    answer = {"type": "tool_result", "tool_use_id": "a", "content": 'See "ms://z".'}
    messages = [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": [call]},
        {"role": "user", "content": [answer]},
    ]
    server.anthropic().messages.create(model="kimi", messages=messages, max_tokens=99)
    assert '"file_id": "y"' in site.model.prompt


def test_uploads_and_attachments_have_limits(site):
    server = site.start(limits={"file_bytes": 1_000, "attached_bytes": 1_500})
    client = server.openai()
    for size in (1_001, 100_000):
        with pytest.raises(openai.APIStatusError, match=r"limits\.file_bytes"):
            client.files.create(file=("a.txt", bytes(size)), purpose="user_data")
    file = client.files.create(file=("a.txt", b"x" * 1_000), purpose="user_data")
    parts = [{"type": "input_file", "file_id": file.id}] * 2
    with pytest.raises(openai.BadRequestError, match=r"limits\.attached_bytes"):
        client.responses.create(model="kimi", input=[{"role": "user", "content": parts}])
    form = {"content-type": "multipart/form-data; boundary=b"}
    for bad in (
        {"json": {}},
        {"files": {"other": b"x"}},
        {"content": b"--b\r\n\0", "headers": form},
    ):
        assert server.http.post("/files", **bad).status_code == 400

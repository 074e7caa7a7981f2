"""The download Job's own command, with the real `hf`, against a small hub on loopback."""

import hashlib
import json
import re
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import snapshot_download

from app.config.settings import load_settings
from loadtest.harness.servers import BIN, free_port
from tests.k8s.chart import GPU_CONFIGS, args_of, container, groups, render, tasks, variables

MODEL, DRAFT, TOKENIZER = "moonshotai/Kimi-K2.6", "team/draft", "team/tokenizer"
TOKENIZER_FILES = {"tiktoken.model", "tokenizer_config.json", "config.json"}
FILES = TOKENIZER_FILES | {"model.safetensors"}
DRAFTING = {"method": "eagle3", "model": DRAFT, "revision": "refs/pr/2"}
THREE_REPOSITORIES = {
    "tokenizer": TOKENIZER,
    "engine": {"revision": "v1", "speculative_config": DRAFTING},
}


def digest(text):
    return hashlib.sha1(text.encode()).hexdigest()


class Hub(BaseHTTPRequestHandler):
    """Every repository has FILES at every revision. It also answers as an HTTP proxy."""

    def do_GET(self):
        self.server.requests.append(self.path)
        path, headers = unquote(urlsplit(self.path).path), {}
        if match := re.fullmatch(r"/api/models/(.+?)/revision/(.+)", path):
            siblings = [{"rfilename": name} for name in FILES]
            body = {"id": match[1], "sha": digest(match[2]), "siblings": siblings}
        elif re.match(r"/api/models/.+/tree/", path):
            body = [{"type": "file", "path": n, "size": 2, "oid": digest(n)} for n in FILES]
        elif match := re.fullmatch(r"/(.+)/resolve/(\w+)/(.+)", path):
            commit = match[2] if len(match[2]) == 40 else digest(match[2])
            body, headers = {}, {"X-Repo-Commit": commit, "ETag": digest(match[3])}
        else:
            return self.send_error(404)
        content = json.dumps(body).encode()
        self.send_response(200)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def run_on(volume, command, environment):
    """Runs a container's command with `volume` in place of /models."""
    environment = environment | {"PATH": f"{BIN}:/bin", "HOME": str(volume)}
    environment = {
        name: value.replace("/models", str(volume)) for name, value in environment.items()
    }
    command = [part.replace("/models", str(volume)) for part in command]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def download(documents, volume):
    job = tasks(documents)["download"]
    run = run_on(volume, container(job)["command"] + container(job)["args"], variables(job))
    assert run.returncode == 0, run.stderr


def would_start(documents, group, volume):
    """Whether the group's init container ends without waiting."""
    command = list(groups(documents)[group]["template"]["spec"]["initContainers"][0]["command"])
    command[2] = "sleep() { exit 1; }\n" + command[2]
    return run_on(volume, command, {}).returncode == 0


def files_offline(volume, name, revision):
    """The lookup that vLLM makes under HF_HUB_OFFLINE."""
    folder = snapshot_download(
        name,
        revision=revision,
        cache_dir=volume / "hub",
        local_files_only=True,
        ignore_patterns="*",
    )
    return {path.name for path in Path(folder).iterdir()}


def test_a_mirror_gives_the_model_at_its_revision_a_tokenizer_and_a_draft(hub, tmp_path):
    documents = render(values={"args": THREE_REPOSITORIES, "modelVolume": {"hubEndpoint": hub.url}})
    assert not would_start(documents, "cpu", tmp_path)
    download(documents, tmp_path)
    assert files_offline(tmp_path, MODEL, "v1") == FILES
    assert files_offline(tmp_path, DRAFT, "refs/pr/2") == FILES
    assert files_offline(tmp_path, TOKENIZER, None) == TOKENIZER_FILES
    assert would_start(documents, "gpu", tmp_path)
    assert (tmp_path / "compile-cache" / "user").is_dir()

    next(tmp_path.glob("team--draft*.weights")).unlink()
    assert would_start(documents, "cpu", tmp_path) and not would_start(documents, "gpu", tmp_path)


def test_a_filled_volume_is_not_downloaded_again(hub, tmp_path):
    for files in ("tokenizer", "weights"):
        (tmp_path / f"moonshotai--Kimi-K2.6.{files}").touch()
    mirror = f"http://127.0.0.1:{free_port()}"  # only the proxy answers for it
    values = {"modelVolume": {"hubEndpoint": mirror, "proxy": hub.url}}
    documents = render("kimi", values)
    assert would_start(documents, "cpu", tmp_path) and would_start(documents, "gpu", tmp_path)
    download(documents, tmp_path)
    assert hub.requests == []

    download(render("kimi-offload", values), tmp_path)
    fetched = [request for request in hub.requests if "/resolve/" in request]
    assert fetched and all(request.startswith(f"{mirror}/lightseekorg/") for request in fetched)


@pytest.mark.parametrize(
    ("config", "args"),
    [
        *((name, {}) for name in GPU_CONFIGS),
        ("kimi", THREE_REPOSITORIES),
        ("kimi", {"engine": {"revision": "v1", "tokenizer_revision": "v2"}}),
        ("kimi", {"engine": {"tokenizer": TOKENIZER, "speculative_config": {"method": "ngram"}}}),
        ("kimi", {"model": "/mnt/Kimi-K2.6", "tokenizer": TOKENIZER}),
        ("kimi-offload", {"worker": "replay"}),
    ],
)
def test_the_job_downloads_what_the_server_reads(config, args, monkeypatch):
    monkeypatch.delenv("KIMI_TOKENIZER", raising=False)
    documents = render(config, {"args": args})
    words, downloaded = container(tasks(documents)["download"])["args"], {}
    for files, name, revision in zip(words[::4], words[1::4], words[2::4], strict=True):
        downloaded[name, revision] = downloaded.get((name, revision)) or files == "weights"
    repositories = load_settings(args_of(documents)).hub_repositories
    assert downloaded == {(r.name, r.revision or "main"): r.needs_weights for r in repositories}

"""The product's renderer and parser behind plain HTTP, with a function in the model's place."""

import contextlib
import http.server
import itertools
import json
import os
import threading

from app.api.registry import APIS
from app.parser.reply import reply_offline
from app.protocol.errors import ApiError

API_OF_PATH = {api.path: name for name, api in APIS.items()}


class Handler(http.server.BaseHTTPRequestHandler):
    """Passes each request to its server's `answer`, which returns (status, type, body)."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        status, content_type, data = self.server.answer(self.command, self.path, self.headers, body)
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.send_header("content-type", content_type)
            self.send_header("content-length", str(len(data)))
            self.send_header("x-request-id", os.urandom(4).hex())
            self.end_headers()
            self.wfile.write(data)

    do_GET = do_HEAD = do_POST

    def log_message(self, *_):
        pass


class _HttpServer(http.server.ThreadingHTTPServer):
    request_queue_size = 64


@contextlib.contextmanager
def serving(server, answer):
    server.answer, server.daemon_threads = answer, True
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def json_reply(document, status=200):
    return status, "application/json", json.dumps(document).encode()


class LocalServer:
    """Subclasses define `generate(request, api)`, which returns token ids."""

    key = ""
    pages = {}  # by path, a function that gives its text

    def __init__(self, pipeline, **listing):
        self.pipeline, self._prompts = pipeline, []
        self.listing = {
            "id": "kimi",
            "context_length": 262_144,
            "supports_image_in": bool(pipeline.family.image_patches),
            "supports_reasoning": pipeline.family.thinks != "never",
            "family": pipeline.family.name,
            "worker": "gpu",
        } | listing

    @contextlib.contextmanager
    def running(self):
        """Yields the URL."""
        with serving(_HttpServer(("127.0.0.1", 0), Handler), self.answer) as up:
            yield f"http://127.0.0.1:{up.server_port}"

    def answer(self, method, path, headers, body):
        path = path.partition("?")[0]
        if path == "/health":
            return json_reply({"status": "ok"})
        if self.key and (sent := headers.get("authorization")) != f"Bearer {self.key}":
            return json_reply({"error": {"message": f"Wrong key: {sent}"}}, 401)
        if path == "/v1/models":
            return json_reply({"data": [self.listing]})
        if path in self.pages:
            return 200, "text/plain", self.pages[path]().encode()
        if path not in API_OF_PATH:
            return json_reply({"error": {"message": "No such route."}}, 404)
        request, api = json.loads(body), API_OF_PATH[path]
        try:
            data = self.reply(request, api)
        except ApiError as error:
            return json_reply(APIS[api].writer.error_body(error), error.status)
        return 200, "text/event-stream" if request.get("stream") else "application/json", data

    def reply(self, request, api):
        prompt = self.pipeline.prompt(request, api)
        ids = prompt.token_ids
        spec = self.pipeline.job(request, api).reply
        spec.id = os.urandom(4).hex()
        cached = self.look_up(ids)
        output = self.generate(request, api)
        data = reply_offline(self.pipeline.replying, spec, prompt.counted_tokens, output, 4)
        if request.get("logprobs"):
            whole = json.loads(data)
            whole["choices"][0]["logprobs"] = {"content": [{"logprob": -0.5} for _ in output]}
            data = json.dumps(whole, separators=(",", ":")).encode()
        self._prompts.append(ids + output)
        # There is no Engine to report cache hits, so they are written into the usage.
        for name in (b'"cached_tokens":', b'"cache_read_input_tokens":'):
            data = data.replace(name + b"0", name + b"%d" % cached)
        uncached = b'"input_tokens":%d,"cache' % (prompt.counted_tokens - cached)
        return data.replace(b'"input_tokens":%d,"cache' % prompt.counted_tokens, uncached)

    def look_up(self, ids):
        """How many of a prompt's tokens are cached."""
        return max((_shared_length(ids, seen) for seen in self._prompts[:]), default=0)


def _shared_length(first, second):
    pairs = zip(first, second, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))

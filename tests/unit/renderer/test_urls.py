"""Fetching by URL, in real child processes. Every request goes to this test's own server."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address

import PIL.Image
import pytest

from app.protocol.errors import ApiError
from app.renderer.media import attachments
from app.renderer.media.urls import is_public
from app.util.children import Children
from tests.agent_requests import pdf, request_in, user
from tests.support import Pipeline
from tests.unit.renderer.files import saved, url_part


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        path, _, target = self.path.partition("?")
        if path == "/slow":
            self.server.over.wait(60)
        moved = {"/to": target, "/loop": "/loop"}.get(path)
        self.send_response(302 if moved else 404 if path == "/gone" else 200)
        if moved:
            self.send_header("location", moved)
        self.end_headers()
        image = PIL.Image.new("RGB", (28, 28 * len(self.server.asked)))
        self.wfile.write(pdf("Tides") if path == "/pdf" else saved(image, "PNG"))

    def log_message(self, *_):
        pass


@pytest.fixture
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.over = [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.over.set()
        server.shutdown()


def fetching(*hosts, **args):
    return Pipeline("k3", Children, **{"fetch_urls": True, "allowed_url_hosts": [*hosts]} | args)


def showing(url, *later):
    return {"messages": [user([url_part(url)]), *later]}


def test_only_addresses_on_the_internet_are_public():
    public = ["1.2.3.4", "2a00::1", "64:ff9b::102:304"]
    private = "127.0.0.1 0.0.0.0 10.0.0.1 172.16.0.1 192.168.0.1 169.254.0.1 100.64.0.1 224.0.0.1 "
    private += ":: ::1 fe80::1 fd00::1 ff02::1 ::ffff:127.0.0.1 64:ff9b::a00:1 2002:a00:1::"
    assert [a for a in [*public, *private.split()] if is_public(ip_address(a))] == public


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "0x7f.1"])
def test_by_default_the_servers_own_network_is_not_asked(site, host):
    with pytest.raises(ApiError, match=r"content\[0\]: its URL leads to no public address"):
        fetching().job(showing(f"http://{host}:{site.server_port}/a"))
    assert site.asked == []


@pytest.mark.parametrize(("others", "cause"), [(["*"], "no public"), ([], "allowed_url_hosts")])
def test_each_redirect_is_checked(site, others, cause):
    kimi = fetching("127.0.0.1", *others)
    assert kimi.job(showing(f"{site.url}/to?/a")).generation.images
    with pytest.raises(ApiError, match=cause):
        kimi.job(showing(f"{site.url}/to?http://localhost:{site.server_port}/secret"))
    assert "/secret" not in site.asked


@pytest.mark.parametrize(
    ("path", "args", "cause"),
    [
        ("/gone", {}, "status 404"),
        ("/loop", {}, "redirects more than"),
        ("/to?file:///a.png", {}, "no http or https"),
        ("/slow", {"limits": {"fetch_seconds": 1}}, "limits.fetch_seconds"),
        ("/a", {"limits": {"image_bytes": 9}}, "limits.image_bytes"),
        ("/a", {"fetch_urls": False}, "fetches no URLs"),
    ],
)
def test_a_failure_names_its_cause(site, path, args, cause):
    with pytest.raises(ApiError, match=cause):
        fetching("127.0.0.1", **args).job(showing(site.url + path))


def test_later_turns_keep_what_was_fetched_and_a_new_mention_does_not(site, monkeypatch):
    monkeypatch.setattr(attachments, "FRESH_URL_S", 0)
    kimi, url, reply = fetching("127.0.0.1"), site.url + "/a", {"role": "assistant", "content": "A"}
    (first,) = kimi.job(showing(url)).generation.images
    assert kimi.job(showing(url, reply, user("And?"))).generation.images == [first]
    old, new = kimi.job(showing(url, reply, user([url_part(url)]))).generation.images
    assert old == first != new
    assert kimi.job(showing(url, reply, user("And?")), salt="other").generation.images != [first]


def test_every_api_takes_a_url(site):
    kimi = fetching("localhost")
    image, file = (f"http://localhost:{site.server_port}/{name}" for name in ("a", "pdf"))
    for api, parts in {
        "messages": [
            {"type": "image", "source": {"type": "url", "url": image}},
            {"type": "document", "source": {"type": "url", "url": file}},
        ],
        "responses": [
            {"type": "input_image", "image_url": image},
            {"type": "input_file", "file_url": file},
        ],
    }.items():
        text = kimi.text(request_in(api, user(parts)), api)
        assert "<|media_pad|>" in text and "Tides" in text

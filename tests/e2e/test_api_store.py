"""The default store, and WebSockets, through Serve's proxy."""

import json
import stat

from websockets.sync.client import connect

from tests.e2e.client import KEYS, sdk


def test_a_chain_with_a_file_keeps_its_cache(server):
    client = sdk(server)
    file = client.files.create(file=("a.txt", b"Tonnage rose. " * 200), purpose="user_data")
    question = [{"role": "user", "content": [{"type": "input_file", "file_id": file.id}]}]
    first = client.responses.create(model="kimi", input=question)
    second = client.responses.create(model="kimi", input="So?", previous_response_id=first.id)
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens - 64 > 400
    (path,) = server.folder.glob(".local/state/kimi-serve/store.db")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_websocket_continues_a_response(server):
    url, headers = f"ws://127.0.0.1:{server.port}/v1/responses", {"x-api-key": KEYS[0]}
    request, lengths = {"type": "response.create", "input": "Hello.", "store": False}, []
    with connect(url, additional_headers=headers, proxy=None) as socket:
        for _ in range(2):
            socket.send(json.dumps(request))
            ends = ("error", "response.failed", "response.completed")
            response = next(e for e in map(json.loads, socket) if e["type"] in ends)["response"]
            request["previous_response_id"] = response["id"]
            lengths.append(response["usage"]["input_tokens"])
    assert lengths[1] > lengths[0]

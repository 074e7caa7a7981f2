"""Quotas across two Ingress replicas, and what their streams get when the server stops."""

import contextlib
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import psutil
import pytest

from loadtest.harness.servers import shipped_config, wait_for
from tests.e2e.client import post, scripted, sdk
from tests.support import HELLO, tokenizer_for

pytestmark = pytest.mark.soak
KEYS_FILE = """
- {name: narrow, key: narrow, max_open_requests: 3}
- {name: steady, key: steady, max_open_requests: 4}
- {name: metered, key: metered, tokens_per_minute: 3000}
- {name: free, key: free}
"""
ENDLESS = {"replay": {"token_ids": [1000] * 60_000}, "repetition_detection": {}}
SHORT = scripted([1000] * 3)


@pytest.fixture
def pair(launcher, tmp_path):
    (tmp_path / "keys.yaml").write_text(KEYS_FILE)
    config = shipped_config(
        "replay", {"Ingress": {"num_replicas": 2}}, tokenizer=tokenizer_for("k2.6")
    )
    environment = {"KIMI_API_KEYS_FILE": str(tmp_path / "keys.yaml")}
    return launcher.shared("two ingresses", config, environment)


def replica_of(server, response):
    """The name of the log file that has the request."""
    logs = server.folder / "ray" / "session_latest" / "logs" / "serve"

    def found():
        wanted = response.headers["x-request-id"]
        return [log.name for log in logs.glob("replica_*Ingress*") if wanted in log.read_text()]

    return wait_for(found, 20, "the request's log line")[0]


def statuses_on_both(server, key):
    """Asks until each replica has answered."""
    statuses, replicas = set(), set()

    def both_have_answered():
        with ThreadPoolExecutor(4) as pool:
            responses = list(pool.map(lambda _: post(server, SHORT, key=key), range(4)))
        statuses.update(response.status_code for response in responses)
        replicas.update(replica_of(server, response) for response in responses)
        return len(replicas) == 2

    wait_for(both_have_answered, 60, "an answer from each replica")
    return statuses


def wait_until_both_refuse(server, key):
    wait_for(lambda: statuses_on_both(server, key) == {429}, 20, "both to hear of it")


def chat_stream(server, key):
    create = sdk(server, key).chat.completions.create
    return create(model="kimi", messages=HELLO, stream=True, extra_body=ENDLESS)


def test_open_requests_are_limited_in_all_and_not_on_each_replica(pair):
    with contextlib.ExitStack() as streams:
        for _ in range(3):
            streams.enter_context(chat_stream(pair, "narrow"))
        wait_until_both_refuse(pair, "narrow")
        assert statuses_on_both(pair, "free") == {200}
    assert post(pair, SHORT, key="narrow").status_code == 200


def test_a_client_that_stays_at_its_limit_is_never_refused(pair):
    with ThreadPoolExecutor(4) as pool:
        responses = list(pool.map(lambda _: post(pair, SHORT, key="steady"), range(100)))
    assert {response.status_code for response in responses} == {200}
    assert len({replica_of(pair, response) for response in responses}) == 2


def test_spent_tokens_outlive_the_replica_that_counted_them(pair):
    messages = [{"role": "user", "content": f"{uuid.uuid4()} " + "word " * 100_000}]
    spender = post(pair, SHORT | {"messages": messages}, key="metered")
    assert spender.status_code == 200
    wait_until_both_refuse(pair, "metered")
    log = replica_of(pair, spender)
    (victim,) = [replica for replica in pair.replicas("Ingress") if replica["replica_id"] in log]
    psutil.Process(victim["pid"]).kill()
    pair.wait_until_settled()
    wait_until_both_refuse(pair, "metered")


@pytest.mark.ends_server
def test_ctrl_c_ends_every_apis_stream_with_an_error_that_its_sdk_raises(pair):
    claude = anthropic.Anthropic(base_url=pair.url, api_key="free", max_retries=0)
    options = {"model": "kimi", "stream": True, "extra_body": ENDLESS}
    streams = [
        chat_stream(pair, "free"),
        chat_stream(pair, "free"),
        sdk(pair, "free").responses.create(input="Hello", **options),
        claude.messages.create(messages=HELLO, max_tokens=60_000, **options),
    ]
    pair.command.send_signal(signal.SIGINT)
    for stream in streams:
        with pytest.raises((openai.APIError, anthropic.APIError), match="shutting down"):
            list(stream)

"""`kimi-serve verify` passes a sound server, and each check fails on a server with its fault."""

import base64
import io
import json
import re
import subprocess
import sys
import threading

import PIL.Image
import pytest

from app.cli.main import main
from app.cli.verify import cache_checks, inputs
from app.cli.verify.api_checks import KNOWN_ANSWERS
from app.cli.verify.speeds import Speed
from app.protocol.errors import ApiError
from tests.local_server import LocalServer, json_reply
from tests.support import pipeline

KEY = "a-secret-key"
ARGUMENTS = {
    "open_ticket": {"code": "WEB-1042", "severity": "high", "hours": 1.5, "assignee": None},
    "edit_file": {
        "path": "app.py",
        "edits": [{"kind": "replace", "old": "a", "new": "b"}, {"kind": "delete", "line": 7}],
    },
    "save_plan": {"plan": {"title": "Release", "steps": [{"title": "Test", "steps": []}]}},
    "record": inputs.FIXED_VALUE,
    "locker_code": {"locker": 12},
}
COLOURS = {(255, 0, 0): "red", (0, 128, 0): "green", (0, 0, 255): "blue", (255, 255, 0): "yellow"}
NEED_KIMI = {"vision", "tool-use", "coherence", "recall"}
NEED_KIMI |= {"cached-recall", "concurrent-recall", "host-recall"}
K3_AFTER_REASONING = ("<|close|>", "think", "<|sep|>", "<|open|>", "response", "<|sep|>")
RESTORED = "ray_vllm_external_prefix_cache_hits_total"
PARAGRAPH = "A hash table turns each key into an index, and keeps the value in that slot."


class SoundServer(LocalServer):
    """Its model knows the answer to each of the checks' questions."""

    key = KEY
    engine = {
        "gpu": "NVIDIA H200",
        "replicas": 1,
        "gpu_cache_tokens": 20_000,
        "host_cache_tokens": 90_000,
        "arguments": {"tensor_parallel_size": 8, "decode_context_parallel_size": 8},
    }

    def __init__(self, family="k2.6", strict_api=False, **listing):
        super().__init__(pipeline(family, strict_api=strict_api), **listing)
        self.restored, self.request = 0, threading.local()
        self.pages = {
            "/version": lambda: json.dumps({"engine": self.engine}),
            "/metrics": lambda: f'{RESTORED}{{engine="0"}} {self.restored}\n',
        }

    def look_up(self, ids):
        """Its GPUs hold the last request, unless that was one that evicts."""
        cached = self.request.cached = super().look_up(ids)
        self.request.restored = cached > 1_000 and len(self._prompts[-1]) > 25_000
        self.restored += cached * self.request.restored
        return cached

    def generate(self, request, api):
        p, prompt = self.pipeline, self.pipeline.text(request, api)
        k3 = p.family.name == "k3"
        ids = []
        if prompt.endswith(("<think>", "think<|sep|>")):
            ids = p.ids(self.reasoning(), *(K3_AFTER_REASONING if k3 else ["</think>"]))
        name = self.tool(request)
        ids += [] if name else p.vocabulary.encode(self.text(request, prompt))
        ids += p.ids("<|close|>", "response", "<|sep|>") if k3 else []
        if name:
            ids += p.call_ids(name, json.dumps(self.arguments(name), ensure_ascii=False))
        return [*ids, p.stop]

    def reasoning(self):
        return "Let me see."

    def tool(self, request):
        if isinstance(choice := request.get("tool_choice"), dict):
            return choice.get("function", choice).get("name")
        unforced = "tools" in request and not choice and len(request["messages"]) == 1
        return "locker_code" if unforced else None

    def arguments(self, name):
        return ARGUMENTS[name]

    def text(self, request, prompt):
        if "Record this" in prompt:
            return json.dumps(inputs.FIXED_VALUE, ensure_ascii=False)
        if image := re.search(r'base64,([^"]+)', json.dumps(request)):
            pixels = PIL.Image.open(io.BytesIO(base64.b64decode(image[1])))
            return " and ".join(COLOURS[pixels.getpixel((x, 0))] for x in (0, 447))
        if doors := re.findall(r"What is the code of the (\w+)", prompt):
            return re.search(rf"{doors[-1]} is (\d+)|$", prompt)[1] or "I do not know."
        if result := re.search(r'"content": "(\d+)"', json.dumps(request)):
            return f"It is {result[1]}."
        return next((answer for q, answer in KNOWN_ANSWERS.items() if q in prompt), PARAGRAPH)


@pytest.fixture
def verify(monkeypatch, capsys):
    def run(server, *options, key=KEY):
        with server.running() as url:
            command = [
                "kimi-serve",
                "verify",
                url,
                "--long-prompt-tokens",
                "2000",
                "--evict",
                *options,
            ]
            monkeypatch.setattr(sys, "argv", command)
            monkeypatch.setenv("KIMI_API_KEY", key)
            return main(), *capsys.readouterr()

    return run


def checks_with(verdict, output):
    return set(re.findall(rf"^{verdict}  (\S+)", output, re.MULTILINE))


def test_a_sound_server_passes_every_check_and_every_check_has_a_fault_below(verify):
    status, output, _ = verify(SoundServer())
    assert (status, checks_with("pass", output)) == (0, {check for check, *_ in FAULTS}), output
    assert re.search(r"Prefill: [\d,]+ tokens/s", output)


@pytest.mark.parametrize(
    ("server", "skipped"),
    [
        ({"worker": "replay"}, NEED_KIMI),
        ({"family": "k2"}, {"thinking", "image", "vision"}),
        ({"family": "k2.7", "context_length": 65_536}, set()),
        ({"family": "k3", "strict_api": True}, set()),
    ],
)
def test_what_a_server_cannot_show_is_skipped(verify, server, skipped):
    status, output, _ = verify(SoundServer(**server))
    assert (status, checks_with("skip", output)) == (0, skipped), output


def overriding(**methods):
    return type("FaultyServer", (SoundServer,), methods)


def saying(text, to=""):
    def say(self, request, prompt):
        return text if to in prompt else SoundServer.text(self, request, prompt)

    return overriding(text=say)


def altering_replies(pattern, replacement, streams_only=False):
    def reply(self, request, api):
        data = SoundServer.reply(self, request, api)
        spared = streams_only and not request.get("stream")
        return data if spared else re.sub(pattern, replacement, data)

    return overriding(reply=reply)


def altering_requests(pattern, replacement):
    def reply(self, request, api):
        altered = json.loads(re.sub(pattern, replacement, json.dumps(request)))
        return SoundServer.reply(self, altered, api)

    return overriding(reply=reply)


def calling(name, **changes):
    return overriding(arguments=lambda _, n: ARGUMENTS[n] | (changes if n == name else {}))


def forgetting(when):
    def say(self, request, prompt):
        return "It is 12." if when(self) else SoundServer.text(self, request, prompt)

    return overriding(text=say)


def losing_evicted_prompts(self, ids):
    cached = SoundServer.look_up(self, ids)
    return 0 if self.request.restored else cached


def refuse(self, request, api):
    raise ApiError(503, f"No replica for {KEY}.")


FAULTS = [
    ("chat-api", overriding(reply=refuse), "HTTP 503"),
    ("chat-api", saying(""), "the answer is empty"),
    ("chat-api", saying("Hello<|im_end|>"), "control token"),
    ("chat-api", altering_replies(rb"\[DONE\]", b'{"error":"lost"}'), "ended with an error"),
    ("messages-api", altering_replies(rb"event: message_stop\n.*", b""), "cut short"),
    ("messages-api", altering_replies(rb'"output_tokens":\d+', b'"output_tokens":0'), "usage"),
    ("responses-api", altering_replies(rb'"delta":"', b'"delta":"x'), "do not add up"),
    ("responses-api", altering_replies(rb'"usage"', b'"other"'), "malformed"),
    ("chat-tools", calling("open_ticket", code="web-1"), "breaks its schema"),
    ("chat-tools", altering_replies(rb"call_[0-9a-f]{24}", b"same"), "two calls have the id"),
    ("messages-tools", calling("edit_file", edits=[{"kind": "delete"}] * 2), "breaks its schema"),
    ("responses-tools", calling("save_plan", plan={"title": "a", "steps": [1]}), "its schema"),
    ("responses-tools", overriding(tool=lambda *_: None), "expected one call"),
    ("streaming", altering_replies("你好".encode(), b"??", streams_only=True), "streamed reply"),
    (
        "streaming",
        altering_replies(rb'"prompt_tokens":', b'"prompt_tokens":1', streams_only=True),
        "the prompt's size",
    ),
    ("thinking", overriding(reasoning=lambda _: ""), "no reasoning"),
    ("thinking", altering_requests("reasoning_content", "ignored"), "does not reach"),
    ("thinking", altering_requests("disabled", "enabled"), "cannot be turned off"),
    ("image", altering_requests(r'\{"type": "image_url".*?\}\}, ', ""), "added only 0"),
    ("vision", saying("green and red"), "yellow and blue was described"),
    ("tool-use", overriding(tool=lambda *_: None), "expected one call"),
    ("tool-use", calling("locker_code", locker=1), "wrong call"),
    ("tool-use", saying("I do not know."), "ignores the tool's result"),
    ("coherence", saying("Paris"), "was answered with"),
    ("coherence", saying("the key " * 100, to="hash table"), "repeats itself"),
    ("coherence", saying("key 钥ключ مفتاح", to="hash table"), "garbled"),
    ("messages-api", saying("He\ufffdllo"), "not UTF-8"),
    ("long-prompt", altering_requests(r'("content": ".{500})[^"]*', r"\1 "), "was cut to"),
    ("recall", saying("It is 12."), "Try first: args.engine.decode_context_parallel_size: 1"),
    ("cached-recall", forgetting(lambda s: s.request.cached > 1_000), "after a cache hit"),
    ("concurrency", altering_replies(rb'"finish_reason":"stop"', b'"x":1'), "malformed"),
    ("concurrency", saying("!" * 40, to="garage? "), "NaN logits"),
    ("concurrent-recall", saying("It is 12.", to="garage? "), "beside other requests"),
    ("host-tier", overriding(look_up=losing_evicted_prompts), "found 0%"),
    ("host-recall", forgetting(lambda s: s.request.restored), "kv_offloading_size: null"),
    ("logprobs", altering_replies(rb"-0.5", b"null"), "the logits hold NaN"),
    ("logprobs", altering_replies(rb"-0.5", b"-9999.0"), "the logits hold NaN"),
    ("chat-api", overriding(reasoning=lambda _: "So" + "!" * 40), "Try first"),
    ("speed", overriding(reply=refuse), "HTTP 503"),
    ("prefix-cache", altering_replies(rb'"cached_tokens":\d+', b'"cached_tokens":0'), "found 0%"),
]


@pytest.mark.parametrize(("check", "server", "message"), FAULTS)
def test_a_check_fails_on_its_fault(verify, check, server, message):
    status, output, _ = verify(server(), "--only", check)
    assert (status, checks_with("FAIL", output)) == (1, {check}), output
    assert message in output


def test_the_report_holds_the_failed_exchange_and_not_the_key(verify, tmp_path):
    path = tmp_path / "report.json"
    status, output, _ = verify(overriding(reply=refuse)(), "--report", str(path))
    checks = {check["name"]: check for check in json.loads(path.read_text())["checks"]}
    assert (status, {check["verdict"] for check in checks.values()}) == (1, {"FAIL"})
    assert checks["chat-api"]["failed_exchange"]["request"]["messages"]
    assert checks["chat-api"]["request_ids"][0] in output
    assert "No replica for [key]" in output
    assert KEY not in output + path.read_text()


def test_a_report_on_standard_output_is_all_that_it_holds(verify):
    _, output, errors = verify(SoundServer(), "--only", "chat-api", "--report", "-")
    assert json.loads(output)["passed"] is True
    assert checks_with("pass", errors) == {"chat-api"}


def test_a_report_has_speeds_at_several_lengths_beside_the_prediction(verify):
    _, output, errors = verify(SoundServer(), "--only=speed", "--report=-")
    report = json.loads(output)
    speeds = report["tokens_per_s"]
    assert (report["gpu"], len({speed["prompt_tokens"] for speed in speeds})) == ("NVIDIA H200", 4)
    assert [(s["phase"], s["streams"]) for s in speeds[:3]] == [
        ("prefill", 1),
        ("decode", 1),
        ("decode", 16),
    ]
    assert speeds[1]["predicted"] > speeds[2]["predicted"] > speeds[-1]["predicted"] > 0
    assert re.search(r"Prefill: [\d,]+ tokens/s, \d+% of the predicted [\d,]+", errors)
    assert "[1/1] speed: 8,000 tokens" in errors


def test_a_speed_under_half_of_the_prediction_is_marked():
    assert ["slow" in Speed("decode", 9, 1, speed, 100).line() for speed in (0, 40, 90)] == [
        0,
        1,
        0,
    ]


def test_the_advice_passes_over_settings_that_are_off(verify):
    server = saying("It is 12.")()
    server.engine = server.engine | {"arguments": {"kv_cache_dtype": "fp8"}}
    assert "Try first: args.engine.kv_cache_dtype: auto" in verify(server, "--only=recall")[1]


def test_the_concurrent_requests_are_open_together(verify):
    together = threading.Barrier(16)

    def reply(self, request, api):
        together.wait(60)
        return SoundServer.reply(self, request, api)

    assert verify(overriding(reply=reply)(), "--only=concurrency")[0] == 0


def test_a_hit_on_the_gpus_does_not_pass_for_a_restore(verify, monkeypatch):
    monkeypatch.setattr(cache_checks, "METRICS_WAIT_S", 0)
    _, output, _ = verify(overriding(look_up=LocalServer.look_up)(), "--only=host-recall")
    assert checks_with("skip", output) == {"host-recall"}


@pytest.mark.parametrize(
    "refusal",
    [
        json_reply({"error": {"code": "server_full"}}, 429),
        (200, "text/event-stream", b'data: {"error": {"code": "server_full"}}\n\n'),
    ],
)
def test_a_full_server_is_not_a_broken_one(verify, refusal):
    refusals = [refusal] * 2

    def answer(self, method, path, headers, body):
        if "x-session-id" in headers and refusals:
            return refusals.pop()
        return SoundServer.answer(self, method, path, headers, body)

    server, options = overriding(answer=answer), ["--only=chat-api", "--only=recall"]
    status, output, _ = verify(server(), *options)
    assert (status, checks_with("full", output)) == (0, {"recall"})
    assert "1 passed, 0 failed, 0 skipped, 1 not run: the server is full" in output
    _, output, errors = verify(server(), *options, "--wait=30")
    assert "2 passed" in output and "the server is full; trying again" in errors


def test_it_waits_for_a_server_that_is_loading(verify):
    refusals = [json_reply({}, 503)] * 2

    def answer(self, *request):
        return refusals.pop() if refusals else SoundServer.answer(self, *request)

    status, _, errors = verify(overriding(answer=answer)())
    assert status == 2
    assert "is not ready" in errors
    assert verify(overriding(answer=answer)(), "--wait=30", "--only=chat-api")[0] == 0


@pytest.mark.parametrize(
    ("options", "key", "message"),
    [
        ([], "wrong-key", "Set KIMI_API_KEY"),
        ([], "ключ", "printable ASCII"),
        (["--only=pace"], KEY, "there is no check 'pace'"),
        (["--gpu=H200"], KEY, "pass both"),
        (["--config=absent.yaml", "--gpu=H200"], KEY, "absent.yaml"),
        (["--config=kimi", "--gpu=abacus"], KEY, "H200"),
        (["--only=chat-api", "--report=/absent/report.json"], KEY, "cannot write"),
    ],
)
def test_a_bad_option_is_named(verify, options, key, message):
    status, _, errors = verify(SoundServer(), *options, key=key)
    assert status == 2
    assert message in errors
    assert key not in errors


def test_it_imports_neither_ray_nor_vllm():
    code = (
        "import sys; from app.cli.main import main; main();"
        "sys.exit(sorted({'ray', 'vllm', 'torch'} & sys.modules.keys()) or 0)"
    )
    with SoundServer().running() as url:
        options = [url, f"--api-key={KEY}", "--only=chat-api", "--config=kimi", "--gpu=H200"]
        run = subprocess.run([sys.executable, "-c", code, "verify", *options], capture_output=True)
    assert run.returncode == 0, run.stderr
    assert b"1 passed" in run.stdout

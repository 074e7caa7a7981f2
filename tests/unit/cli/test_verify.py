"""`kimi-serve verify` passes a sound server, and each check fails on a server with its fault."""

import base64
import io
import json
import re
import subprocess
import sys

import PIL.Image
import pytest

from app.cli.main import main
from app.cli.verify import inputs
from app.cli.verify.checks import KNOWN_ANSWERS
from app.cli.verify.report import speed_line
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
K3_AFTER_REASONING = ("<|close|>", "think", "<|sep|>", "<|open|>", "response", "<|sep|>")
PARAGRAPH = "A hash table turns each key into an index, and keeps the value in that slot."


class SoundServer(LocalServer):
    """Its model knows the answer to each of the checks' questions."""

    key = KEY

    def __init__(self, family="k2.6", strict_api=False, **listing):
        super().__init__(pipeline(family, strict_api=strict_api), **listing)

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
        if fact := re.search(r'vault is (\d+)|"content": "(\d+)"', json.dumps(request)):
            return f"It is {fact[1] or fact[2]}."
        return next((answer for q, answer in KNOWN_ANSWERS.items() if q in prompt), PARAGRAPH)


@pytest.fixture
def verify(monkeypatch, capsys):
    def run(server, *options, key=KEY):
        with server.running() as url:
            command = ["kimi-serve", "verify", url, "--long-prompt-tokens", "2000", *options]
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
        ({"worker": "replay"}, {"vision", "tool-use", "coherence", "recall"}),
        ({"family": "k2"}, {"thinking", "image", "vision"}),
        ({"family": "k2.7", "context_length": 2048}, set()),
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
    ("chat-tools", altering_replies(rb"functions\.\w+:\d+", b"same"), "two calls have the id"),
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
    ("coherence", saying("!!!!!!!!"), "was answered with"),
    ("coherence", saying("the key " * 100, to="hash table"), "repeats itself"),
    ("coherence", saying("key 钥ключ\ufffd مفتاح", to="hash table"), "garbled"),
    ("long-prompt", altering_requests(r'("content": ".{500})[^"]*', r"\1 "), "was cut to"),
    ("recall", saying("It is 12."), "the long prompt holds"),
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


def test_speeds_stand_beside_the_prediction(verify):
    _, output, _ = verify(SoundServer(), "--only=long-prompt", "--config=kimi", "--gpu=H200")
    assert re.search(r"Prefill: [\d,]+ tokens/s, \d+% of the predicted [\d,]+", output)
    assert "Decode:  not measured" in output
    assert "40% of the predicted 100: slow" in speed_line("Decode:", 40, 100)
    assert speed_line("Decode:", 90, 100).endswith("90% of the predicted 100")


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
        (["--only=speed"], KEY, "there is no check 'speed'"),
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

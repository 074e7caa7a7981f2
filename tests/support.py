"""What the tests share: Kimi's vocabulary, the cases, and the pipeline without Ray."""

import asyncio
import base64
import io
import json
import os
import shutil
import threading
from functools import cache
from pathlib import Path

import PIL.Image
import pytest

from app.config.settings import load_settings
from app.kimi.vocabulary import fetch
from app.parser.reply import ReplyResources, reply_offline
from app.protocol.context import Caller, RequestContext
from app.protocol.errors import ConfigError
from app.protocol.messages import Submission
from app.renderer.jobs import JobBuilder
from app.util.children import Children

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
HELLO = [{"role": "user", "content": "Hello"}]


def missing(reason):
    """Skips, except in CI, where nothing may be missing."""
    (pytest.fail if os.environ.get("KIMI_TESTS_MUST_RUN") else pytest.skip)(reason)


def program(name):
    """A program that `.ci/install-tools` provides."""
    folders = [str(ROOT / ".tools" / folder / "bin") for folder in ("k8s", "postgres")]
    path = os.pathsep.join([*folders, os.environ["PATH"]])
    return shutil.which(name, path=path) or missing(f"{name} is missing; run .ci/install-tools")


@cache
def _find_tokenizer(k3):
    variable = "KIMI_K3_TOKENIZER" if k3 else "KIMI_TOKENIZER"
    source = os.environ.get(variable) or ("moonshotai/Kimi-K3" if k3 else "moonshotai/Kimi-K2.5")
    try:
        fetch(source, "tokenizer_config.json")
        return str(fetch(source, "tiktoken.model").parent.absolute()), None
    except ConfigError as error:
        return None, f"Kimi's vocabulary is not at hand; set {variable}. {error}"


def tokenizer_for(family):
    folder, reason = _find_tokenizer(family.startswith("k3"))
    return folder or missing(reason)


def small_model_folder(*more_files):
    """A folder with the tokenizer of `configs/local.yaml`'s model, and these files of it."""
    try:
        for name in ("config.json", "tokenizer.json", "tokenizer_config.json", *more_files):
            path = fetch("HuggingFaceTB/SmolLM2-135M-Instruct", name)
    except ConfigError as error:
        missing(str(error))
    return str(path.parent)


def seeds(quick, in_all):
    """For `parametrize`. Those after the quick ones are soak tests."""
    return [
        pytest.param(seed, marks=[pytest.mark.soak] * (seed >= quick)) for seed in range(in_all)
    ]


def read_lines(path):
    return [json.loads(line) for line in path.read_text().split("\n") if line]


CASES = read_lines(DATA / "parse.jsonl")


def tool(name, properties=None, required=(), **function):
    parameters = {"type": "object", "properties": properties or {}, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": parameters} | function}


def tool_with(parameters, name="f", **function):
    return {"type": "function", "function": {"name": name, "parameters": parameters} | function}


WEATHER = tool("get_weather", {"city": {"type": "string"}, "days": {"type": "integer"}}, ["city"])
WRITE = tool(
    "write_file", {"path": {"type": "string"}, "content": {"type": "string"}}, ["path", "content"]
)


def call(call_id, name="get_weather", arguments='{"city": "Oslo"}'):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def anthropic_tools(tools):
    functions = [dict(tool["function"]) for tool in tools]
    return [{"input_schema": function.pop("parameters", {})} | function for function in functions]


def responses_tools(tools):
    return [
        {"type": "function", "parameters": None, "strict": None} | tool["function"]
        for tool in tools
    ]


def image_part(width, height, colour="red"):
    data = io.BytesIO()
    PIL.Image.new("RGB", (width, height), colour).save(data, "PNG")
    url = "data:image/png;base64," + base64.b64encode(data.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def case_request(case):
    request = {"messages": HELLO, "tools": case["tools"]}
    if not case["thinking"]:
        request["thinking"] = {"type": "disabled"}
    return request


class InProcess(Children):
    """Saves a process for each grammar and image. It has no limits."""

    async def run(self, key, cpu_seconds, function, *args):
        return function(*args)


@cache
def _loop():
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def result_of(coroutine):
    """Its result, whether or not the test has an event loop of its own."""
    return asyncio.run_coroutine_threadsafe(coroutine, _loop()).result()


class Pipeline:
    def __init__(self, family, children=InProcess, **args):
        args = {"fetch_urls": False} | args
        args = {"model": "m", "family": family, "tokenizer": tokenizer_for(family)} | args
        self.settings = load_settings(args)
        self.family = self.settings.model_family
        self.rendering, self.replying = (
            JobBuilder(self.settings, children),
            ReplyResources(self.settings),
        )
        self.vocabulary = self.rendering.vocabulary
        self.stop = self.vocabulary.stop_ids(self.family.format)[0]

    def job(self, request, api="chat", salt="", context=None, context_length=None):
        body = request if isinstance(request, bytes) else json.dumps(request).encode()
        context = context or RequestContext("id", Caller(cache_salt=salt))
        submission = Submission(context, api, body, context_length)
        return result_of(self.rendering.job(submission))

    def _read(self, request, api):
        submission = Submission(RequestContext("id"), api, json.dumps(request).encode())
        return submission, self.rendering.read(submission)

    def prompt(self, request, api="chat"):
        return result_of(self.rendering.prompt(*self._read(request, api)))

    def tokenize(self, request, api="chat"):
        submission = Submission(RequestContext("id"), api, json.dumps(request).encode())
        return result_of(self.rendering.tokenize(submission))

    def constraints(self, request, api="chat"):
        return self.rendering.constraints(self._read(request, api)[1])

    def text(self, request, api="chat"):
        return self.vocabulary.decode(self.prompt(request, api).token_ids)

    def ids(self, *parts):
        """A string that is exactly a control token's name is that token."""
        control = self.vocabulary.control
        return [
            token
            for part in parts
            for token in ([control[part]] if part in control else self.vocabulary.encode(part))
        ]

    def case_ids(self, case):
        ids = []
        for part in case["output"]:
            text = isinstance(part, str)
            ids += self.vocabulary.encode(part) if text else self.ids(part["special"])
        return [*ids, self.stop] if case["finish"] == "stop" else ids

    def raw_reply(self, request, ids, step=None, api="chat"):
        read = self._read(request, api)
        spec = self.rendering.reply_spec(*read, result_of(self.rendering.prompt(*read)))
        return reply_offline(self.replying, spec, 100, ids, step)

    def whole(self, request, ids, api="chat"):
        return json.loads(self.raw_reply(request, ids, api=api))

    def choice(self, request, ids):
        return self.whole(request, ids)["choices"][0]

    def chunks(self, request, ids, step=1, api="chat"):
        return sse_events(self.raw_reply(request | {"stream": True}, ids, step, api))

    def call_ids(self, name, arguments, number=0):
        """A block with one call, as this family writes it. `arguments` is JSON text."""
        if not self.family.format.brackets:
            return self.ids(
                "<|tool_calls_section_begin|>", "<|tool_call_begin|>", f"functions.{name}:{number}",
                "<|tool_call_argument_begin|>", arguments, "<|tool_call_end|>",
                "<|tool_calls_section_end|>",
            )  # fmt: skip
        history = [*HELLO, {"role": "assistant", "tool_calls": [call("a", name, arguments)]}]
        ids = self.prompt({"messages": history}).token_ids
        opening = self.ids("<|open|>", "tools", "<|sep|>")
        start = next(i for i in range(len(ids)) if ids[i : i + 3] == opening)
        return ids[start : ids.index(self.stop, start)]

    def turn_ids(self, name, arguments, reasoning="Let me see."):
        """Reasoning, one call, and the end of the turn."""
        closing = ["<|close|>", "think", "<|sep|>"] if self.family.format.brackets else ["</think>"]
        return [*self.ids(reasoning, *closing), *self.call_ids(name, arguments), self.stop]


@cache
def pipeline(family, **args):
    return Pipeline(family, **args)


def sse_events(data):
    lines = [line for line in data.split(b"\n") if line.startswith(b"data: ")]
    return [json.loads(line[6:]) for line in lines if line != b"data: [DONE]"]


def fold_chunks(chunks, index=0):
    """A streamed choice, in the shape of a whole one."""
    message, calls, finish = {"role": "assistant", "content": "", "refusal": None}, [], None
    for choice in (c for chunk in chunks for c in chunk["choices"] if c["index"] == index):
        delta, finish = choice["delta"], choice["finish_reason"] or finish
        for key in ("content", "reasoning_content"):
            if delta.get(key):
                message[key] = message.get(key, "") + delta[key]
        for fragment in delta.get("tool_calls", ()):
            if "id" in fragment:
                assert fragment["index"] == len(calls)
                calls.append(call(fragment["id"], fragment["function"]["name"], ""))
            calls[fragment["index"]]["function"]["arguments"] += fragment["function"]["arguments"]
    if calls:
        message["tool_calls"] = calls
    return {"index": index, "message": message, "logprobs": None, "finish_reason": finish}


def calls_of(choice):
    calls = choice["message"].get("tool_calls", ())
    return [(c["function"]["name"], c["function"]["arguments"]) for c in calls]


def assert_expected(case, reasoning, content, calls):
    """`calls` are (name, arguments as text)."""
    expect = case["expect"]
    assert (reasoning or "").strip() == (expect["reasoning"] or "").strip()
    assert (content or "").strip() == (expect["content"] or "").strip()
    assert [name for name, _ in calls] == [c["name"] for c in expect["tool_calls"]]
    for (_, arguments), wanted in zip(calls, expect["tool_calls"], strict=True):
        if "raw" in wanted:
            assert arguments == wanted["raw"]
        else:
            got = json.dumps(json.loads(arguments), sort_keys=True)
            assert got == json.dumps(wanted["arguments"], sort_keys=True)

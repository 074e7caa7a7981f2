"""The `kimi-serve` commands that need no server or vLLM."""

import json
import subprocess
import sys
from unittest.mock import ANY

from loadtest.harness.servers import BIN
from tests.support import HELLO, ROOT, WEATHER, calls_of, fold_chunks, pipeline, tokenizer_for


def run(*arguments, lines=()):
    text = "".join((line if isinstance(line, str) else json.dumps(line)) + "\n" for line in lines)
    return subprocess.run(
        [BIN / "kimi-serve", *arguments], input=text, capture_output=True, text=True
    )


def run_lines(command, lines, *options):
    done = run(
        command, "--family", "k2.5", "--tokenizer", tokenizer_for("k2.5"), *options, lines=lines
    )
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_render_goes_on_after_a_bad_line():
    bad, good = run_lines("render", ["{", {"messages": HELLO}])
    assert "not valid JSON" in bad["error"]["message"]
    assert good["text"].endswith("Hello<|im_end|><|im_assistant|>assistant<|im_middle|><think>")
    assert good["token_ids"] == pipeline("k2.5").prompt({"messages": HELLO}).token_ids


def test_parse_whole_streamed_and_cut():
    request, ids = (
        {"messages": HELLO, "tools": [WEATHER]},
        pipeline("k2.5").turn_ids("get_weather", "{}"),
    )
    lines = [{"request": request, "token_ids": each} for each in (ids, [10**7], ids[:-1])]
    whole, bad, cut = run_lines("parse", lines)
    assert calls_of(whole["choices"][0]) == [("get_weather", "{}")]
    assert (bad["error"]["param"], cut["choices"][0]["finish_reason"]) == ("token_ids", "length")
    streamed = fold_chunks(run_lines("parse", lines, "--stream", "--step", "3")[0])
    whole["choices"][0]["message"]["tool_calls"][0]["id"] = ANY
    assert streamed == whole["choices"][0]


def test_a_tokenizer_that_does_not_suit_is_named():
    done = run("render", "--family", "k3", "--tokenizer", tokenizer_for("k2.5"))
    assert done.returncode == 2 and "does not suit the family k3" in done.stderr


def test_config_prints_the_shipped_file():
    assert run("config", "kimi").stdout == (ROOT / "configs/kimi.yaml").read_text()
    assert "there are kimi," in run("config", "nope").stderr


def test_only_the_engine_loads_vllm_or_torch():
    code = "import sys, app.main, app.cli.main; assert not {'vllm', 'torch'} & sys.modules.keys()"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

"""`configs/kimi-offload.yaml` on modelled H200s, with vLLM's own connector and async scheduler."""

import json
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

from app.standin.replay.directive import directive
from loadtest.chaos import essence, request_body
from loadtest.harness.servers import shipped_config, wait_for
from tests.e2e.client import KEYS, assert_fits, disturbed, post, scripted, total, wait_until_idle
from tests.e2e.prometheus import OFFLOAD_AND_DRAFTS, assert_charted
from tests.support import HELLO, WEATHER, WRITE, calls_of, pipeline, tokenizer_for, tool

BLOCK = 512  # vLLM's 64 tokens, times the 8 ranks of DCP
GPU_BLOCKS = 40
HOST_GIB = 30
BYTES_PER_TOKEN = (61 + 1) * 576 * 2  # the draft model has one layer
DRAFTS = 3


def on_h200(**args):
    replay = {"worker": "replay", "replay_hardware": "H200", "tokenizer": tokenizer_for("k2.6")}
    return shipped_config("kimi-offload", **replay, **args)


@pytest.fixture(scope="session")
def fault_file(tmp_path_factory):
    return tmp_path_factory.mktemp("offload") / "fault"


@pytest.fixture
def modelled(launcher, fault_file):
    """The GPU cache is tiny. A request that runs alone gets no drafts, and so is the control."""
    config = on_h200(
        replay_speed=3,
        resume_wait_s=400,
        engine={
            "max_model_len": 16_384,
            "num_gpu_blocks_override": GPU_BLOCKS,
            "kv_offloading_size": HOST_GIB,
            "kv_transfer_config": {"kv_connector_extra_config": {"fault_file": str(fault_file)}},
        },
    )
    speculation = config["applications"][0]["args"]["engine"]["speculative_config"]
    speculation["num_speculative_tokens"] = DRAFTS
    speculation["num_speculative_tokens_per_batch_size"] = [[1, 1, 0], [2, 256, DRAFTS]]
    environment = {"KIMI_API_KEYS": ",".join(KEYS)}
    return launcher.shared("modelled", config, environment)


def ask(server, topic, key=KEYS[0], words=6_000):
    """Returns the prompt's tokens in whole blocks, and how many were cached."""
    text = " ".join(Random(topic).choices(["red", "green", "blue", "white"], k=words))
    messages = [{"role": "user", "content": f"{topic}: {text}"}]
    ids = pipeline("k2.6").ids("</think>", "Done.", "<|im_end|>")
    reply = post(server, scripted(ids, messages=messages), key=key).json()
    assert reply["choices"][0]["message"]["content"] == "Done."
    usage = reply["usage"]
    whole_blocks = (usage["prompt_tokens"] - 1) // BLOCK * BLOCK
    return whole_blocks, usage["prompt_tokens_details"]["cached_tokens"]


def evict_from_the_gpus(server, topic):
    for number in range(2):
        ask(server, f"{topic} filler {number}", words=GPU_BLOCKS * BLOCK * 2 // 3)


def counts(server, *names):
    """vLLM's counters, once the Engine has exported everything that it has done."""
    marker = "vllm_request_params_max_tokens_bucket"

    def marked():  # only the request below has a max_tokens of 21 to 50
        return total(server, marker, le="50.0") - total(server, marker, le="20.0")

    before = marked()
    post(server, scripted([1], max_tokens=30))
    wait_for(lambda: marked() > before, 60, "the metrics")
    return [total(server, f"vllm_{name}_total") for name in names]


def test_one_process_has_the_cache_of_the_layout(modelled):
    log, host_tokens = modelled.log(), (HOST_GIB << 30) // BYTES_PER_TOKEN
    assert f"KV cache size: {GPU_BLOCKS * BLOCK:,} tokens" in log
    assert f"with {host_tokens} tokens of KV cache" in log
    assert not modelled.processes("ray::RayWorker")


def test_an_evicted_prompt_is_restored_for_its_own_key_only(modelled):
    names = ("external_prefix_cache_hits", "kv_offload_load_bytes")
    hits, loaded = counts(modelled, *names)
    size, cached = ask(modelled, "restored")
    assert cached == 0
    evict_from_the_gpus(modelled, "restored")
    assert ask(modelled, "restored", key=KEYS[1]) == (size, 0)
    assert ask(modelled, "restored") == (size, size)
    assert counts(modelled, *names) == [hits + size, loaded + size * BYTES_PER_TOKEN]


def test_a_failed_load_is_recomputed(modelled, fault_file):
    """The worker checks every hit, so the reply also shows that no unloaded block was used."""
    ask(modelled, "failed")
    evict_from_the_gpus(modelled, "failed")
    fault_file.write_text("fail")
    _, cached = ask(modelled, "failed")
    assert not fault_file.exists(), "no load was tried"
    assert cached == 0


def draft_cases():
    kimi = pipeline("k2.6")
    thought = "I should look at the file before I change it. " * 4
    arguments = json.dumps({"path": "a.py", "content": "x = 1\n" * 10})
    valid = kimi.turn_ids("write_file", arguments, thought)
    invalid = kimi.turn_ids("get_weather", '{"city": 5, "days": "three", "zzz": []}', thought)
    answer = kimi.ids(thought, "</think>", "One two three four. STOP five six.", "<|im_end|>")
    tools = {"tools": [WEATHER, WRITE]}
    return {
        "plain": scripted(answer),
        "valid call": scripted(valid, **tools),
        "invalid call": scripted(invalid, **tools, tool_choice="required"),
        "unknown tool": scripted(kimi.turn_ids("no_such_tool", "{}", thought), **tools),
        "stop string": scripted(answer, stop=["STOP"]),
        "logprobs": scripted(answer, logprobs=True, top_logprobs=2),
        **{f"budget {n}": scripted(valid, **tools, thinking_token_budget=n) for n in (0, 1, 6, 13)},
        **{f"max_tokens {n}": scripted(valid, **tools, max_tokens=n) for n in (1, 2, 7, 10)},
    }


def outcome(server, request):
    reply = post(server, request).json()
    (choice,) = reply["choices"]
    calls = calls_of(choice)
    choice["message"].pop("tool_calls", None)  # their ids may differ
    return choice, calls, reply["usage"]["completion_tokens"]


def test_right_and_wrong_drafts_change_no_reply(modelled):
    cases = draft_cases()
    names = ("spec_decode_num_draft_tokens", "spec_decode_num_accepted_tokens")
    before = counts(modelled, *names)
    expected = {name: outcome(modelled, request) for name, request in cases.items()}
    assert counts(modelled, *names) == before, "the control had drafts"
    assert_fits(*expected["invalid call"][1][0], [WEATHER])
    assert expected["stop string"][0]["message"]["content"] == "One two three four. "
    assert expected["logprobs"][0]["logprobs"]["content"]

    repeated = [*cases] * 3  # other drafts are wrong each time
    with ThreadPoolExecutor(len(cases)) as pool:
        got = list(pool.map(lambda name: outcome(modelled, cases[name]), repeated))
    assert got == [expected[name] for name in repeated]
    drafted, accepted = (a - b for a, b in zip(counts(modelled, *names), before, strict=True))
    assert 0.1 * drafted < accepted < 0.9 * drafted


def test_the_dashboard_shows_offload_and_drafts(modelled):
    ask(modelled, "charted")
    evict_from_the_gpus(modelled, "charted")
    ask(modelled, "charted")
    assert_directed_turns(modelled)
    assert_charted(modelled, OFFLOAD_AND_DRAFTS)


def assert_directed_turns(server):
    def run(tokens, call):
        messages = [*HELLO, {"role": "user", "content": "Go on. " + directive(tokens, call)}]
        request = {"messages": messages, "tools": [tool("bash")], "max_tokens": tokens}
        choice, calls, written = outcome(server, request)
        return choice["finish_reason"], calls, written

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(run, (60, 101, 60, 203), ("bash", "bash", "", ""))) == [
            ("tool_calls", [("bash", "{}")], 60),
            ("tool_calls", [("bash", "{}")], 101),
            ("stop", [], 60),
            ("stop", [], 203),
        ]


def test_a_directive_sets_a_turns_length_and_ending(modelled):
    assert_directed_turns(modelled)


@pytest.mark.soak
def test_a_misplaced_block_kills_the_core_and_drafted_calls_resume(modelled, fault_file):
    bodies = [request_body(pipeline("k2.6").vocabulary, seed) for seed in range(2)]
    for body in bodies:
        body["messages"] = HELLO
        body["replay"]["token_ids"][-20:-20] = pipeline("k2.6").ids(" and so on" * 300)
    in_a_call = b'"arguments":"{'
    expected = list(map(essence, disturbed(modelled, bodies, in_a_call, lambda: None)))
    ask(modelled, "misplaced")
    evict_from_the_gpus(modelled, "misplaced")

    def misplace():
        fault_file.write_text("misplace")
        ask(modelled, "misplaced")

    replies = disturbed(modelled, bodies, in_a_call, misplace)
    assert None not in expected and list(map(essence, replies)) == expected
    assert "CorruptCacheError" in modelled.log()
    wait_for(lambda: total(modelled, "kimi_failovers_total") >= 3, 60, "all three to be counted")
    wait_until_idle(modelled)


@pytest.mark.soak
def test_fused_steps_change_no_reply(launcher):
    server = launcher.fresh().start(on_h200(replay_speed=12))
    assert_directed_turns(server)
    cases = draft_cases()
    with ThreadPoolExecutor(len(cases)) as pool:
        got = dict(zip(cases, pool.map(lambda r: outcome(server, r), cases.values()), strict=True))
    for name in ("plain", "valid call"):
        offline = pipeline("k2.6").choice({"messages": HELLO, "tools": [WRITE]}, _ids(cases[name]))
        assert got[name][0]["message"]["content"] == offline["message"]["content"]
        assert got[name][1:] == (calls_of(offline), len(_ids(cases[name])))
    assert_fits(*got["invalid call"][1][0], [WEATHER])


def _ids(request):
    return request["replay"]["token_ids"]

"""`serve run configs/tiny.yaml`, over HTTP."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from loadtest.harness.servers import shipped_config, wait_for
from tests.e2e.client import KEYS, assert_fits, disturbed, post, total
from tests.reference import conversation
from tests.reference.conftest import LAYOUTS
from tests.reference.inputs import words
from tests.support import calls_of, pipeline, sse_events

pytestmark = pytest.mark.soak
SCORED = {"temperature": 0, "logprobs": True, "top_logprobs": 3}
TURNS = [request | SCORED for request in conversation.requests()]


def compare(oracle, request, entries):
    """Compares a reply's logprobs with those of the reply that transformers writes itself."""
    pieces, control = oracle.vocabulary.pieces, oracle.vocabulary.control
    generation = oracle.pipeline.job(request).generation
    expected = oracle.greedy(generation, control["<|tool_call_end|>"])  # the Parser ends it there
    shown = [(token, row) for token, row in expected if pieces[token]]  # no control tokens
    assert [bytes(entry["bytes"]) for entry in entries] == [pieces[t] for t, _ in shown]
    for entry, (token, row) in zip(entries, shown, strict=True):
        top = [other["logprob"] for other in entry["top_logprobs"]]
        oracle.compare([entry["logprob"]], row[[token]], entry["token"])
        oracle.compare(top, row.topk(len(top)).values, entry["token"])
        oracle.checked_tokens += 1


def config(oracle, **args):
    return shipped_config("tiny", tokenizer=oracle.pipeline.settings.tokenizer, **args)


@pytest.fixture
def tiny(launcher, oracle):
    return launcher.shared("short tiny", config(oracle), {"KIMI_API_KEYS": ",".join(KEYS)})


def ask(server, oracle, request, key=KEYS[0]):
    """Returns the choice, the prompt's length and its cached tokens."""
    response = post(server, request, key=key)
    assert response.status_code == 200, response.text
    (choice,), usage = response.json()["choices"], response.json()["usage"]
    compare(oracle, request, choice["logprobs"]["content"])
    return choice, usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]


def converse(tiny, oracle):
    choices, lengths, cached = zip(*(ask(tiny, oracle, turn) for turn in TURNS), strict=True)
    assert choices[0]["finish_reason"] == "tool_calls"
    assert_fits(*calls_of(choices[0])[0], conversation.TOOLS)
    assert cached[0] == 0 and cached[1] > lengths[0] - 40 and cached[2] > lengths[1] - 40
    assert len(tiny.processes("ray::RayWorker")) == 2
    for metric in "spec_decode_num_accepted_tokens_total", "kv_offload_store_bytes_total":
        wait_for(lambda name=f"vllm_{metric}": total(tiny, name), 60, metric)


def test_an_agents_conversation_has_the_logprobs_of_transformers(tiny, oracle):
    converse(tiny, oracle)


def test_a_conversation_comes_back_from_the_host_for_its_own_key(tiny, oracle):
    turn = TURNS[2] | {"cache_salt": "restored", "max_tokens": 3}
    _, length, _ = ask(tiny, oracle, turn)
    for seed in range(3):  # together they are longer than the GPU's cache
        filler = {"prompt": words(1_800, seed), "max_tokens": 1}
        assert post(tiny, filler, "/v1/completions").status_code == 200
    with ThreadPoolExecutor() as pool:
        own, other = pool.map(lambda key: ask(tiny, oracle, turn, key)[2], KEYS)
    assert own > length - 40 and other == 0
    restored = "vllm_external_prefix_cache_hits_total"
    wait_for(lambda: total(tiny, restored) >= own, 60, "the host's hits")


def test_a_call_with_an_image_resumes_after_a_worker_is_killed(tiny, launcher, oracle):
    launcher.forget()
    turn = TURNS[2] | {"tool_choice": "required", "max_tokens": 100, "stream": True}
    kill = tiny.processes("ray::RayWorker")[0].kill
    (reply,) = disturbed(tiny, [turn], b"reasoning_content", kill)
    choices = [choice for event in sse_events(reply.body) for choice in event["choices"]]
    compare(
        oracle,
        turn,
        [entry for c in choices for entry in (c.get("logprobs") or {}).get("content", ())],
    )
    assert choices[-1]["finish_reason"] == "tool_calls"
    assert "Lost the Engine replica" in tiny.replica_logs()


def test_the_split_decodes_from_blocks_that_another_replica_prefilled(launcher, oracle):
    server = launcher.fresh()
    server.start(config(oracle, prefill={"min_tokens": 100}, engine=LAYOUTS["drafts"]))
    for turn in TURNS:
        ask(server, oracle, turn | {"max_tokens": 8})
    wait_for(
        lambda: total(server, "kimi_remote_prefills_total", result="transferred") >= 2,
        60,
        "two transfers",
    )


def test_the_conversation_in_kimis_whole_vocabulary(launcher, oracle_of):
    oracle = oracle_of(pipeline("k2.6"))
    converse(launcher.shared("tiny", config(oracle)), oracle)

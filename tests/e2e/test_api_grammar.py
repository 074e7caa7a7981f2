"""The grammar inside real vLLM. The replay worker follows its script wherever the masks allow."""

import json
import pickle
import threading

import numpy as np

from tests.e2e.client import assert_fits, post, scripted
from tests.support import calls_of, pipeline, tool


def choice_for(server, tools, arguments, reasoning="Hm.", **fields):
    ids = pipeline("k2.6").turn_ids("f", arguments, reasoning)
    response = post(server, scripted(ids, tools=tools, max_tokens=1_000, **fields))
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]


def test_a_valid_call_is_untouched_and_a_repeated_key_is_not_written(server):
    properties = {key: {"enum": [1, 2]} for key in "abcdefg"}
    tools = [tool("f", properties | {"path": {"type": "string", "pattern": r"^src/|\.py$"}})]
    valid = '{"g": 1, "path": "app/x.py", "a": 2}'
    assert calls_of(choice_for(server, tools, valid)) == [("f", valid)]
    tools = [tool("f", properties)]
    [(_, arguments)] = calls_of(choice_for(server, tools, '{"a": 1, "a": 2}'))
    keys = [key for key, _ in json.loads(arguments, object_pairs_hook=list)]
    assert keys.count("a") == 1
    assert_fits("f", arguments, tools)


def test_the_thinking_budget_ends_the_reasoning(server):
    choice = choice_for(server, [tool("f")], "{}", " a" * 50, thinking_token_budget=7)
    assert choice["message"]["reasoning_content"].split() == ["a"] * 7


def test_a_call_with_slow_masks_still_ends(server):
    text = {"type": "string", "pattern": "^[^@]+@[^@]+$", "maxLength": 1_000}
    arguments = json.dumps({"to": "some words " * 80 + "@example"})
    assert calls_of(choice_for(server, [tool("f", {"to": text})], arguments)) == [("f", arguments)]


def test_a_thousand_tools_with_open_objects(server):
    tools = [tool(f"t{i}", {f"key_{i}": {"type": "object"}}) for i in range(999)] + [tool("f")]
    assert calls_of(choice_for(server, tools, '{"any": [1]}')) == [("f", '{"any": [1]}')]


def test_remote_workers_get_each_steps_own_masks_through_vllms_queue():
    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue
    from vllm.v1.core.sched.output import GrammarOutput

    from app.engine.vllm.grammar import CompactGrammarOutput, LocalBitmask

    writer = MessageQueue(n_reader=2, n_local_reader=0, connect_ip="127.0.0.1")
    readers = [MessageQueue.create_from_handle(writer.export_handle(), rank) for rank in (0, 1)]
    joining = [threading.Thread(target=reader.wait_until_ready) for reader in readers]
    for thread in joining:
        thread.start()
    writer.wait_until_ready()
    for thread in joining:
        thread.join()

    rng, request_ids = np.random.default_rng(0), [str(number) for number in range(256)]
    steps, local = [], LocalBitmask(300, 20_480)
    for distinct in (3, 100, 100, 256):  # from 52 rows up, the queue sends without copying
        rows = [rng.bytes(20_480) for _ in range(distinct)]
        steps.append([rows[number % distinct] for number in range(256)])
        output = CompactGrammarOutput(request_ids, steps[-1], local)
        assert output.grammar_bitmask.tobytes() == b"".join(steps[-1])
        assert len(pickle.dumps(output)) < (distinct + 1) * 20_480
        writer.enqueue(output)
    for reader in readers:
        for masks in steps:
            received = reader.dequeue(timeout=60)
            assert type(received) is GrammarOutput
            assert received.structured_output_request_ids == request_ids
            bitmask = received.grammar_bitmask  # as the GPU model runner's torch.from_numpy needs
            assert (bitmask.shape, bitmask.dtype) == ((256, 5_120), np.int32)
            assert bitmask.flags.writeable and bitmask.flags.c_contiguous
            assert bitmask.tobytes() == b"".join(masks)

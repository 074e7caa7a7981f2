"""Strict calls and answers, and the repetition guard: the real Relay and validator processes,
over an Engine whose model writes another turn at each attempt."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from app.parser import strict as strict_module
from app.parser.relay import SPARED_CALL_TOKENS, Relay
from app.parser.reply import Reply, ReplyResources
from app.protocol.errors import ApiError
from app.protocol.stream import Admitted, Outcome, ReplyChunk, Step
from app.schema.strict import violation
from app.transport.inbox import Stream
from tests.support import HELLO, WRITE, calls_of, fold_chunks, pipeline, sse_events, tool
from tests.unit.kimi.test_grammar import answer

both = pytest.mark.parametrize("family", ["k2.5", "k3"])
UNIQUE = {"type": "array", "uniqueItems": True}
TAG = tool("tag", {"ids": UNIQUE}, ["ids"], strict=True)
GOOD, BAD = '{"ids": [1, 2]}', '{"ids": [777, 777]}'


class Request:
    def __init__(self, family, journal=b"", **fields):
        self.kimi = kimi = pipeline(family)
        job = kimi.job({"messages": HELLO, "stream": True} | fields)
        self.sent, self.attempts = [], []
        reply = Reply(ReplyResources(kimi.settings), job.reply)
        self.relay = Relay(job, reply, SimpleNamespace(stream=0, send=self.sent.append), journal)

    def attempt(self, *turns, finish="stop", upto=None):
        """Each choice's turn goes on from the tokens that the Relay asks for, three at a time."""
        self.attempts.append(generation := self.relay.remaining())
        engine = Stream(SimpleNamespace(stream=0), self.relay.receive)
        engine.connection = connection = SimpleNamespace(send=lambda _: None)
        engine.receive(connection, Admitted(0, 10))
        for choice in generation.choices:
            turn, done = turns[choice.index], len(choice.generated)
            assert turn[:done] == choice.generated
            for start in range(done, upto or len(turn), 3):
                ids, is_last = turn[start : start + 3], start + 3 >= len(turn)
                rows = [([id], [-1.0]) for id in ids] if generation.sampling.logprobs == 0 else None
                engine.receive(
                    connection, Step(0, choice.index, ids, (is_last and finish) or None, rows)
                )
        return engine

    async def run(self, *attempts):
        for turn in attempts:
            assert not self.relay.is_done
            assert await self.attempt(turn).ended is Outcome.DONE
        assert self.relay.is_done
        return self.choice()

    def pieces(self, field="data"):
        return b"".join(getattr(item, field) for item in self.sent if type(item) is ReplyChunk)

    def choice(self, index=0):
        return fold_chunks(sse_events(self.pieces()), index)


@both
async def test_an_invalid_call_is_sampled_again_and_leaves_no_trace(family):
    request = Request(family, tools=[TAG], seed=7, temperature=0, logprobs=True)
    bad, good = (request.kimi.turn_ids("tag", text) for text in (BAD, GOOD))
    choice = await request.run(bad, bad, good)
    assert calls_of(choice) == [("tag", GOOD)] and choice["finish_reason"] == "tool_calls"
    assert choice["message"]["reasoning_content"] == "Let me see."
    assert b"777" not in request.pieces()
    assert len({attempt.choices[0].seed for attempt in request.attempts}) == 3
    assert [attempt.sampling.temperature for attempt in request.attempts] == [0, 0.6, 0.6]
    assert "tag" in request.kimi.vocabulary.decode(request.attempts[1].choices[0].generated)
    completed = request.sent[-1]
    assert completed.usage.completion == len(good)
    assert [outcome for outcome, _ in completed.calls] == ["resampled", "resampled", "clean"]


@both
async def test_an_invalid_answer_is_sampled_again(family):
    schema = {"name": "a", "schema": TAG["function"]["parameters"], "strict": True}
    request = Request(family, response_format={"type": "json_schema", "json_schema": schema})
    choice = await request.run(answer(family, BAD), answer(family, GOOD))
    assert (choice["message"]["content"], choice["finish_reason"]) == (GOOD, "stop")


async def test_after_three_more_attempts_the_error_names_the_tool_and_the_place():
    request = Request("k2.5", tools=[TAG])
    with pytest.raises(ApiError, match=r"'tag'.*attempts: 4.*/ids.*unique") as error:
        await request.run(*[request.kimi.turn_ids("tag", BAD)] * 4)
    assert error.value.status == 422 and not calls_of(request.choice())


async def test_a_call_that_the_grammar_guarantees_streams_and_never_finishes_invalid():
    request = Request("k2.5", tools=[tool("f", {"a": {"pattern": "^a"}}, strict=True)])
    engine = request.attempt(request.kimi.turn_ids("f", '{"a": "b"}'))  # as past llguidance's limit
    assert calls_of(request.choice()) == [("f", '{"a": "b"}')]
    with pytest.raises(ApiError, match="attempts: 1"):
        await engine.ended
    assert request.choice()["finish_reason"] is None


async def test_a_tool_that_is_not_strict_is_neither_held_nor_checked():
    request = Request("k2.5", tools=[TAG, tool("loose", {"ids": UNIQUE})])
    assert request.attempt(request.kimi.turn_ids("loose", BAD)).ended.done()
    assert calls_of(request.choice()) == [("loose", BAD)]


async def test_only_the_invalid_call_of_several_is_sampled_again():
    request = Request("k2.5", tools=[TAG])
    kimi = request.kimi
    first = kimi.turn_ids("tag", GOOD)[:-2]
    turns = [[*first, *kimi.call_ids("tag", text, 1)[1:], kimi.stop] for text in (BAD, GOOD)]
    assert calls_of(await request.run(*turns)) == [("tag", GOOD)] * 2
    assert len(request.attempts[1].choices[0].generated) > len(first)


async def test_each_choice_is_checked():
    request = Request("k2.5", tools=[TAG], n=2)
    bad, good = (request.kimi.turn_ids("tag", text) for text in (BAD, GOOD))
    await request.attempt(good, bad).ended
    await request.attempt(good, good).ended
    assert request.relay.is_done
    assert [calls_of(request.choice(index)) for index in (0, 1)] == [[("tag", GOOD)]] * 2


@pytest.mark.parametrize("lost", ["engine", "parser"])
@pytest.mark.parametrize("missing_tokens", [8, 0])
async def test_a_held_call_is_still_checked_after_a_failover(lost, missing_tokens):
    request = Request("k2.5", tools=[TAG])
    bad, good = (request.kimi.turn_ids("tag", text) for text in (BAD, GOOD))
    request.attempt(bad, upto=len(bad) - missing_tokens).end(Outcome.LOST)
    if lost == "parser":
        earlier, request = request, Request("k2.5", request.pieces("entry"), tools=[TAG])
        request.sent += earlier.sent
    assert calls_of(await request.run(bad, good)) == [("tag", GOOD)]


async def test_a_held_call_that_the_token_limit_cuts_is_marked_so():
    request = Request("k2.5", tools=[TAG])
    await request.attempt(request.kimi.turn_ids("tag", GOOD)[:-5], finish="length").ended
    assert request.choice()["finish_reason"] == "length" and calls_of(request.choice())


async def test_a_check_has_a_limit_on_its_cpu_time(monkeypatch):
    monkeypatch.setattr(strict_module, "CHECK_CPU_SECONDS", 0.01)
    patterns = {"anyOf": [{"pattern": f"(a{{90}}){{90}}{i}"} for i in range(300)]}
    request = Request("k2.5", tools=[tool("f", {"a": {"not": patterns}}, strict=True)])
    with pytest.raises(ApiError, match=r"'f'.*CPU time"):
        await request.run(request.kimi.turn_ids("f", '{"a": "b"}'))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"allOf": [{"type": "string"}], "nullable": True}, "null", "1"),
        ({"properties": {"nullable": True}, "type": "object"}, "{}", "null"),
        ({"items": [{"type": "null"}], "additionalItems": False}, "[null]", "[null, 1]"),
        ({"minimum": 1, "exclusiveMinimum": True}, "2", "1"),
        ({"$ref": "#a", "definitions": {"x": {"$id": "#a", "const": 1}}}, "1", "true"),
        ({"pattern": r"^\d+\Z"}, '"12"', r'"12\n"'),
        ({"multipleOf": 0.01, "format": "email"}, "0.07", "0.075"),
        ({}, "1", "NaN"),
    ],
)
def test_the_validator_reads_schemas_as_the_grammar_does(schema, good, bad):
    assert violation(schema, good) is None and violation(schema, bad)


def repetitive_file(kimi, tokens):
    return kimi.turn_ids("write_file", json.dumps({"path": "a", "content": " zero" * tokens}))


async def with_vllms_guard(request, turn, repeats=2_500):
    """vLLM ends each attempt after so many repeats of one token."""
    while not request.relay.is_done:
        end = len(request.relay.remaining().choices[0].generated) + repeats
        finish = "repetition" if end < len(turn) else "stop"
        await asyncio.wait_for(request.attempt(turn[:end], finish=finish).ended, 60)
    return request.choice()


@pytest.mark.parametrize(("family", "strict"), [("k2.5", False), ("k3", False), ("k2.5", True)])
async def test_the_guard_lets_a_call_write_a_repetitive_file(family, strict):
    properties = {"path": {"not": {"const": ""}}, "content": {"type": "string"}}
    request = Request(family, tools=[tool("write_file", properties, strict=strict)])
    [(_, text)] = calls_of(await with_vllms_guard(request, repetitive_file(request.kimi, 32_000)))
    assert json.loads(text)["content"] == " zero" * 32_000


@pytest.mark.parametrize(
    ("in_call", "fields", "attempts"),
    [
        (True, {}, SPARED_CALL_TOKENS // 2_500 + 1),
        (True, {"repetition_detection": {"max_pattern_size": 1, "min_count": 2_500}}, 1),
        (False, {}, 1),
    ],
)
async def test_the_guard_still_ends_a_loop(in_call, fields, attempts):
    request = Request("k2.5", tools=[WRITE], **fields)
    turn = repetitive_file(request.kimi, 60_000) if in_call else request.kimi.ids(" zero" * 9_000)
    assert (await with_vllms_guard(request, turn))["finish_reason"] == "length"
    assert len(request.attempts) == attempts

"""A seeded, plausible turn for the replay worker to play when a request brings no script."""

import json
import math
from random import Random
from typing import Any

from app.kimi.family import Family
from app.kimi.formats import State
from app.kimi.grammar.turn import TurnConstraints
from app.kimi.vocabulary import Vocabulary
from app.protocol.conversation import Conversation, Json
from app.schema.normalize import Branch, Schema, SchemaTooLarge
from app.schema.validate import fits
from app.standin.replay.turn_writer import TurnWriter

_SENTENCES = (
    "The failing test points at the parser.",
    "I should read the file before I change it.",
    "That result rules out the first guess.",
    "One more check will settle it.",
    "The change is small and the tests cover it.",
    "Nothing else depends on this function.",
)
_WORDS = ("src/app.py", "tests", "main", "retry the request", "config", "README.md")


def improvise(
    family: Family,
    vocabulary: Vocabulary,
    conversation: Conversation,
    constraints: TurnConstraints,
    seed: int,
) -> bytes:
    rng = Random(seed)
    after_result = conversation.messages[-1:] and conversation.messages[-1].role == "tool"
    calling = constraints.tools and (
        constraints.must_call or not after_result or rng.random() < 0.6
    )
    calls, text = [], ""
    if calling and (constraints.must_call or not constraints.answer):
        chosen = rng.choices(
            constraints.tools, k=rng.choice((1, 1, 2, 3)) if constraints.parallel else 1
        )
        calls = [(tool.name, _example(tool.parameters, rng, "object")) for tool in chosen]
    elif constraints.answer:
        text = _example(constraints.answer.schema or {}, rng, "object")
    else:
        text = _prose(rng)

    turn = TurnWriter(family, vocabulary, constraints.start)
    if constraints.start is not State.CONTENT:
        turn.reasoning(_prose(rng))
    turn.content(text)
    turn.calls(calls, sum(len(message.calls) for message in conversation.messages))
    turn.end()
    return turn.ids()


def _prose(rng: Random) -> str:
    return " ".join(rng.choices(_SENTENCES, k=rng.randint(2, 6)))


def _example(root: Json, rng: Random, preferred: str) -> str:
    """A JSON value that fits most schemas. If it does not fit, the grammar corrects it."""
    schema = Schema(root, 5_000)
    try:
        branches = schema.branches(root)
        branch = rng.choice([b for b in branches if b.type == preferred] or branches)
        return json.dumps(_value(schema, branch, rng, 0), ensure_ascii=False)
    except (SchemaTooLarge, RecursionError, IndexError, OverflowError):
        return "{}"


def _value(schema: Schema, branch: Branch, rng: Random, depth: int) -> Any:
    def member(key: str | int) -> Any:
        options = schema.branches(branch.member(key))
        if depth > 3:  # end a recursive schema
            options = [b for b in options if b.type not in ("array", "object")] or options
        return _value(schema, rng.choice(options), rng, depth + 1)

    schema.spend(1 + branch.min_size // 8)
    if branch.values is not None:
        return rng.choice([value for value in branch.values if fits(schema, branch, value)])
    if branch.type == "object":
        optional = [k for k, v in branch.properties.items() if v is not False and depth < 3]
        keys = dict.fromkeys([*branch.required, *(k for k in optional[:8] if rng.random() < 0.5)])
        return {key: member(key) for key in keys}
    if branch.type == "array":
        length = max(branch.min_size, rng.randint(1, 2) if depth < 3 else 0)
        return [member(place) for place in range(length)[: branch.max_size]]
    if branch.type == "string":
        return rng.choice(_WORDS).ljust(branch.min_size, "x")[: branch.max_size]
    if branch.type in ("boolean", "null"):
        return rng.random() < 0.5 if branch.type == "boolean" else None
    edges = [bound[0] for bound in (branch.low, branch.high) if bound]
    near = [math.floor(edge) + step for edge in edges for step in (1, 0, -1)]
    candidates = [rng.randint(1, 99), *near, float(sum(edges) / 2)]
    return next((number for number in candidates if fits(schema, branch, number)), 0)

"""What grammars cost, in CPU time: to build, and per token in the engine core's matcher.

python -m loadtest.grammar_cost TOKENIZER_FOLDER
"""

import argparse
import json
import time
from collections.abc import Iterator
from pathlib import Path
from random import Random

from app.config.limits import Limits
from app.engine.grammar.backend import GrammarBackend
from app.engine.grammar.matcher import Matcher, start_matcher
from app.kimi import formats
from app.kimi.families import FAMILIES
from app.kimi.grammar.turn import TurnConstraints
from app.kimi.vocabulary import load_vocabulary
from app.protocol.conversation import Tool
from app.protocol.grammar import GrammarSpec
from app.renderer.grammar_builders import BuildRequest, build_and_compile
from loadtest.inputs.schemas import PATTERNS, Schema, make_schema, make_value

FAMILY = FAMILIES["k2.6"]
SEARCHED_SCHEMAS = 40
STREAMS = 256
_PROSE = PATTERNS[".*"]


class _Bench:
    def __init__(self, vocabulary_source: str) -> None:
        self.vocabulary = load_vocabulary(vocabulary_source, FAMILY)
        self.stop_ids = self.vocabulary.stop_ids(FAMILY.format)
        self.backend = GrammarBackend(self.vocabulary, self.stop_ids, len(self.vocabulary.pieces))

    def grammar(self, schemas: list[Schema]) -> GrammarSpec:
        """As the Renderer's child process builds it."""
        tools = [
            Tool({"function": {"name": f"tool_{place}", "parameters": schema}}, f"tools[{place}]")
            for place, schema in enumerate(schemas)
        ]
        constraints = TurnConstraints(formats.State.REASONING, tools)
        request = BuildRequest(
            FAMILY.name, self.vocabulary.control, constraints, Limits().schema_expansion
        )
        return build_and_compile(request).spec

    def matcher(self, grammar: GrammarSpec) -> Matcher:
        return start_matcher(self.backend, grammar).result()

    def turn(self, reasoning: str, arguments: object) -> list[int]:
        control, encode = self.vocabulary.control, self.vocabulary.encode
        return [
            *encode(reasoning),
            *(control[name] for name in (formats.THINK_END, formats.SECTION, formats.CALL)),
            *encode("functions.tool_0:1"),
            control[formats.ARGUMENTS],
            *encode(json.dumps(arguments, ensure_ascii=False)),
            *(control[name] for name in (formats.CALL_END, formats.SECTION_END)),
            self.stop_ids[0],
        ]

    def seconds_per_token(self, grammar: GrammarSpec, turn: list[int], streams: int = 1) -> float:
        """Steps `streams` matchers through the turn side by side, as the scheduler does."""
        self.matcher(grammar)
        started = time.process_time()
        matchers = [self.matcher(grammar) for _ in range(streams)]
        for token in turn:
            for matcher in matchers:
                if matcher.mask() is self.backend.everything:
                    raise RuntimeError("the grammar passed a limit of llguidance")
                matcher.steps_to_sit_out()
            if not all(matcher.accept_tokens("", [token]) for matcher in matchers):
                raise RuntimeError("the grammar blocked a valid call")
        return (time.process_time() - started) / (len(turn) * streams)


def _plain_tools(count: int) -> list[Schema]:
    """Each has keys of its own, so that no two share a rule."""
    return [
        {
            "type": "object",
            "properties": {
                "path": {"type": "string"},
                "content": {"type": "string"},
                f"limit_{place}": {"type": "integer", "minimum": 0},
                f"mode_{place}": {"enum": ["create", "append", "replace"]},
            },
            "required": ["path", "content"],
        }
        for place in range(count)
    ]


def _named_cases() -> Iterator[tuple[str, Schema, object]]:
    def string(**rules: object) -> Schema:
        return {"type": "object", "properties": {"text": {"type": "string"} | rules}}

    for length in (1_000, 16_000):
        yield f"pattern .+, {length:,} characters", string(pattern=".+"), {"text": _PROSE(length)}
        yield f"maxLength {length:,}, filled", string(maxLength=length), {"text": _PROSE(length)}
    for count in (20, 500):
        members = {f"field_{place}": "some text" for place in range(count)}
        yield f"open object, {count} keys", string() | {"additionalProperties": True}, members


def grammar_cost(vocabulary_source: str) -> dict[str, float | str]:
    bench = _Bench(vocabulary_source)
    results: dict[str, float | str] = {}
    for count in (128, 1_000):
        started = time.process_time()
        bench.matcher(bench.grammar(_plain_tools(count))).mask()
        results[f"first use of {count:,} tools, s"] = time.process_time() - started

    code = Path(__file__).read_text()[:2_000]
    turn = bench.turn(_PROSE(1_500), {"path": "app/main.py", "content": code})
    for use in ("first", "next"):  # each stream's first turn compiles a copy of the grammar
        cost = bench.seconds_per_token(bench.grammar(_plain_tools(16)), turn, STREAMS)
        results[f"16 tools, {STREAMS} streams, {use} turn, µs per token"] = cost * 1e6

    for name, schema, arguments in _named_cases():
        cost = bench.seconds_per_token(bench.grammar([schema]), bench.turn("", arguments))
        results[f"{name}, µs per token"] = cost * 1e6

    costs = {}
    for seed in range(SEARCHED_SCHEMAS):
        rng = Random(seed)
        schema = make_schema(rng)
        turn = bench.turn("", make_value(rng, schema, string_length=1_000))
        costs[seed] = bench.seconds_per_token(bench.grammar([schema]), turn)
    slowest = max(costs, key=costs.__getitem__)
    results["median schema, ms per token"] = sorted(costs.values())[len(costs) // 2] * 1e3
    results["slowest schema, ms per token"] = costs[slowest] * 1e3
    results["slowest schema"] = f"seed {slowest} of {SEARCHED_SCHEMAS}"
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", help="a folder or a hub name with Kimi's vocabulary")
    for name, result in grammar_cost(parser.parse_args().tokenizer).items():
        print(f"{name}: {result if isinstance(result, str) else round(result, 3)}")

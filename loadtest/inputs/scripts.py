"""A reply for the replay worker to play, and what a client must get from it."""

import json
from dataclasses import dataclass
from random import Random

from app.cli.client.apis import Ending, ModelTurn
from app.kimi import formats
from app.kimi.vocabulary import Vocabulary
from loadtest.inputs.workload import prose

FIRST_WORD = "Firstly"  # marks the first token in a stream


@dataclass
class ScriptedReply:
    ids: list[int]
    reasoning: str
    arguments: dict[str, str]
    tool: str = "write_file"

    def check(self, turn: ModelTurn) -> None:
        got = turn.reasoning.strip(), [(c.name, json.loads(c.arguments)) for c in turn.calls]
        if got != (self.reasoning, [(self.tool, self.arguments)]) or turn.finish != Ending.CALLS:
            raise AssertionError(f"a wrong reply: {turn}")


def write_file_script(
    vocabulary: Vocabulary, thinking_tokens: int, file_tokens: int, seed: int = 0
) -> ScriptedReply:
    """K2.5 thinks, then writes a file whose lines hold quotes and escapes, as code does."""
    rng = Random(seed)
    reasoning = f"{FIRST_WORD} {prose(rng, thinking_tokens)}"
    lines = (f'    {prose(rng, 7)}("{prose(rng, 2)}")\n' for _ in range(file_tokens // 13))
    arguments = {"path": "src/app.py", "content": "".join(lines)}
    return call_script(vocabulary, reasoning, "write_file", arguments)


def call_script(
    vocabulary: Vocabulary, reasoning: str, tool: str, arguments: dict[str, str]
) -> ScriptedReply:
    """A K2.5 turn of reasoning and one tool call."""
    parts = [
        reasoning, formats.THINK_END, formats.SECTION, formats.CALL, f"functions.{tool}:900",
        formats.ARGUMENTS, json.dumps(arguments), formats.CALL_END, formats.SECTION_END,
        "<|im_end|>",
    ]  # fmt: skip
    control = vocabulary.control
    ids = [
        i
        for part in parts
        for i in ([control[part]] if part in control else vocabulary.encode(part))
    ]
    return ScriptedReply(ids, reasoning, arguments, tool)

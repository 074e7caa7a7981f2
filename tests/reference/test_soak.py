"""A seeded mix of everything, on a small cache and with two keys. Every reply is checked."""

import collections
import itertools
import operator
from random import Random

import msgspec
import pytest

from app.protocol.messages import Choice
from tests.reference.inputs import generation, grammars, picture, words

TURNS, MAX_OPEN, MAX_HISTORY = 40, 6, 400


class Traffic:
    """Conversations that grow by their own replies. Either key may continue any of them."""

    def __init__(self, seed, grammars):
        self._random, self._grammars = Random(seed), list(grammars.values())
        self._pictures = [picture(3 + 2 * i, 9, i) for i in range(4)]
        self._histories = [[words(70, "system prompt")]]

    def turn(self):
        random = self._random
        parts = list(random.choice(self._histories[:1] * 4 + self._histories))
        if random.random() < 0.25:
            parts.append(random.choice(self._pictures))
        parts.append(words(random.choice([1, 5, 30, 60, 130]), random.random()))
        request = generation(
            *parts,
            salt=random.choice(["first", "second"]),
            grammar=random.choice(self._grammars + [None] * 4),
            max_tokens=random.choice([1, 4, 10, 24]),
            temperature=random.choice([0, 0, 0, 1]),
            seed=random.randrange(1_000),
        )
        return parts, request

    def answered(self, parts, request, tokens):
        if request.prompt_tokens + len(tokens) < MAX_HISTORY:
            self._histories.append([*parts, tokens])


def positions(parts, request):
    """What each position of the cache would hold."""
    counts = iter(request.image_tokens)
    runs = ([part] * next(counts) if isinstance(part, bytes) else part for part in parts)
    return [item for run in runs for item in run]


def shared_length(one, other):
    return sum(itertools.takewhile(bool, map(operator.eq, one, other)))


@pytest.mark.soak
@pytest.mark.parametrize("seed", [0])
def test_a_mix_of_everything(engine, oracle, short, layout, seed):
    random, traffic = Random(seed), Traffic(seed, grammars(short))
    names, open_turns, seen = itertools.count(), {}, collections.defaultdict(list)
    ends = collections.Counter()

    def add(parts, request):
        open_turns[name := next(names)] = parts, request
        engine.add(name, request, random.randrange(4))

    def end(name, reply):
        parts, request = open_turns.pop(name)
        oracle.check(request, reply)
        tokens = request.choices[0].generated + reply.tokens
        own = positions([*parts, tokens], request)
        others = [positions(*turn) for turn in open_turns.values() if turn[1].salt == request.salt]
        shared = (shared_length(own, other) for other in seen[request.salt] + others)
        assert reply.cached_tokens <= max(shared, default=0), "it read another key's blocks"
        seen[request.salt].append(own)
        traffic.answered(parts, request, tokens)
        ends[reply.finish] += 1
        return parts, request, tokens

    to_start = TURNS
    while to_start or open_turns:
        if to_start and len(open_turns) < MAX_OPEN and random.random() < 0.4:
            add(*traffic.turn())
            to_start -= 1
        if open_turns and random.random() < 0.2:
            engine.sit_out(random.choice(list(open_turns)), random.randint(1, 4))
        if open_turns and random.random() < 0.04:  # as the Parser does when it loses an Engine
            name = random.choice(list(open_turns))
            parts, request, tokens = end(name, engine.abort(name))
            add(parts, msgspec.structs.replace(request, choices=[Choice(0, 1, generated=tokens)]))
        for name, reply in engine.step().items():
            end(name, reply)

    counts = engine.counts()
    print(dict(counts | ends))
    assert set(ends) == {"stop", "length", None} and ends["stop"] + ends["length"] == TURNS
    wanted = ["preemptions", "sit-outs", "from the GPU"]
    wanted += ["steps of 2"] * ("drafts" in layout)
    wanted += ["from the host"] * (layout == "sharded drafts")
    assert [name for name in wanted if not counts[name]] == []

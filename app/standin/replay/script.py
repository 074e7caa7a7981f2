"""What the replay worker writes: a request's script, corrected where the grammar forbids it."""

import json
import os
from array import array
from itertools import takewhile
from pathlib import Path
from random import Random

import numpy as np
from numpy.typing import NDArray

from app.kimi import formats
from app.kimi.family import Family
from app.kimi.formats import State
from app.kimi.vocabulary import Vocabulary
from app.standin import SCRIPT_VARIABLE
from app.standin.cpu_worker.request import RunningRequest
from app.standin.replay.directive import TAIL_TOKENS, Directive, find_directive
from app.standin.replay.turn_writer import TurnWriter

_CLOSING_MARKERS = (
    formats.THINK_END,
    formats.CALL_END,
    formats.SECTION_END,
    formats.CLOSE,
    formats.SEP,
)
_CLOSING_TEXT = '"}],'
# Each is one token, with or without a space before it.
_FILLER = "the test file is read and then we change one line to make it pass again"


class Script:
    """The position in a script depends only on the tokens written, so a resumed request finds
    it again."""

    def __init__(self, tokens: list[int], first_control: int) -> None:
        self._tokens, self._first_control = tokens, first_control
        self._position = self.written = 0

    def upcoming(self, count: int) -> list[int]:
        return self._tokens[self._position : self._position + count]

    def advance(self, token: int) -> None:
        self.written += 1
        if [token] == self.upcoming(1):
            self._position += 1
        elif token >= self._first_control and token in self._tokens[self._position :]:
            # The grammar forced a marker early, so skip to where the script has it.
            self._position = self._tokens.index(token, self._position) + 1


class Player:
    def __init__(self, family: Family, vocabulary: Vocabulary) -> None:
        self._family, self._vocabulary = family, vocabulary
        self._first_control = vocabulary.pieces.index(None)
        self._stop_ids = vocabulary.stop_ids(family.format)
        self.stop = self._stop_ids[0]
        markers = [vocabulary.control[m] for m in _CLOSING_MARKERS if m in vocabulary.control]
        self._closers = [self.stop, *markers, *(vocabulary.encode(c)[0] for c in _CLOSING_TEXT)]
        self._visible = np.array([not p or not p.isspace() for p in vocabulary.pieces])
        self._letters = np.array([bool(p and p.isalnum()) for p in vocabulary.pieces])
        self._first_word, *self._words = vocabulary.encode(_FILLER)
        path = os.environ.get(SCRIPT_VARIABLE)
        self._default: list[int] = json.loads(Path(path).read_bytes()) if path else []

    def script(self, request: RunningRequest) -> Script:
        """After a failover, the prompt ends in the tokens that the lost Engine had written."""
        written = len((request.parameters.extra_args or {}).get("written", ()))
        start = request.prompt_length - written
        script = Script(self._tokens(request, start, written), self._first_control)
        for token in request.tokens[start:]:
            script.advance(token)
        return script

    def next_token(self, script: Script, mask: NDArray[np.int32] | None) -> int:
        (token,) = script.upcoming(1) or [self.stop]
        if mask is not None and not mask.item(token >> 5) >> (token & 31) & 1:
            token = self._way_out(allowed_tokens(mask), Random(script.written))
        script.advance(token)
        return token

    def _tokens(self, request: RunningRequest, start: int, written: int) -> list[int]:
        parameters = request.parameters
        tail = self._vocabulary.decode(request.tokens[max(0, start - TAIL_TOKENS) : start].tolist())
        if directive := find_directive(tail):
            return self._directed(directive, tail)
        if given := (parameters.extra_args or {}).get("script"):
            tokens = array("i", given).tolist()
        else:
            tokens = self._default
        at_least = parameters.max_tokens if parameters.ignore_eos else parameters.min_tokens
        if not at_least:
            return tokens
        body = list(takewhile(lambda token: token not in self._stop_ids, tokens))
        return body + self._filler(at_least + written - len(body))

    def _directed(self, directive: Directive, prompt_tail: str) -> list[int]:
        family = self._family
        if prompt_tail.endswith((formats.THINK, f"think{formats.SEP}")):
            start = State.REASONING
        elif family.thinks == "always" and not family.prompt_opens_think:
            start = State.MESSAGE
        else:
            start = State.CONTENT
        turn = TurnWriter(family, self._vocabulary, start)
        if start is not State.CONTENT:
            turn.reasoning("")
        turn.content("")
        opening = len(array("i", turn.ids()))
        turn.calls([(directive.call, "{}")] if directive.call else [], earlier_calls=0)
        turn.end()
        markers = array("i", turn.ids()).tolist()
        filler = self._filler(directive.tokens - len(markers))
        return markers[:opening] + filler + markers[opening:]

    def _filler(self, count: int) -> list[int]:
        """Words that tokenize to the same ids again, and repeat no pattern."""
        if count <= 0:
            return []
        return [self._first_word, *Random(count).choices(self._words, k=count - 1)]

    def _way_out(self, allowed: NDArray[np.bool_], rng: Random) -> int:
        """Where the grammar forbids the script's token, picks one that leads to the turn's end."""
        for token in self._closers:
            if allowed[token]:
                return token
        allowed = allowed[: len(self._visible)]
        pools = (allowed & self._letters, allowed & self._visible, allowed)
        return int(rng.choice(next(np.flatnonzero(pool) for pool in pools if pool.any())))


def allowed_tokens(mask: NDArray[np.int32]) -> NDArray[np.bool_]:
    return np.unpackbits(mask.view(np.uint8), bitorder="little").view(bool)

"""A worker that plays scripted tokens at a set step time. It is not Kimi, nor any model."""

import json
import os
import time
from array import array
from pathlib import Path
from random import Random

import numpy as np

from app.engine.vllm.arguments import OUR_KEY
from app.kimi import formats
from app.kimi.families import FAMILIES
from app.kimi.vocabulary import load_vocabulary
from app.standin import SCRIPT_VARIABLE
from app.standin.worker import Batch, CpuWorker, Progress, allowed_tokens

_CLOSING_MARKERS = (
    formats.THINK_END,
    formats.CALL_END,
    formats.SECTION_END,
    formats.CLOSE,
    formats.SEP,
)
_CLOSING_TEXT = '"}],'


class Script:
    """The place in a script depends only on the tokens written, so a resumed request finds it."""

    def __init__(self, tokens: list[int], first_control: int) -> None:
        self._tokens, self._first_control = tokens, first_control
        self.place = self.written = 0

    def next(self) -> int | None:
        return self._tokens[self.place] if self.place < len(self._tokens) else None

    def advance(self, token: int) -> None:
        self.written += 1
        if token == self.next():
            self.place += 1
        elif token >= self._first_control and token in self._tokens[self.place :]:
            self.place = self._tokens.index(token, self.place) + 1  # a marker was forced early


class ReplayWorker(CpuWorker):
    cache_tokens = 4 << 20  # nothing is allocated

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        ours = self.vllm_config.additional_config[OUR_KEY]
        family = FAMILIES[ours["family"]]
        vocabulary = load_vocabulary(ours["vocabulary"], family)
        self._step_s, self._next_step = ours["step_ms"] / 1000, 0.0
        self._first_control = vocabulary.pieces.index(None)
        self._stop = vocabulary.stop_ids(family.format)[0]
        markers = [vocabulary.control[m] for m in _CLOSING_MARKERS if m in vocabulary.control]
        self._closers = [self._stop, *markers, *(vocabulary.encode(c)[0] for c in _CLOSING_TEXT)]
        self._visible = np.array([not p or not p.isspace() for p in vocabulary.pieces])
        self._letters = np.array([bool(p and p.isalnum()) for p in vocabulary.pieces])
        path = os.environ.get(SCRIPT_VARIABLE)
        self._default_script = json.loads(Path(path).read_text()) if path else []

    def compute(self, batch: Batch) -> None:
        time.sleep(max(0.0, self._next_step - time.monotonic()))
        self._next_step = time.monotonic() + self._step_s

    def choose(self, request: Progress, mask: np.ndarray | None) -> int:
        script = request.state = request.state or self._script(request)
        token = script.next()
        token = self._stop if token is None else token
        if mask is not None and not mask[token >> 5] >> (token & 31) & 1:
            token = self._way_out(allowed_tokens(mask), Random(script.written))
        script.advance(token)
        if (top := request.parameters.logprobs) is not None:
            others = [(other, -np.inf) for other in range(top + 1) if other != token]
            request.logprobs = [(token, 0.0), (token, 0.0), *others][: top + 1]
        return token

    def _script(self, request: Progress) -> Script:
        given = request.parameters.extra_args or {}
        ids = array("i", given["script"]).tolist() if given else self._default_script
        script = Script(ids, self._first_control)
        for token in (*given.get("written", ()), *request.tokens[request.prompt_length :]):
            script.advance(token)
        return script

    def _way_out(self, allowed: np.ndarray, rng: Random) -> int:
        """Where the grammar forbids the script, heads for the end of the turn."""
        for token in self._closers:
            if allowed[token]:
                return token
        allowed = allowed[: len(self._visible)]
        pools = (allowed & self._letters, allowed & self._visible, allowed)
        return int(rng.choice(next(np.flatnonzero(pool) for pool in pools if pool.any())))

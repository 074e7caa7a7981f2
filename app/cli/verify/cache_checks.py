"""The checks that send long prompts: the KV cache must give back what was put into it.

They come in pairs. The first of a pair shows that the path was taken, and needs no model. The
second judges the answers that came by it.
"""

import itertools
import math
import re
import time
from functools import cache
from random import Random

from app.cli.client.apis import CHAT, Question, user
from app.cli.client.http import EngineFacts
from app.cli.verify import inputs
from app.cli.verify.examiner import (
    CONCURRENT_REQUESTS,
    Check,
    CheckSkipped,
    Examiner,
    TimedTurn,
    excerpt,
    require,
)
from app.protocol.conversation import Json

MIN_CACHED_SHARE = 0.5  # hits come in whole blocks, and K3's hold thousands of tokens
EVICTING_PROMPT_TOKENS = 30_000  # a one-shot request of this size takes no session's place
EVICTION_MARGIN = 1.1
METRICS_WAIT_S = 30  # Ray exports them every 10 s
_RESTORED = re.compile(r"^ray_vllm_external_prefix_cache_hits_total\b.* (\S+)$", re.MULTILINE)


class Quiz:
    """A conversation about one haystack."""

    def __init__(self, examiner: Examiner, tokens: int, session: str) -> None:
        self._examiner, self._session = examiner, session
        self.haystack = inputs.haystack(tokens, Random())
        self._history: list[Json] = []
        self._turns: list[TimedTurn] = []

    def turn(self, number: int) -> TimedTurn:
        """Asks the questions up to this one, unless they have been asked."""
        while len(self._turns) <= number:
            history = [*self._history, user(self.haystack.question(len(self._turns)))]
            self._turns.append(self._examiner.timed(Question(history, session=self._session)))
            # The reasoning is left out, since it may quote the other codes.
            self._history = [*history, {"role": "assistant", "content": self._turns[-1].turn.text}]
        return self._turns[number]

    def require_cached(self, number: int) -> str:
        share = min(1, self.turn(number).turn.cached_tokens / self.turn(0).turn.prompt_tokens)
        seen = f"the next turn found {share:.0%} of the long prompt in the cache"
        require(share >= MIN_CACHED_SHARE, f"{seen}: is prefix caching off, or the cache full?")
        return seen

    def require_right(self, number: int, when: str) -> None:
        text, code = self.turn(number).turn.text, self.haystack.codes[number]
        require(code in text, f"{when}, the prompt holds {code}, but the answer is {excerpt(text)}")


class CacheChecks:
    def __init__(
        self, examiner: Examiner, engine: EngineFacts | None, tokens: int, session: str, evict: bool
    ) -> None:
        self._examiner, self._engine, self._tokens, self._evict = examiner, engine, tokens, evict
        self._quiz = Quiz(examiner, tokens, session)
        self._crowd = [Quiz(examiner, tokens // 4, session) for _ in range(CONCURRENT_REQUESTS)]
        self._evict_once = cache(self._evict_from_the_gpus)

    def all(self) -> list[Check]:
        return [
            Check("long-prompt", self._long_prompt),
            Check("recall", self._recall, needs_kimi=True),
            Check("prefix-cache", self._prefix_cache),
            Check("cached-recall", self._cached_recall, needs_kimi=True),
            Check("concurrency", self._concurrency),
            Check("concurrent-recall", self._concurrent_recall, needs_kimi=True),
            Check("host-tier", self._host_tier),
            Check("host-recall", self._host_recall, needs_kimi=True),
        ]

    def _long_prompt(self) -> str:
        timed, words = self._quiz.turn(0), len(self._quiz.haystack.text.split())
        tokens = timed.turn.prompt_tokens
        require(tokens >= words, f"a prompt of {words:,} words was cut to {tokens:,} tokens")
        return f"{tokens:,} tokens; time to first token {timed.first_token_s:.2f} s"

    def _recall(self) -> str:
        self._quiz.require_right(0, "with nothing cached")
        return "the model finds a fact in the long prompt"

    def _prefix_cache(self) -> str:
        seen = self._quiz.require_cached(1)
        return f"{seen}; time to first token {self._quiz.turn(1).first_token_s:.2f} s"

    def _cached_recall(self) -> str:
        if not self._quiz.turn(1).turn.cached_tokens:
            raise CheckSkipped("the cache was not hit")
        self._quiz.require_right(1, "after a cache hit")
        return "the model finds another fact after a cache hit"

    def _concurrency(self) -> str:
        self._examiner.at_once(lambda quiz: quiz.turn(1), self._crowd)
        return f"{len(self._crowd)} conversations at once each get two whole replies"

    def _concurrent_recall(self) -> str:
        def recall(quiz: Quiz) -> None:
            for number in range(2):
                quiz.require_right(number, "beside other requests")

        self._examiner.at_once(recall, self._crowd)
        return f"{len(self._crowd)} conversations at once each recall two facts of their own"

    def _host_tier(self) -> str:
        restored_before = self._evict_once()
        self._quiz.require_cached(2)
        expected = MIN_CACHED_SHARE * self._quiz.turn(0).turn.prompt_tokens
        deadline = time.monotonic() + METRICS_WAIT_S
        while (restored := self._restored_tokens() - restored_before) < expected:
            if time.monotonic() >= deadline:
                raise CheckSkipped("the long prompt stayed on the GPUs, so nothing was restored")
            time.sleep(1)
        seconds = self._quiz.turn(2).first_token_s
        return f"{restored:,.0f} tokens came from host memory; time to first token {seconds:.2f} s"

    def _host_recall(self) -> str:
        self._evict_once()
        if not self._quiz.turn(2).turn.cached_tokens:
            raise CheckSkipped("nothing was restored")
        self._host_tier()
        self._quiz.require_right(2, "after a restore from host memory")
        return "the model finds a third fact after a restore from host memory"

    def _evict_from_the_gpus(self) -> float:
        """Sends every replica more than its GPUs hold. Returns the tokens restored until then."""
        engine = self._engine
        if engine is None:
            raise CheckSkipped("the server does not say how large its cache is")
        tokens = EVICTION_MARGIN * engine.gpu_cache_tokens
        if engine.host_cache_tokens < tokens + 2 * self._tokens:
            raise CheckSkipped("this server has no host tier that is larger than its GPUs' cache")
        tokens *= engine.replicas
        if not self._evict:
            raise CheckSkipped(f"needs --evict, which prefills {tokens:,.0f} tokens")
        self._quiz.turn(1)
        size = min(EVICTING_PROMPT_TOKENS, self._examiner.model.context_length // 2)
        count, done = math.ceil(tokens / size), itertools.count(1)

        def send_filler(_: int) -> None:
            text = "\n".join(inputs.filler(size, Random()))
            self._examiner.ask(CHAT, Question([user(text)], max_tokens=1))
            if (sent := next(done)) % math.ceil(count / 20) == 0:
                self._examiner.progress.note(f"evicting, {sent / count:.0%}")

        self._examiner.at_once(send_filler, range(count))
        return self._restored_tokens()

    def _restored_tokens(self) -> float:
        return sum(map(float, _RESTORED.findall(self._examiner.connection.get_text("/metrics"))))

"""The grammars of requests, cached by the caller's salt and the turn's constraints."""

import asyncio
import logging
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.json import encode

from app.config.settings import Settings
from app.kimi.grammar.turn import Grammar, TurnConstraints
from app.kimi.vocabulary import Vocabulary
from app.protocol.grammar import GrammarSpec
from app.renderer.grammar_builders import BuilderPool, BuildRequest
from app.util.cache import Cache

logger = logging.getLogger("ray.serve")


class Lookup(NamedTuple):
    grammar: GrammarSpec | None
    cached: bool


@dataclass
class _Build:
    task: asyncio.Task[GrammarSpec]
    waiters: int = 0


class Grammars:
    def __init__(self, settings: Settings, vocabulary: Vocabulary, cache_bytes: int) -> None:
        self._family, self._control_ids = settings.model_family.name, vocabulary.control
        self._budget = settings.limits.schema_expansion
        self._cache: Cache[bytes, GrammarSpec] = Cache(cache_bytes)
        self._builds: dict[bytes, _Build] = {}
        self.builders = BuilderPool()

    def get(self, constraints: TurnConstraints, salt: str) -> GrammarSpec | None:
        """Builds in this process, for use outside a server. None if the turn needs no grammar."""
        if not constraints.need_grammar:
            return None
        key = encode([salt, constraints])
        return self._cache.get(key) or self._store(key, self._request(constraints).build())

    async def get_async(self, constraints: TurnConstraints, salt: str) -> Lookup:
        """As `get`, but builds in a child process. Requests for the same grammar share one build,
        which stops when the last of them is cancelled."""
        if not constraints.need_grammar:
            return Lookup(None, cached=True)
        key = encode([salt, constraints])
        if grammar := self._cache.get(key):
            return Lookup(grammar, cached=True)
        if key not in self._builds:
            self._builds[key] = _Build(asyncio.create_task(self._build(key, constraints)))
        build = self._builds[key]
        build.waiters += 1
        try:
            return Lookup(await asyncio.shield(build.task), cached=False)
        finally:
            build.waiters -= 1
            if not build.waiters:
                del self._builds[key]
                build.task.cancel()

    async def _build(self, key: bytes, constraints: TurnConstraints) -> GrammarSpec:
        return self._store(key, await self.builders.build(self._request(constraints)))

    def _request(self, constraints: TurnConstraints) -> BuildRequest:
        return BuildRequest(self._family, self._control_ids, constraints, self._budget)

    def _store(self, key: bytes, grammar: Grammar) -> GrammarSpec:
        if grammar.unenforced:
            logger.warning("The grammar does not enforce %s", "; ".join(grammar.unenforced[:20]))
        self._cache.put(key, grammar.spec, len(key) + len(grammar.spec.lark))
        return grammar.spec

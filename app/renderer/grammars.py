"""The grammars of requests, cached by the caller's salt and what the request asks of the turn."""

import asyncio
import logging
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.json import encode

from app.config.settings import Settings
from app.kimi.grammar.turn import TurnConstraints
from app.kimi.vocabulary import Vocabulary
from app.protocol.errors import ApiError, ErrorCode
from app.protocol.grammar import GrammarSpec
from app.renderer.grammar_builders import BuildRequest, build_and_compile
from app.util.cache import Cache
from app.util.children import ChildFailed, Children

CPU_SECONDS = 20.0  # for one grammar
logger = logging.getLogger("ray.serve")


class Lookup(NamedTuple):
    grammar: GrammarSpec | None
    cached: bool


@dataclass
class _Build:
    task: asyncio.Task[GrammarSpec]
    waiters: int = 0


class Grammars:
    def __init__(
        self, settings: Settings, vocabulary: Vocabulary, cache_bytes: int, children: type[Children]
    ) -> None:
        self._family, self._control_ids = settings.model_family.name, vocabulary.control
        self._budget = settings.limits.schema_expansion
        self._cache: Cache[bytes, GrammarSpec] = Cache(cache_bytes)
        self._builds: dict[bytes, _Build] = {}
        self._children = children(4, 8)

    async def get(self, constraints: TurnConstraints, salt: str, key_name: str) -> Lookup:
        """Requests for one grammar share a build, which stops when the last of them is gone."""
        if not constraints.need_grammar:
            return Lookup(None, cached=True)
        key = encode([salt, constraints])
        if grammar := self._cache.get(key):
            return Lookup(grammar, cached=True)
        if key not in self._builds:
            self._builds[key] = _Build(asyncio.create_task(self._build(key, constraints, key_name)))
        build = self._builds[key]
        build.waiters += 1
        try:
            return Lookup(await asyncio.shield(build.task), cached=False)
        finally:
            build.waiters -= 1
            if not build.waiters:
                del self._builds[key]
                build.task.cancel()

    async def _build(self, key: bytes, constraints: TurnConstraints, key_name: str) -> GrammarSpec:
        request = BuildRequest(self._family, self._control_ids, constraints, self._budget)
        try:
            grammar = await self._children.run(key_name, CPU_SECONDS, build_and_compile, request)
        except ChildFailed as failure:
            if failure.by_its_input:
                raise request.refusal(str(failure)) from None
            raise ApiError(503, f"The grammar {failure}.", code=ErrorCode.UNAVAILABLE) from None
        if grammar.unenforced:
            logger.warning("The grammar does not enforce %s", "; ".join(grammar.unenforced[:20]))
        self._cache.put(key, grammar.spec, len(key) + len(grammar.spec.lark))
        return grammar.spec

"""Building the grammar of a request, with a cache."""

import logging

from msgspec.json import encode

from app.config.settings import Settings
from app.kimi.grammar.turn import Demands, build_grammar
from app.kimi.vocabulary import Vocabulary
from app.util.cache import Cache

logger = logging.getLogger("ray.serve")


class Grammars:
    def __init__(self, settings: Settings, vocabulary: Vocabulary, cache_bytes: int) -> None:
        self._format, self._vocabulary = settings.model_family.format, vocabulary
        self._budget = settings.limits.schema_expansion
        self._cache: Cache[bytes, str] = Cache(cache_bytes)

    def get(self, demands: Demands, salt: str) -> str | None:
        """None if the turn needs no grammar."""
        if not demands.need_grammar:
            return None
        key = encode([salt, demands])
        tag = self._cache.get(key)
        if tag is None:
            grammar = build_grammar(self._format, self._vocabulary, demands, self._budget)
            if grammar.unenforced:
                logger.warning(
                    "The grammar does not enforce %s", "; ".join(grammar.unenforced[:20])
                )
            tag = grammar.structural_tag
            self._cache.put(key, tag, len(key) + len(tag))
        return tag

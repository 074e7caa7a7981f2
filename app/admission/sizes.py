"""The sizes by which requests and sessions are judged. Each shrinks with a small cache."""

from dataclasses import dataclass

GROWTH = 4  # a working session is expected to reach this many times its size, up to a typical one


@dataclass(frozen=True)
class Sizes:
    """In tokens. The defaults hold for any cache that a real Kimi has."""

    small: int = 4_096  # takes a fraction of a second to prefill
    one_shot: int = 32_768  # the most that passes without a place
    short: int = 32_768  # a conversation up to this size is cheap to lose from the cache
    typical: int = 96_000  # the mean context of a coding agent
    side_branches: int = 400_000  # the most that a session holds beside its largest conversation

    @classmethod
    def for_cache(cls, cache_tokens: int) -> "Sizes":
        return cls(
            small=min(cls.small, cache_tokens // 50),
            one_shot=min(cls.one_shot, cache_tokens // 4),
            short=min(cls.short, cache_tokens // 100),
            typical=min(cls.typical, cache_tokens // 4),
            side_branches=min(cls.side_branches, cache_tokens // 2),
        )

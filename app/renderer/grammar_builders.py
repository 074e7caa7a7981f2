"""Builds and compiles one grammar. The Renderer does this in a child process."""

from functools import cache

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from msgspec import Struct

from app.kimi.families import family_named
from app.kimi.grammar.spec import LIMITS, TokenTable
from app.kimi.grammar.turn import Grammar, TurnConstraints, build_grammar
from app.protocol.errors import ApiError, invalid


class BuildRequest(Struct):
    family: str
    control_ids: dict[str, int]
    constraints: TurnConstraints
    budget: int

    def refusal(self, problem: str) -> ApiError:
        constraints = self.constraints
        where = (
            constraints.answer.where if constraints.answer and not constraints.tools else "tools"
        )
        return invalid(where, f"the grammar {problem}; send fewer or simpler schemas")


def build_and_compile(request: BuildRequest) -> Grammar:
    """The engine core cannot stop llguidance's compiler, so it gets only what has compiled here."""
    format = family_named(request.family).format
    grammar = build_grammar(format, request.control_ids, request.constraints, request.budget)
    tokenizer = _small_tokenizer(max(request.control_ids.values()) + 1)
    if LLMatcher(tokenizer, grammar.spec.lark, log_level=0, limits=LIMITS).is_error():
        raise request.refusal("is too large to compile")
    return grammar


@cache
def _small_tokenizer(size: int) -> LLTokenizer:
    """Compiling needs only the number of tokens, not their text."""
    return LLTokenizer(TokenizerWrapper(TokenTable([b""] * size, eos_token_id=0)), slices=[])

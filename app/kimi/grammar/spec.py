"""What the grammar's builder and its matcher agree on."""

from collections.abc import Sequence

from llguidance import LLParserLimits

# Free text is most of a turn, and needs no parser. So the grammar holds one of these two tokens
# in its place. They are outside the model's vocabulary: where one is allowed, the matcher allows
# every ordinary token, until the next control token.
TEXT, REASONING = "<free_text>", "<free_reasoning>"

# `schema_expansion` already bounds a grammar's size, so llguidance's limits on size are lifted.
# The two that remain bound the time of one step (about 0.15 s) and the lexer's memory.
LIMITS = LLParserLimits(
    max_items_in_row=1_000_000,
    initial_lexer_fuel=1_000_000_000,
    max_grammar_size=10_000_000,
    step_max_items=3_000_000,
    step_lexer_fuel=2_000_000,
    max_lexer_states=500_000,
    precompute_large_lexemes=False,
    verbose_errors=False,  # they would quote the caller's schema and the model's output
)


class TokenTable:
    """Each token's bytes, then TEXT and REASONING, as llguidance's TokenizerWrapper reads them."""

    bos_token_id = None

    def __init__(self, pieces: Sequence[bytes | None], eos_token_id: int) -> None:
        self.eos_token_id = eos_token_id
        # A leading 0xFF marks a token that no text matches. So a control token cannot enter a
        # string, while text that spells one can.
        self.tokens = [
            b"\xff<%d>" % i if piece is None else piece for i, piece in enumerate(pieces)
        ]
        self.tokens += [b"\xff" + name.encode() for name in (TEXT, REASONING)]

    def __call__(self, text: str) -> list[int]:
        """llguidance tokenizes only to force tokens, which our grammars turn off."""
        return []

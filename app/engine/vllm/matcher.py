"""xgrammar over our vocabulary."""

import xgrammar

from app.kimi.vocabulary import Vocabulary

CACHE_BYTES = 512 << 20


def grammar_compiler(
    vocabulary: Vocabulary, stop_ids: list[int], vocab_size: int
) -> xgrammar.GrammarCompiler:
    """A compiler in which only `Token(id)` matches a control token.

    Given their usual spelling, xgrammar would let control tokens into any string. Here they are
    spelled with a byte that UTF-8 never uses, while text that spells a marker stays legal.
    """
    pieces = [piece or b"\xff%d" % token for token, piece in enumerate(vocabulary.pieces)]
    info = xgrammar.TokenizerInfo(pieces, vocab_size=vocab_size, stop_token_ids=stop_ids)
    return xgrammar.GrammarCompiler(info, cache_limit_bytes=CACHE_BYTES)

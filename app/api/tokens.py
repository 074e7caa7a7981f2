"""vLLM's routes for text and token ids, which lm-eval uses in place of a local tokenizer."""

from app.api.body import RequestModel, TokenId
from app.kimi.family import Family
from app.protocol.conversation import Json

DETOKENIZE = "detokenize"  # the `Submission.api` of POST /detokenize


class TokenizeRequest(RequestModel):
    prompt: str


class DetokenizeRequest(RequestModel):
    tokens: list[TokenId]


def tokenizer_info(family: Family) -> Json:
    """The body of GET /tokenizer_info. No prompt starts with a BOS token."""
    return {"eos_token": family.format.stop_tokens[0], "bos_token": None, "pad_token": None}

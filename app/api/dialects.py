"""A request's top-level fields, when they are in another server's or another API's words."""

from collections.abc import Container

from app.api.body import unsupported
from app.protocol.adaptations import Adaptation, Adaptations
from app.protocol.conversation import Json
from app.protocol.errors import invalid

_TOKEN_LIMITS = (
    "max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict"
)  # fmt: skip
_SYNONYMS = {
    name: group
    for group in [
        _TOKEN_LIMITS,
        ("stop", "stop_sequences"),
        ("system", "instructions"),
        ("repetition_penalty", "repeat_penalty"),
    ]
    for name in group
}
# The values by which clients mean no limit, or no setting.
_UNSET: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(_TOKEN_LIMITS, (-1, "inf")),
    **dict.fromkeys(["n", "repetition_penalty", "repeat_penalty"], (0,)),
    **dict.fromkeys(["seed", "temperature", "top_p", "top_logprobs"], (-1,)),
    **dict.fromkeys(["model", "reasoning_effort", "stop", "stop_sequences"], ("", [""])),
    **dict.fromkeys(["response_format", "tool_choice", "tools"], ("", {})),
}
_ROUTES = {
    "messages": "/v1/chat/completions or /v1/messages",
    "input": "/v1/responses",
    "prompt": "/v1/completions",
}


def in_own_words(document: Json, own: Container[str], adaptations: Adaptations) -> Json:
    """`own` are the names of the API's fields."""
    needed = next(name for name in _ROUTES if name in own)
    if needed not in document:
        for name in document.keys() & _ROUTES.keys():
            raise invalid(needed, f"Field required. A body with `{name}` is for {_ROUTES[name]}")
    result = dict(document)
    for name, value in document.items():
        if name in _UNSET and value in _UNSET[name] and not adaptations.strict:
            result[name] = None
    for name in document:
        if name in _SYNONYMS and name not in own and result[name] is not None:
            names = [other for other in _SYNONYMS[name] if other in own]
            if names and all(result.get(other) is None for other in names):
                adaptations.instead_of(unsupported(name), Adaptation.SHAPE_CONVERTED)
                result[names[0]] = result[name]
    return result

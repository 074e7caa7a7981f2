"""Reading a request's JSON, with errors that name the field at fault."""

import re
from typing import Annotated, Any, TypeVar

import pydantic_core
from pydantic import BaseModel, ConfigDict, Discriminator, Field, ValidationError

from app.config.limits import JSON_DEPTH, Limits
from app.protocol.conversation import Json
from app.protocol.errors import ApiError, ErrorCode, invalid, over_limit

_SURROGATES = re.compile(
    rb"\\\\|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(\\u[dD][89a-fA-F][0-9a-fA-F]{2})"
)

TokenId = Annotated[int, Field(ge=0, lt=2**31)]
Count = Annotated[int, Field(ge=1)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**63)]
# For a field that is a string or a list: errors then speak of the one that was sent.
BY_JSON_TYPE = Discriminator(
    lambda value: f"<{type(value).__name__}>",
    custom_error_type="wrong_type",
    custom_error_message="Input has the wrong type",
)


class Model(BaseModel):
    """Null means absent. Strings are never taken for numbers or booleans."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class Replay(Model):
    token_ids: list[TokenId]


M = TypeVar("M", bound=Model)


def read_json(body: bytes) -> Json:
    try:
        document = _decode(body)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise invalid(
                "body", f"the JSON is nested past the depth limit of {JSON_DEPTH}"
            ) from None
        raise invalid("body", f"not valid JSON in UTF-8: {error}") from None
    if not isinstance(document, dict):
        raise invalid("body", "must be a JSON object")
    return document


def _decode(body: bytes) -> Any:
    try:
        return pydantic_core.from_json(body, allow_inf_nan=False, cache_strings="keys")
    except ValueError:
        # JavaScript clients cut tool output in the middle of a character, and then resend it in
        # every turn. Refusing half a surrogate pair would end the conversation for good.
        mended = _SURROGATES.sub(lambda match: rb"\ufffd" if match[1] else match[0], body)
        return pydantic_core.from_json(mended.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)


def validate(model: type[M], document: Any, where: str = "") -> M:
    try:
        return model.model_validate(document)
    except ValidationError as error:
        first = error.errors(include_input=False, include_url=False)[0]
        steps = (s for s in first["loc"] if not str(s).startswith("<"))
        path = "".join(f"[{s}]" if isinstance(s, int) else f".{s[:64]}" for s in steps)
        message = re.sub(r" or instance of \w+", "", first["msg"])
        raise invalid((where + path).lstrip(".") or "body", message) from None


def check_lengths(document: Json, limits: Limits, messages: str) -> None:
    """Refuses an oversized list before its items are validated."""
    for field, name in ((messages, "messages"), ("tools", "tools")):
        if isinstance(items := document.get(field), list) and len(items) > getattr(limits, name):
            raise over_limit(field, name, getattr(limits, name))


def refuse_unsupported(document: Json, harmless: dict[str, tuple[Any, ...]]) -> None:
    """`harmless` maps each field that we do not implement to the values that change nothing."""
    for field in document.keys() & harmless.keys():
        if document[field] not in (None, *harmless[field]):
            raise ApiError(
                400, f"{field}: not supported by this server", field, ErrorCode.UNSUPPORTED
            )


def text_of(holder: Json, key: str, where: str) -> str:
    if not isinstance(value := holder.get(key), str):
        raise invalid(f"{where}.{key}", "must be a string")
    return value


def unsupported_type(item: Json, where: str) -> ApiError:
    return invalid(where, f"the type {str(item.get('type'))[:64]!r} is not supported here")

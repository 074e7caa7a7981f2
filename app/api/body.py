"""Parsing and validating a request's JSON, with errors that name the field at fault."""

import re
from functools import cache
from typing import Annotated, Any, TypeVar

import pydantic_core
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    TypeAdapter,
    ValidationError,
)

from app.config.limits import JSON_DEPTH
from app.protocol.conversation import Json
from app.protocol.errors import ApiError, ErrorCode, invalid

T = TypeVar("T")

# Escaped backslashes and whole pairs are matched so as to skip them. Group 1 is a lone half.
_SURROGATES = re.compile(
    rb"\\\\|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(\\u[dD][89a-fA-F][0-9a-fA-F]{2})"
)

# Some JSON writers have only one kind of number, and write 20 as 20.0.
WHOLE = BeforeValidator(lambda v: int(v) if isinstance(v, float) and v.is_integer() else v)
CAPPED = AfterValidator(lambda n: min(n, 2**31 - 1))  # clients send huge numbers for no limit
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
Natural = Annotated[int, Field(ge=0), WHOLE, CAPPED]
Count = Annotated[int, Field(ge=1), WHOLE, CAPPED]
Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63), WHOLE]

# For a field with several JSON types: an error then describes the type that was sent.
BY_JSON_TYPE = Discriminator(
    lambda value: f"<{type(value).__name__}>",
    custom_error_type="wrong_type",
    custom_error_message="Input has the wrong type",
)
Text = Annotated[str, Tag("<str>")]
Null = Annotated[None, Tag("<NoneType>")]
Object = Annotated[Json, Tag("<dict>")]
Objects = Annotated[list[Json], Tag("<list>")]
Blocks = Annotated[Text | Objects, BY_JSON_TYPE]


class RequestModel(BaseModel):
    """Null means absent. Strings are never taken for numbers or booleans."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)


def read_json(body: bytes) -> Json:
    document = parse_json(body)
    if not isinstance(document, dict):
        raise invalid("body", "must be a JSON object")
    return document


def parse_json(text: bytes) -> object:
    try:
        return _parse_leniently(text)
    except ValueError as error:
        if "recursion limit" in str(error):
            problem = f"the JSON is nested past the depth limit of {JSON_DEPTH}"
        else:
            problem = f"not valid JSON in UTF-8: {error}"
        raise invalid("body", problem) from None


def _parse_leniently(text: bytes) -> object:
    try:
        return pydantic_core.from_json(text, allow_inf_nan=False, cache_strings="keys")
    except ValueError:
        # JavaScript clients cut tool output in the middle of a character, and then resend it in
        # every turn. Refusing half a surrogate pair would end the conversation for good.
        mended = _SURROGATES.sub(lambda match: rb"\ufffd" if match[1] else match[0], text)
        return pydantic_core.from_json(mended.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)


@cache
def _adapter(shape: Any) -> TypeAdapter[Any]:
    return TypeAdapter(shape)


def validate(shape: type[T], value: object, where: str = "") -> T:
    """Checks `value` against a model or another type. `where` is its path in the request."""
    try:
        return _adapter(shape).validate_python(value, strict=True)  # type: ignore[arg-type]
    except ValidationError as error:
        first = error.errors(include_input=False, include_url=False)[0]
        steps = (s for s in first["loc"] if not str(s).startswith("<"))
        path = "".join(f"[{s}]" if isinstance(s, int) else f".{s[:64]}" for s in steps)
        message = re.sub(r" or instance of \w+|^Value error, ", "", first["msg"])
        raise invalid((where + path).lstrip(".") or "body", message) from None


def unsupported(field: str) -> ApiError:
    return ApiError(400, f"{field}: not supported by this server", field, ErrorCode.UNSUPPORTED)


def text_of(holder: Json, key: str, where: str) -> str:
    if not isinstance(value := holder.get(key), str):
        raise invalid(f"{where}.{key}", "must be a string")
    return value


def unsupported_type(item: Json, where: str) -> ApiError:
    return invalid(where, f"the type {str(item.get('type'))[:64]!r} is not supported here")

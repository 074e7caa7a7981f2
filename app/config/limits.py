"""The limits on one request."""

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

JSON_DEPTH = 200  # fixed by the JSON reader
JSON_VALUES = 2_000_000  # in a body, or tokens in /tokenize; twice the longest context


class Limits(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    body_bytes: PositiveInt = 32 << 20
    messages: PositiveInt = 20_000
    tools: PositiveInt = 1_024
    schema_bytes: PositiveInt = 512 << 10
    schema_expansion: PositiveInt = 50_000
    images: PositiveInt = 100
    image_bytes: PositiveInt = 20 << 20
    image_pixels: PositiveInt = 250_000_000
    video_bytes: PositiveInt = 100 << 20
    video_seconds: PositiveInt = 600
    video_tokens: PositiveInt = 32_768
    documents: PositiveInt = 100
    document_bytes: PositiveInt = 32 << 20
    document_pages: PositiveInt = 200
    document_chars: PositiveInt = 200_000
    document_seconds: PositiveInt = 20
    file_bytes: PositiveInt = Field(default=100 << 20, lt=1 << 29)  # databases stop near 1 GB
    attached_bytes: PositiveInt = 128 << 20  # of the uploaded files that one request names
    fetch_seconds: PositiveInt = 20
    prompt_logprobs: PositiveInt = 16_384  # tokens of a prompt that is scored
    n: PositiveInt = 16
    stop_strings: PositiveInt = 32
    stop_length: PositiveInt = 1_024

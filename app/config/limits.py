"""The largest request that the server takes."""

from pydantic import BaseModel, ConfigDict, PositiveInt

JSON_DEPTH = 200  # fixed by the JSON reader


class Limits(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    body_bytes: PositiveInt = 32 << 20
    messages: PositiveInt = 20_000
    tools: PositiveInt = 1_024
    schema_bytes: PositiveInt = 512 << 10
    schema_expansion: PositiveInt = 50_000
    images: PositiveInt = 100
    image_bytes: PositiveInt = 20 << 20
    image_pixels: PositiveInt = 40_000_000
    n: PositiveInt = 16
    stop_strings: PositiveInt = 32
    stop_length: PositiveInt = 1_024

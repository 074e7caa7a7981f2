"""Vocabularies, prompts, images and grammars for the stepped engine."""

import io
import json
import random
from array import array
from pathlib import Path

import numpy as np
import PIL.Image

from app.protocol.conversation import Sampling
from app.protocol.messages import Choice, Generation
from app.util.pixels import decode_image, encode_frames
from tests.support import HELLO, tokenizer_for, tool

ORDINARY_TOKENS = 3_840
PAD = ORDINARY_TOKENS + 21  # <|media_pad|>
PIXELS_PER_TOKEN = 28  # along each side


def write_short_vocabulary(folder):
    """Kimi's first tokens, and its control tokens. The interpreter spends most of a step on the
    logits, so this makes one several times cheaper."""
    source = Path(tokenizer_for("k2.6"))
    lines = (source / "tiktoken.model").read_bytes().splitlines(keepends=True)
    (folder / "tiktoken.model").write_bytes(b"".join(lines[:ORDINARY_TOKENS]))
    table = json.loads((source / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    moved = {int(token) - len(lines) + ORDINARY_TOKENS: entry for token, entry in table.items()}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": moved}))


def words(count, seed):
    return random.Random(f"{count} {seed}").choices(range(ORDINARY_TOKENS), k=count)


def picture(columns, rows, seed):
    """A PNG of noise that takes `columns * rows` tokens. It does not fill the last of them."""
    shape = (rows * PIXELS_PER_TOKEN - 3, columns * PIXELS_PER_TOKEN - 5, 3)
    file = io.BytesIO()
    PIL.Image.fromarray(np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)).save(
        file, "PNG"
    )
    return file.getvalue()


def video_chunk(columns, rows, frames):
    return encode_frames([decode_image(picture(columns, rows, seed)) for seed in range(frames)])


def generation(*parts, salt="first", grammar=None, generated=(), seed=None, **sampling):
    """Each part of the prompt is a list of tokens, or a picture."""
    prompt = [token for part in parts for token in ([PAD] if isinstance(part, bytes) else part)]
    images = [part for part in parts if isinstance(part, bytes)]
    sizes = ((one[0] if isinstance(one, list) else one).size for one in map(decode_image, images))
    return Generation(
        prompt=array("i", prompt).tobytes(),
        sampling=Sampling(**{"max_tokens": 4, "temperature": 0, "logprobs": 3} | sampling),
        grammar=grammar,
        salt=salt,
        images=images,
        image_tokens=[int(np.ceil(np.divide(size, PIXELS_PER_TOKEN)).prod()) for size in sizes],
        choices=[Choice(0, seed, generated=list(generated))],
    )


BITS = {"type": "string", "pattern": "^[01]{4}$"}  # where drafts are often right
SET_BITS = tool("f", {"b": BITS}, ["b"], strict=True)
_CALL = {"tools": [SET_BITS], "tool_choice": "required", "parallel_tool_calls": False}
_ANSWER = {"type": "json_schema", "json_schema": {"name": "bits", "schema": BITS}}
_NO_THINKING = {"thinking": {"type": "disabled"}}
CONSTRAINED = {
    "call": _CALL | _NO_THINKING,
    "answer": {"response_format": _ANSWER} | _NO_THINKING,
    "thought and call": _CALL | {"thinking_token_budget": 5},
    "thought and text": {"thinking_token_budget": 2},
}


def grammars(pipeline):
    return {
        name: pipeline.job({"messages": HELLO} | fields).generation.grammar
        for name, fields in CONSTRAINED.items()
    }

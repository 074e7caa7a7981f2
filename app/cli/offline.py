"""What `render` and `parse` share: they answer JSON lines without a server."""

import argparse
import asyncio
import json
import sys
from collections.abc import Callable, Coroutine

from app.api.writer import ReplyWriter
from app.config.settings import Settings, load_settings
from app.kimi.families import FAMILIES
from app.protocol.errors import ApiError, ConfigError
from app.util.plugins import load_plugins


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    load_plugins()
    parser.add_argument("--family", required=True, choices=FAMILIES)
    parser.add_argument("--tokenizer", metavar="DIR", help="or a hub name; default $KIMI_TOKENIZER")


def settings_from(arguments: argparse.Namespace) -> Settings:
    settings = load_settings(
        {"model": "kimi", "family": arguments.family, "tokenizer": arguments.tokenizer}
    )
    if not settings.tokenizer:
        raise ConfigError("give --tokenizer, or set KIMI_TOKENIZER")
    return settings


def answer_each_line(answer: Callable[[bytes], Coroutine[None, None, object]]) -> int:
    """A bad line gives an error line, and the others go on."""
    with asyncio.Runner() as runner:
        for line in filter(bytes.strip, sys.stdin.buffer):
            try:
                result = runner.run(answer(line))
            except ApiError as error:
                result = ReplyWriter.error_body(error)
            sys.stdout.buffer.write(json.dumps(result, ensure_ascii=False).encode() + b"\n")
            sys.stdout.buffer.flush()
    return 0

"""The `kimi-serve` command."""

import argparse
import json
import sys
import uuid
from collections.abc import Callable
from typing import Any

from app.errors import ApiError, ConfigError, invalid
from app.kimi.families import FAMILIES
from app.shipped import config_names, config_text


def main() -> int:
    arguments = _parser().parse_args()
    try:
        return arguments.run(arguments)
    except ConfigError as error:
        print(f"kimi-serve: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="kimi-serve", description="Tools for Kimi's operators.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[[argparse.Namespace], int], text: str) -> Any:
        sub = commands.add_parser(name, help=text, description=text)
        sub.set_defaults(run=run)
        return sub

    render = command("render", _render, "chat requests in, one a line; their prompts out")
    parse = command("parse", _parse, '{"request", "token_ids"} in, one a line; their replies out')
    for sub in (render, parse):
        sub.add_argument("--family", required=True, choices=FAMILIES)
        sub.add_argument(
            "--tokenizer", metavar="DIR", help="or a hub name; default $KIMI_TOKENIZER"
        )
    parse.add_argument("--stream", action="store_true", help="print the list of chunks")
    parse.add_argument("--step", type=_positive, metavar="N", help="tokens to feed at a time")
    config = command("config", _config, "print a shipped Serve config")
    config.add_argument("name", metavar="NAME", help=", ".join(config_names()))
    check = command("check", _check, "validate a config, and estimate the hardware it needs")
    check.add_argument("config", metavar="CONFIG", help="a file, or a shipped config's name")
    check.add_argument("--gpu", metavar="TYPE", help="such as H200, or its memory in GiB")
    check.add_argument("--gpus-per-node", type=_positive, default=8, metavar="N")
    return parser


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError("must be a positive integer")
    return int(text)


def _settings(arguments: argparse.Namespace) -> Any:
    from app.settings import load_settings

    settings = load_settings(
        {"model": "kimi", "family": arguments.family, "tokenizer": arguments.tokenizer}
    )
    if not settings.tokenizer:
        raise ConfigError("give --tokenizer, or set KIMI_TOKENIZER")
    return settings


def _each_line(answer: Callable[[bytes], Any]) -> int:
    """A bad line gives an error line, and the others go on."""
    from app.api.writer import Writer

    for line in sys.stdin.buffer:
        if line.strip():
            try:
                result = answer(line)
            except ApiError as error:
                result = Writer.error_body(error)
            sys.stdout.buffer.write(json.dumps(result, ensure_ascii=False).encode() + b"\n")
            sys.stdout.buffer.flush()
    return 0


def _render(arguments: argparse.Namespace) -> int:
    from app.messages import Submission
    from app.rendering import Rendering

    rendering = Rendering(_settings(arguments))

    def answer(line: bytes) -> Any:
        request = rendering.read(Submission("", "chat", line, ""))
        ids = rendering.prompt(request.conversation, "").token_ids
        return {"text": rendering.vocabulary.decode(ids), "token_ids": ids}

    return _each_line(answer)


def _parse(arguments: argparse.Namespace) -> int:
    from app.api import body
    from app.messages import Submission
    from app.rendering import Rendering
    from app.replying import Replying, reply_offline

    class Line(body.Model):
        request: dict[str, Any]
        token_ids: list[body.TokenId]

    settings = _settings(arguments)
    rendering, replying = Rendering(settings), Replying(settings)

    def answer(text: bytes) -> Any:
        line = body.validate(Line, body.read_json(text))
        if max(line.token_ids, default=0) >= len(rendering.vocabulary.pieces):
            raise invalid("token_ids", "a token id is outside the vocabulary")
        document = line.request | {"stream": arguments.stream, "n": 1}
        submission = Submission(uuid.uuid4().hex, "chat", json.dumps(document).encode(), "")
        request = rendering.read(submission)
        prompt = rendering.prompt(request.conversation, "")
        data = reply_offline(
            replying,
            rendering.reply_spec(submission, request),
            prompt.counted_tokens + prompt.uncounted_tokens,
            line.token_ids,
            arguments.step or (1 if arguments.stream else None),
        )
        if not arguments.stream:
            return json.loads(data)
        return [json.loads(event.removeprefix(b"data: ")) for event in data.split(b"\n\n")[:-2]]

    return _each_line(answer)


def _config(arguments: argparse.Namespace) -> int:
    print(config_text(arguments.name), end="")
    return 0


def _check(arguments: argparse.Namespace) -> int:
    from app.check import check

    return check(arguments.config, arguments.gpu, arguments.gpus_per_node)

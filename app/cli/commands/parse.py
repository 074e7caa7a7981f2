"""Read one {"request", "token_ids"} per line, and print its reply."""

import argparse
import json
import uuid

from app.api import body
from app.cli import offline
from app.cli.options import positive_integer
from app.parser.reply import ReplyResources, reply_offline
from app.protocol.context import RequestContext
from app.protocol.conversation import Json
from app.protocol.errors import invalid
from app.protocol.messages import Submission


def add_arguments(parser: argparse.ArgumentParser) -> None:
    offline.add_model_arguments(parser)
    parser.add_argument("--stream", action="store_true", help="print the list of chunks")
    parser.add_argument(
        "--step", type=positive_integer, metavar="N", help="tokens to feed at a time"
    )


def run(arguments: argparse.Namespace) -> int:
    from app.renderer.jobs import JobBuilder  # its decoders would slow every command's start

    class Line(body.RequestModel):
        request: Json
        token_ids: list[body.TokenId]

    settings = offline.settings_from(arguments)
    builder, resources = JobBuilder(settings), ReplyResources(settings)

    async def answer(text: bytes) -> object:
        line = body.validate(Line, body.read_json(text))
        if max(line.token_ids, default=0) >= len(builder.vocabulary.pieces):
            raise invalid("token_ids", "a token id is outside the vocabulary")
        document = line.request | {"stream": arguments.stream, "n": 1}
        submission = Submission(
            RequestContext(uuid.uuid4().hex), "chat", json.dumps(document).encode()
        )
        request = builder.read(submission)
        prompt = await builder.prompt(submission, request)
        data = reply_offline(
            resources,
            builder.reply_spec(submission, request, prompt),
            prompt.length,
            line.token_ids,
            arguments.step or (1 if arguments.stream else None),
        )
        if not arguments.stream:
            return json.loads(data)
        return [json.loads(event.removeprefix(b"data: ")) for event in data.split(b"\n\n")[:-2]]

    return offline.answer_each_line(answer)

"""Read one request per line, and print its prompt."""

import argparse

from app.api.registry import APIS
from app.cli import offline
from app.protocol.context import RequestContext
from app.protocol.messages import Submission


def add_arguments(parser: argparse.ArgumentParser) -> None:
    offline.add_model_arguments(parser)
    parser.add_argument("--api", choices=APIS, default="chat", help="whose shape the requests have")


def run(arguments: argparse.Namespace) -> int:
    from app.renderer.jobs import JobBuilder  # its decoders would slow every command's start

    builder = JobBuilder(offline.settings_from(arguments))

    async def answer(line: bytes) -> object:
        submission = Submission(RequestContext(""), arguments.api, line)
        request = builder.read(submission)
        ids = (await builder.prompt(submission, request)).token_ids
        adapted = {"adaptations": kinds} if (kinds := sorted(request.adaptations.kinds)) else {}
        return {"text": builder.vocabulary.decode(ids), "token_ids": ids} | adapted

    return offline.answer_each_line(answer)

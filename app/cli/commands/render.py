"""Read one chat request per line, and print its prompt."""

import argparse

from app.cli import offline
from app.protocol.context import RequestContext
from app.protocol.messages import Submission
from app.renderer.jobs import JobBuilder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    offline.add_model_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    builder = JobBuilder(offline.settings_from(arguments))

    def answer(line: bytes) -> object:
        submission = Submission(RequestContext(""), "chat", line)
        ids = builder.prompt(submission, builder.read(submission)).token_ids
        return {"text": builder.vocabulary.decode(ids), "token_ids": ids}

    return offline.answer_each_line(answer)

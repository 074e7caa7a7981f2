"""Test a running server as a client would, and measure its speed."""

import argparse
import os

from app.cli.agents import KEY_VARIABLE
from app.cli.options import positive_integer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("url", metavar="URL", help="such as http://127.0.0.1:8000")
    add("--api-key", default=os.environ.get(KEY_VARIABLE, ""), help=f"default: ${KEY_VARIABLE}")
    add("--config", help="the server's config, a file or a shipped name; needs --gpu")
    add("--gpu", metavar="TYPE", help="such as H200; with --config, shows the predicted speeds")
    add(
        "--report",
        metavar="FILE",
        help="time more lengths, and write a JSON report; - is standard output",
    )
    add("--only", metavar="CHECK", action="append", help="run this check; may be repeated")
    add("--wait", type=float, default=0, metavar="SECONDS", help="for a loading or a full server")
    add("--evict", action="store_true", help="fill the GPUs' cache, to test the host tier")
    add(
        "--timeout",
        type=positive_integer,
        default=300,
        metavar="SECONDS",
        help="for each request (default: %(default)s)",
    )
    add(
        "--long-prompt-tokens",
        type=positive_integer,
        default=32_768,
        metavar="N",
        help="default: %(default)s, and at most half of the context",
    )


def run(arguments: argparse.Namespace) -> int:
    from app.cli.verify.run import VerifyOptions, verify

    options = VerifyOptions(
        url=arguments.url,
        key=arguments.api_key.strip(),
        config=arguments.config or "",
        gpu=arguments.gpu or "",
        report=arguments.report or "",
        only=arguments.only or [],
        wait_s=arguments.wait,
        timeout_s=arguments.timeout,
        long_prompt_tokens=arguments.long_prompt_tokens,
        evict=arguments.evict,
    )
    return 0 if verify(options) else 1

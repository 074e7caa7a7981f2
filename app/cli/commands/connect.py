"""Print the settings that point a coding agent at a running server."""

import argparse
import os
import sys

from app.cli.agents import AGENTS, KEY_VARIABLE, Target

TIMEOUT_S = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("agent", metavar="AGENT", choices=AGENTS, help=", ".join(AGENTS))
    parser.add_argument(
        "--url", default="http://127.0.0.1:8000", help="the server (default: %(default)s)"
    )
    parser.add_argument(
        "--api-key",
        default=os.environ.get(KEY_VARIABLE, ""),
        help=f"default: ${KEY_VARIABLE}, which is also where the agent will read it",
    )


def run(arguments: argparse.Namespace) -> int:
    from app.cli.client.http import HttpClient

    key = arguments.api_key.strip()
    with HttpClient(arguments.url, key, TIMEOUT_S) as connection:
        model = connection.served_model()
    target = Target(
        url=connection.url,
        model=model.id,
        context_length=model.context_length,
        reads_images=model.supports_image_in,
        thinks=model.supports_reasoning,
        needs_key=bool(key),
    )
    agent = AGENTS[arguments.agent]
    print(agent.settings(target))
    if sys.stdout.isatty():
        print(f"\n{agent.usage}", file=sys.stderr)
    if key and key != os.environ.get(KEY_VARIABLE, "").strip():
        print(f"kimi-serve: export the key as {KEY_VARIABLE}, for the agent", file=sys.stderr)
    return 0

"""Print a shipped Serve config."""

import argparse

from app.config.shipped import config_names, config_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help=", ".join(config_names()))


def run(arguments: argparse.Namespace) -> int:
    print(config_text(arguments.name), end="")
    return 0

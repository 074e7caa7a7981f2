"""The entry point of `kimi-serve`.

Each module of `commands/` is a subcommand. Its docstring's first line is the help text, and it
defines `add_arguments(parser)` and `run(arguments) -> exit status`. All of them are imported at
every start, so they import Ray and vLLM only inside `run`.
"""

import argparse
import importlib
import pkgutil
import sys

from app.cli import commands
from app.protocol.errors import ConfigError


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
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for _, name, _ in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(run=module.run)
        module.add_arguments(subparser)
    return parser

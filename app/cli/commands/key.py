"""Make an API key, and print its entry for the keys file.

The entry goes to standard output and holds only the key's hash. The key goes to standard error,
so `kimi-serve key NAME >> keys.yaml` adds the one and shows the other.
"""

import argparse
import secrets
import sys
from hashlib import sha256

import yaml
from pydantic import ValidationError

from app.cli.options import positive_integer
from app.ingress.access.keys_file import Entry, describe_problem
from app.protocol.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the name that logs and metrics show")
    parser.add_argument("--max-open-requests", type=positive_integer, metavar="N")
    parser.add_argument("--tokens-per-minute", type=positive_integer, metavar="N")
    parser.add_argument("--tokens-per-month", type=positive_integer, metavar="N")
    parser.add_argument("--expires", metavar="YYYY-MM-DD", help="the last day on which it works")
    parser.add_argument("--admin", action="store_true", help="it sees and cancels every key's work")
    parser.add_argument("--priority", type=int, default=0, metavar="N", help="higher goes first")
    parser.add_argument("--cache-group", metavar="GROUP", help="whose cached prompts to share")
    parser.add_argument("--strict-api", action="store_true", help="refuse what would be adapted")


def run(arguments: argparse.Namespace) -> int:
    key = f"sk-kimi-{secrets.token_hex(24)}"
    try:
        entry = Entry(
            name=arguments.name,
            sha256=sha256(key.encode()).hexdigest(),
            max_open_requests=arguments.max_open_requests,
            tokens_per_minute=arguments.tokens_per_minute,
            tokens_per_month=arguments.tokens_per_month,
            expires=arguments.expires,
            admin=arguments.admin,
            priority=arguments.priority,
            cache_group=arguments.cache_group,
            strict_api=arguments.strict_api,
        )
    except ValidationError as error:
        raise ConfigError(describe_problem(error)) from None
    # The blank line comes first in case the file that this is appended to lacks a final newline.
    fields = entry.model_dump(exclude_defaults=True)
    print("\n" + yaml.safe_dump([fields], sort_keys=False, allow_unicode=True), end="", flush=True)
    print(f"The key for {entry.name}, which is shown only once: {key}", file=sys.stderr)
    return 0

"""What the commands that read `/admin` share."""

import argparse
import os

from app.cli.agents import KEY_VARIABLE
from app.protocol.errors import ConfigError

TIMEOUT_S = 60


def add_server_arguments(parser: argparse.ArgumentParser, with_json: bool = True) -> None:
    parser.add_argument("url", metavar="URL", help="the server, such as http://127.0.0.1:8000")
    default = os.environ.get(KEY_VARIABLE, "")
    parser.add_argument("--api-key", default=default, help=f"default: ${KEY_VARIABLE}")
    if with_json:
        parser.add_argument("--json", action="store_true", help="print the server's JSON")


def fetch(arguments: argparse.Namespace, path: str, method: str = "GET") -> str:
    from app.cli.client.http import HttpClient, RequestFailed

    with HttpClient(arguments.url, arguments.api_key.strip(), TIMEOUT_S) as server:
        try:
            return server.get_text(path, method)
        except RequestFailed as error:
            raise ConfigError(str(error)) from None

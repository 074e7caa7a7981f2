"""Empty an Engine, or every Engine on a node, for maintenance. It needs an admin key.

Each session moves once another Engine has room for it, and is served where it is until then.
"""

import argparse
import json
import time
from urllib.parse import quote

from app.cli.client.admin import add_server_arguments, fetch
from app.cli.options import positive_integer
from app.protocol.conversation import Json

POLL_S = 1.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_server_arguments(parser, with_json=False)
    parser.add_argument(
        "target",
        metavar="ENGINE_OR_NODE",
        help="an Engine's name, or a node's host name or address, as `status` prints them",
    )
    parser.add_argument("--undo", action="store_true", help="put it back to work")
    parser.add_argument(
        "--timeout-s",
        type=positive_integer,
        default=3_600,
        metavar="N",
        help="exit with 1 if it is not empty by then; default %(default)s",
    )


def run(arguments: argparse.Namespace) -> int:
    path = f"/admin/engines/{quote(arguments.target, safe='')}/drain"
    names = json.loads(fetch(arguments, path, "DELETE" if arguments.undo else "POST"))["engines"]
    if arguments.undo:
        print(f"Back at work: {', '.join(names)}")
        return 0
    deadline, shown = time.monotonic() + arguments.timeout_s, ""
    while time.monotonic() < deadline:
        engines = json.loads(fetch(arguments, "/admin/status"))["engines"]
        busy = [e for e in engines if e["name"] in names and not e["is_empty"]]
        if engines and not busy:  # none is listed while the session table is rebuilt
            print(f"Empty, and safe to stop: {', '.join(names)}")
            return 0
        if not all(engine["draining"] for engine in busy):
            print("The drain has been undone.")
            return 1
        if (line := _progress(busy, engines)) != shown:
            print(shown := line, flush=True)
        time.sleep(POLL_S)
    print("It is not empty yet, and goes on draining. --undo stops that.")
    return 1


def _progress(busy: list[Json], engines: list[Json]) -> str:
    if all(engine["draining"] for engine in engines):
        return "Waiting for another Engine. It needs spare GPUs, and a max_replicas that allows it."
    if sessions := sum(engine["sessions"] for engine in busy):
        return f"Sessions that have yet to find room on another Engine: {sessions}"
    return "Waiting for its last requests to end."

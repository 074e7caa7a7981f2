"""Print a running server's health and sessions. Exit with 1 if it is not healthy."""

import argparse
import json

from app.cli.client.admin import add_server_arguments, fetch
from app.cli.table import print_table, printable
from app.protocol.conversation import Json

_SESSION_FIELDS = (
    "id", "key", "client", "state", "engine", "tokens", "hit_rate", "tokens_per_s", "position",
    "reason",
)  # fmt: skip


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_server_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    status = json.loads(fetch(arguments, "/admin/status"))
    listing = json.loads(fetch(arguments, "/admin/sessions")) if status["sessions"] else {}
    if arguments.json:
        print(json.dumps({"status": status} | listing))
    else:
        _print(status, listing.get("sessions", []))
    return int(not status["healthy"])


def _print(status: Json, sessions: list[Json]) -> None:
    print(printable(f"{'Healthy' if status['healthy'] else 'NOT HEALTHY'}: {status['model']}"))
    for advice in status["advice"]:
        print(printable(f"{advice['level']}: {advice['problem']} {advice['action']}"))
    speed, target = printable(status["tokens_per_s"]), status["target_tokens_per_s"]
    print(f"Tokens/s of a stream: {speed}; the target is {target}\n")
    print_table(
        ("STAGE", "REPLICAS"),
        (
            (stage, ", ".join(f"{count} {state}" for state, count in states.items()))
            for stage, states in status["replicas"].items()
        ),
    )
    print()
    print_table(
        ("ENGINE", "NODES", "SESSIONS", "HELD TOKENS", "CACHE TOKENS", "FULL"),
        map(_engine_row, status["engines"]),
    )
    if sessions:
        print()
        print_table(
            [field.upper() for field in _SESSION_FIELDS],
            ([session[field] or None for field in _SESSION_FIELDS] for session in sessions),
        )


def _engine_row(engine: Json) -> tuple[object, ...]:
    counts = (engine[field] for field in ("sessions", "held_tokens", "cache_tokens"))
    return engine["name"], " ".join(engine["nodes"]), *counts, f"{engine['fullness']:.0%}"

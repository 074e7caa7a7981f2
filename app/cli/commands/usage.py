"""Print a running server's usage by day, key and model."""

import argparse
import json
from urllib.parse import urlencode

from app.cli.client.admin import add_server_arguments, fetch
from app.cli.table import print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_server_arguments(parser)
    parser.add_argument("--from", metavar="YYYY-MM-DD", help="default: the first of this month")
    parser.add_argument("--to", metavar="YYYY-MM-DD", help="the last day; default: today, in UTC")
    parser.add_argument("--key", metavar="NAME", help="only this key's")
    parser.add_argument("--by", metavar="LIST", help="some of day,key,model; default: all")
    parser.add_argument("--csv", action="store_true", help="print CSV for a spreadsheet")


def run(arguments: argparse.Namespace) -> int:
    query = {n: value for n in ("from", "to", "key", "by") if (value := getattr(arguments, n))}
    query["format"] = "csv" if arguments.csv else "json"
    text = fetch(arguments, f"/admin/usage?{urlencode(query)}")
    if arguments.csv or arguments.json:
        print(text, end="" if arguments.csv else "\n")
        return 0
    usage = json.loads(text)
    if not usage["rows"]:
        print(f"No usage from {usage['from']} to {usage['to']}.")
    for number, rows in enumerate(filter(None, (usage["rows"], usage["budgets"]))):
        print(end="\n" * number)
        print_table([name.upper() for name in rows[0]], (list(row.values()) for row in rows))
    return 0

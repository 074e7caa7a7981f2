"""Counts what the grammar and the strict check get wrong on JSON Schema's test suite.

python -m tests.unit.kimi.schema_suite JSON-Schema-Test-Suite/tests/draft2020-12 [FAMILY]
"""

import json
import sys
from collections import Counter
from pathlib import Path

from app.protocol.errors import ApiError
from app.schema.strict import violation
from tests.support import HELLO, calls_of, pipeline, tool
from tests.unit.engine.matching import matcher

NEED_A_SERVER = ("refRemote.json", "vocabulary.json")


def outcome(family, schema, case, strict):
    """The schema is the one argument of a tool, and the model tries to write the case's value."""
    if isinstance(schema, dict):
        schema = {"$id": "https://example.com/argument"} | schema  # so that "#" still means it
    declaration = tool("f", {"value": schema}, ["value"], strict=strict)
    request, kimi = {"messages": HELLO, "tools": [declaration]}, pipeline(family)
    ids = kimi.turn_ids("f", json.dumps({"value": case["data"]}, ensure_ascii=False))
    try:
        if not matcher(family, request).accept_tokens("", ids):
            return "blocked"
    except ApiError:
        return "refused"
    [(_, arguments)] = calls_of(kimi.choice(request, ids))
    if strict and violation(declaration["function"]["parameters"], arguments):
        return "resampled"
    return "delivered" if json.loads(arguments)["value"] == case["data"] else "changed"


def main(folder, family="k2.5"):
    counts = Counter()
    for path in sorted(Path(folder).glob("*.json")):
        for group in [] if path.name in NEED_A_SERVER else json.loads(path.read_bytes()):
            for case in group["tests"]:
                for mode in ("strict", "not strict"):
                    result = outcome(family, group["schema"], case, mode == "strict")
                    counts[mode, "valid" if case["valid"] else "invalid", result] += 1
                    if mode == "strict" and case["valid"] != (result == "delivered"):
                        print(
                            result, path.stem, group["description"], case["description"], sep=" | "
                        )
    for key, count in sorted(counts.items()):
        print(*key, count, sep="\t")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The log of turns that Locust writes. Its times are Unix seconds.

A turn is logged when it is sent, at each refusal, at its first token and at its end, so that the
log also shows the turns that are still waiting.
"""

from pathlib import Path

import msgspec

from app.sizing.service import TurnRecord


class TurnLog:
    def __init__(self, path: Path) -> None:
        self._path = path

    def write(self, record: TurnRecord) -> None:
        with self._path.open("ab", buffering=0) as file:  # one write, so processes can share it
            file.write(msgspec.json.encode(record) + b"\n")

    def read(self) -> list[TurnRecord]:
        """Returns the latest state of each turn."""
        lines = self._path.read_bytes().split(b"\n")[:-1] if self._path.exists() else []
        records = (msgspec.json.decode(line, type=TurnRecord) for line in lines)
        return list({(record.agent, record.number): record for record in records}.values())

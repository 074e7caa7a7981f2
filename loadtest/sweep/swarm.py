"""A running Locust whose number of agents can be raised."""

import urllib.parse
import urllib.request
from pathlib import Path

from loadtest.agents.turn_log import TurnLog
from loadtest.harness.servers import BIN, Server, wait_for


class Swarm(Server):
    """Use it in a `with` block. Agents that have started keep their conversations when more join,
    so a sweep warms each conversation's cache only once."""

    def start(self, url: str, *options: str) -> None:
        log_path = self.folder / "turns.jsonl"
        self.turns, self.agents = TurnLog(log_path), 0
        self.spawn(
            BIN / "locust",
            f"--locustfile={Path(__file__).parent.with_name('locustfile.py')}",
            f"--host={url}",
            "--web-host=127.0.0.1",
            f"--web-port={self.port}",
            f"--turn-log={log_path}",
            *options,
        )
        try:
            wait_for(self._answers, 60, "Locust to start")
        except TimeoutError:
            raise SystemExit(f"Locust did not start:\n{self.log()[-3000:]}") from None

    def grow_to(self, agents: int, per_second: float) -> None:
        form = urllib.parse.urlencode({"user_count": agents, "spawn_rate": per_second}).encode()
        urllib.request.urlopen(f"{self.url}/swarm", form, timeout=30).close()
        self.agents = agents

    def _answers(self) -> bool:
        try:
            urllib.request.urlopen(f"{self.url}/exceptions", timeout=5).close()
        except OSError:
            return False
        return True

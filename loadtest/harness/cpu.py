"""The CPU time of a server's processes."""

import contextlib
import re
from collections import defaultdict
from dataclasses import dataclass

import psutil

from loadtest.harness.servers import Server, title_of

_ENGINE = re.compile(r"VLLM::EngineCore|VLLM::Worker|RayWorker")


@dataclass(frozen=True)
class CpuTime:
    names: dict[int, str]  # by pid
    seconds: dict[int, float]

    @classmethod
    def of(cls, *servers: Server) -> "CpuTime":
        names, seconds = {}, {}
        for process in (process for server in servers for process in server.processes()):
            with contextlib.suppress(psutil.Error):
                names[process.pid] = _name(process)
                seconds[process.pid] = sum(process.cpu_times()[:2])
        return cls(names, seconds)

    def __sub__(self, earlier: "CpuTime") -> "CpuTime":
        """A process that has exited in between, such as an idle Ray worker, is left out."""
        used = {pid: s - earlier.seconds.get(pid, 0) for pid, s in self.seconds.items()}
        return CpuTime(self.names, used)

    @property
    def by_process(self) -> dict[str, float]:
        """Seconds by the name of the process, the busiest first."""
        totals: dict[str, float] = defaultdict(float)
        for pid, seconds in self.seconds.items():
            totals[self.names[pid]] += seconds
        return dict(sorted(totals.items(), key=lambda item: -item[1]))

    @property
    def front_end(self) -> dict[str, float]:
        """Every process but vLLM's engine core and its workers."""
        return {name: s for name, s in self.by_process.items() if not _ENGINE.search(name)}

    @property
    def engine(self) -> float:
        return sum(s for name, s in self.by_process.items() if _ENGINE.search(name))


def _name(process: psutil.Process) -> str:
    """The program, or the script if the program is Python."""
    words = [word.rsplit("/", 1)[-1] for word in title_of(process).split(" ") if word[:1] != "-"]
    is_script = words[0].startswith("python") and len(words) > 1
    return words[is_script].split(".")[0]

"""Finds how many coding agents a server serves with a p90 time to first token within 10 s.

python -m loadtest.sweep --chart agents.png               the shipped configs, on modelled GPUs
python -m loadtest.sweep --host URL --agents 16,32,64     a server that is already running
"""

import argparse
import math
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import psutil

from app.sizing.traces import BUILT_IN, TraceError, load_traces
from loadtest.agents.turn_log import summarize
from loadtest.benchmark.peers import add_checkpoint_option, text_model_folder
from loadtest.harness.cpu import CpuTime
from loadtest.harness.options import ascending_counts, positive_number
from loadtest.harness.servers import Server, wait_for
from loadtest.harness.tables import format_row
from loadtest.sweep.chart import draw_chart
from loadtest.sweep.layouts import KIMI, LAYOUTS, VLLM_OVERLOADED, nodes_of, worker_lag_s
from loadtest.sweep.report import Point, Results, agents_served, point_row, report
from loadtest.sweep.swarm import Swarm

# Seconds on the server's clock.
JOIN_INTERVAL_S = 10  # a new agent's whole prompt has to be prefilled, which takes most of this
RUSH_INTERVAL_S = 2  # for an overload, where the new agents can only queue
SETTLE_S = 60
# The gaps between tokens are also measured while this many agents join, each with a cold prompt.
ARRIVALS, ARRIVAL_INTERVAL_S = 16, 20
MAX_COLD_TURN_S = 60


@dataclass
class Run:
    """One server under a growing number of agents."""

    swarm: Swarm
    servers: list[Server]  # empty if the server is not ours to inspect
    speed: float
    window_s: float

    def add_agents(self, total: int, interval_s: float) -> None:
        added = total - self.swarm.agents
        self.swarm.grow_to(total, per_second=self.speed / interval_s)
        time.sleep((added * interval_s + SETTLE_S) / self.speed)

    def gap_under_arrivals(self, total: int) -> float:
        """Grows to `total` agents, and returns the p99 gap between tokens as the last ones join."""
        if total > ARRIVALS:
            self.add_agents(total - ARRIVALS, JOIN_INTERVAL_S)
        start = time.time()
        self.add_agents(total, ARRIVAL_INTERVAL_S)
        end, records = time.time() - SETTLE_S / self.speed, self.swarm.turns.read()
        service = summarize(records, agents=total, start=start, end=end, speed=self.speed)
        return service.token_gap_p99_s

    def wait_for_every_agent(self) -> None:
        """Waits until each agent has had a turn, so that no miss is due to its cold start."""

        def all_started() -> bool:
            started = {r.agent for r in self.swarm.turns.read() if r.ended < math.inf}
            return len(started) >= self.swarm.agents

        timeout_s = self.swarm.agents * MAX_COLD_TURN_S / self.speed
        wait_for(all_started, timeout_s, "every agent's first turn")

    def measure(self) -> Point:
        cpu, lag_s = CpuTime.of(self.swarm, *self.servers), sum(map(worker_lag_s, self.servers))
        start = time.time()
        machine_percent = psutil.cpu_percent(interval=self.window_s / self.speed)
        end = time.time()
        used = CpuTime.of(self.swarm, *self.servers) - cpu
        records = self.swarm.turns.read()
        return Point(
            summarize(records, agents=self.swarm.agents, start=start, end=end, speed=self.speed),
            speed=self.speed,
            window_s=self.window_s,
            machine_cpu=machine_percent / 100,
            process_cpu={name: s / (end - start) for name, s in used.by_process.items() if s > 0},
            worker_lag=(sum(map(worker_lag_s, self.servers)) - lag_s) / (end - start),
            faults=sorted({r.fault for r in records if r.fault and start <= r.ended < end}),
        )


class Sweep:
    def __init__(self, options: argparse.Namespace, results: Results) -> None:
        self._options, self.results = options, results

    def of_host(self) -> None:
        options = self._options
        speed = options.speed or 1.0
        with Swarm() as swarm:
            swarm.start(options.host, *self._locust_options(speed))
            self._climb(options.host, Run(swarm, [], speed, options.window_s), options.agents)

    def of_layout(self, name: str, model: Path) -> None:
        options, layout = self._options, LAYOUTS[name]
        speed = min(options.speed or 8.0, layout.max_speed)
        if name == VLLM_OVERLOADED and not self._twice_capacity():
            print(f"Skipping {name}, which needs the result of {KIMI}", file=sys.stderr)
            return
        print(f"Measuring {name} at {speed:g} times real time", file=sys.stderr, flush=True)
        self.results[name] = []
        with layout.serve(model, speed) as server, Swarm() as swarm:
            swarm.start(server.url, *self._locust_options(speed))
            run = Run(swarm, [server], speed, options.window_s * layout.window_factor)
            if name != VLLM_OVERLOADED:
                self._climb(name, run, options.agents or layout.agents)
            if name in (KIMI, VLLM_OVERLOADED) and self._twice_capacity() > swarm.agents:
                run.add_agents(self._twice_capacity(), RUSH_INTERVAL_S)
                if layout.is_peer:
                    run.wait_for_every_agent()
                self._save(name, run.measure())

    def _climb(self, name: str, run: Run, counts: tuple[int, ...]) -> None:
        for agents in counts:
            gap_s = 0.0
            if agents == counts[0] and nodes_of(name) > 1:
                gap_s = run.gap_under_arrivals(agents)
            else:
                run.add_agents(agents, JOIN_INTERVAL_S)
            self._save(name, point := replace(run.measure(), arrival_gap_p99_s=gap_s))
            if not point.service.served:
                break

    def _twice_capacity(self) -> int:
        return 2 * agents_served(self.results.get(KIMI, []))

    def _save(self, name: str, point: Point) -> None:
        self.results.setdefault(name, []).append(point)
        print(format_row(point_row(name, point)), file=sys.stderr, flush=True)
        if self._options.json:
            self._options.json.write_bytes(msgspec.json.format(msgspec.json.encode(self.results)))

    def _locust_options(self, speed: float) -> list[str]:
        names = ("traces", "seed", "max_pause_s", "model")
        given = (f"--{name.replace('_', '-')}={getattr(self._options, name)}" for name in names)
        return [*given, f"--speed={speed}"]


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--traces", default=BUILT_IN, help="a trace file; by default, generated traces")
    add("--seed", type=int, default=0)
    add("--max-pause-s", type=float, default=60.0, help="longer pauses in a trace are cut to this")
    add("--only", action="append", choices=LAYOUTS, help="a layout to run; may be repeated")
    add("--host", help="sweep this server instead. Its key is read from KIMI_API_KEY")
    add("--model", default="kimi")
    add("--agents", type=ascending_counts, help="the numbers to try, such as 8,16,32")
    add("--window-s", type=positive_number, default=360.0, help="per point, on the server's clock")
    add("--speed", type=positive_number, help="relative to real time: 8, or 1 with --host")
    add_checkpoint_option(parser)
    add("--json", type=Path, help="write each point here as it is measured")
    add("--resume", action="store_true", help="keep what --json has for the layouts not in --only")
    add("--chart", type=Path, help="draw the results in this image file")
    options = parser.parse_args()
    if options.host and not options.agents:
        parser.error("--host needs --agents")
    if options.resume and not (options.json and options.json.is_file()):
        parser.error("--resume needs --json, with the file of an earlier run")
    try:
        load_traces(options.traces)
    except TraceError as error:
        parser.error(str(error))
    return options


def main() -> None:
    options = _parse_options()
    earlier = msgspec.json.decode(options.json.read_bytes(), type=Results) if options.resume else {}
    sweep = Sweep(options, earlier)
    if options.host:
        sweep.of_host()
    else:
        with tempfile.TemporaryDirectory() as folder:
            model = text_model_folder(options.checkpoint, Path(folder))
            for name in options.only or [name for name in LAYOUTS if name not in earlier]:
                sweep.of_layout(name, model)
    report(sweep.results)
    if options.chart:
        draw_chart(sweep.results, options.chart)


if __name__ == "__main__":
    main()

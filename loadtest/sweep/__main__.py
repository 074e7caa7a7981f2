"""Finds how many coding agents a running server serves.

python -m loadtest.sweep --host URL --agents 16,32,64

`kimi-serve size` answers the same question for modelled GPUs.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
import psutil

from app.protocol.errors import ConfigError
from app.sizing.service import summarize
from app.sizing.traces import BUILT_IN, load_traces
from loadtest.harness.options import ascending_counts, positive_number
from loadtest.harness.tables import format_row
from loadtest.sweep.chart import draw_chart
from loadtest.sweep.report import Point, point_row, report
from loadtest.sweep.swarm import Swarm

# Seconds on the server's clock.
JOIN_INTERVAL_S = 10  # a new agent's whole prompt has to be prefilled, which takes most of this
SETTLE_S = 60


def _points(options: argparse.Namespace) -> Iterator[Point]:
    """Stops after the first number of agents that is not served."""
    speed, names = options.speed, ("traces", "seed", "max_pause_s", "model", "speed")
    given = [f"--{name.replace('_', '-')}={getattr(options, name)}" for name in names]
    with Swarm() as swarm:
        swarm.start(options.host, *given, *([] if options.mixed else ["--plain"]))
        for agents in options.agents:
            ramp_s = (agents - swarm.agents) * JOIN_INTERVAL_S + SETTLE_S
            swarm.grow_to(agents, per_second=speed / JOIN_INTERVAL_S)
            time.sleep(ramp_s / speed)
            start = time.time()
            cpu = psutil.cpu_percent(interval=options.window_s / speed) / 100
            end, records = time.time(), swarm.turns.read()
            service = summarize(records, agents=agents, start=start, end=end, speed=speed)
            faults = {r.fault for r in records if r.fault and start <= r.ended < end}
            yield Point(service, cpu, sorted(faults))
            if not service.is_served(options.tokens_per_s):
                return


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--host", required=True, help="the server. Its key is read from KIMI_API_KEY")
    add("--agents", required=True, type=ascending_counts, help="the numbers to try, such as 8,16")
    add("--traces", default=BUILT_IN, help="a trace file; by default, generated traces")
    add("--seed", type=int, default=0)
    add("--max-pause-s", type=float, default=60.0, help="longer pauses in a trace are cut to this")
    add("--mixed", action="store_true", help="add forks, subagents and one-shot requests")
    add("--model", default="kimi")
    add("--tokens-per-s", type=float, default=30.0, help="what the median turn must decode")
    add("--window-s", type=positive_number, default=360.0, help="per point, on the server's clock")
    add("--speed", type=positive_number, default=1.0, help="the server's replay_speed")
    add("--json", type=Path, help="write each point here as it is measured")
    add("--chart", type=Path, help="draw the results in this image file")
    options = parser.parse_args()
    try:
        load_traces(options.traces)
    except ConfigError as error:
        parser.error(str(error))
    return options


def main() -> None:
    options, points = _parse_options(), []
    for point in _points(options):
        points.append(point)
        print(format_row(point_row(point, options.tokens_per_s)), file=sys.stderr, flush=True)
        if options.json:
            options.json.write_bytes(
                msgspec.json.format(msgspec.json.encode({options.host: points}))
            )
    report(points, options.tokens_per_s)
    if options.chart:
        draw_chart({options.host: [point.service for point in points]}, options.chart)


if __name__ == "__main__":
    main()

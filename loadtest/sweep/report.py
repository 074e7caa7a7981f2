"""The sweep's tables."""

from dataclasses import dataclass

from loadtest.agents.turn_log import Service
from loadtest.harness.tables import print_table
from loadtest.sweep.layouts import HARDWARE, LAYOUTS, VLLM_LIGHT, VLLM_OVERLOADED

MODELLED = f"Modelled for nodes of 8 {HARDWARE} GPUs, not measured on GPUs"
_SATURATED, _MAX_WORKER_LAG = 0.9, 0.05


@dataclass(frozen=True)
class Point:
    service: Service
    speed: float
    window_s: float
    machine_cpu: float  # the share of all cores that was busy
    process_cpu: dict[str, float]  # in cores
    worker_lag: float  # the share of the window that the replay worker lost waiting for the CPU
    faults: list[str]
    arrival_gap_p99_s: float = 0.0  # between tokens, while the last agents joined; 0 if not taken

    @property
    def cpu_bound(self) -> bool:
        """Whether this machine, rather than the modelled GPUs, may have set the pace."""
        busiest = max([self.machine_cpu, *self.process_cpu.values()])
        return busiest > _SATURATED or self.worker_lag > _MAX_WORKER_LAG


Results = dict[str, list[Point]]  # by the name of a layout, or by URL


def agents_served(points: list[Point]) -> int:
    return max((point.service.agents for point in points if point.service.served), default=0)


def report(results: Results) -> None:
    if is_modelled(results):
        print(f"\n{MODELLED}.")
    headings = ["Server", "Agents", "Served", "Turns per minute", "Hit rate"]
    headings += ["First token p50, s", "p90, s", "Token gap p99, s"]
    headings += ["Agents left out", "Waits over 10 s"]
    headings += ["Failed turns", "CPU: machine, busiest process, worker's lag"]
    print_table(headings, (point_row(name, p) for name, points in results.items() for p in points))
    print_table(
        ["Server", "Agents served"],
        (
            [label_of(name), ("at least " * points[-1].service.served) + str(agents_served(points))]
            for name, points in results.items()
            if points and name not in (VLLM_LIGHT, VLLM_OVERLOADED)
        ),
    )
    if any(point.cpu_bound for points in results.values() for point in points):
        print("\nA CPU-bound point shows this machine's limit, not the server's. Lower --speed.")


def point_row(name: str, point: Point) -> list[object]:
    service = point.service
    waits = (
        f"{service.long_waits}: median {service.long_wait_p50_s:.0f} s, longest "
        f"{service.long_wait_max_s:.0f} s; {service.still_waiting} not over"
    )
    arrivals = f"; {gap_s:.2f} under arrivals" if (gap_s := point.arrival_gap_p99_s) else ""
    shares = (point.machine_cpu, max(point.process_cpu.values(), default=0), point.worker_lag)
    cpu = ", ".join(f"{share:.0%}" for share in shares)
    return [
        label_of(name),
        service.agents,
        "yes" if service.served else "no",
        service.turns_per_minute,
        f"{service.hit_rate:.0%}",
        service.first_token_p50_s,
        service.first_token_p90_s,
        f"{service.token_gap_p99_s:.2f}{arrivals}",
        service.agents_left_out,
        waits if service.long_waits else 0,
        f"{service.failed_turns}: {'; '.join(point.faults)}" if point.faults else 0,
        f"{cpu}: CPU-BOUND" if point.cpu_bound else cpu,
    ]


def label_of(name: str) -> str:
    return LAYOUTS[name].label if name in LAYOUTS else name


def is_modelled(results: Results) -> bool:
    return bool(results.keys() & LAYOUTS.keys())

"""The sweep's table."""

from dataclasses import dataclass

from app.sizing.service import Service
from loadtest.harness.tables import print_table

_SATURATED = 0.9


@dataclass(frozen=True)
class Point:
    service: Service
    machine_cpu: float  # the share of this machine's cores that was busy
    faults: list[str]


def report(points: list[Point], tokens_per_s: float) -> None:
    headings = ["Agents", "Served", "Turns per minute", "Tokens/s, p50", "Hit rate"]
    headings += ["First token p50, s", "p90, s", "Agents left out", "Failed turns", "CPU here"]
    print_table(headings, (point_row(point, tokens_per_s) for point in points))
    served = [point.service.agents for point in points if point.service.is_served(tokens_per_s)]
    print(f"\nAgents served: {'at least ' * (len(served) == len(points))}{max(served, default=0)}")
    if any(point.machine_cpu > _SATURATED for point in points):
        print("A CPU-bound point shows this machine's limit, not the server's.")


def point_row(point: Point, tokens_per_s: float) -> list[object]:
    service = point.service
    return [
        service.agents,
        "yes" if service.is_served(tokens_per_s) else "no",
        service.turns_per_minute,
        service.tokens_per_s_p50,
        f"{service.hit_rate:.0%}",
        service.first_token_p50_s,
        service.first_token_p90_s,
        service.agents_left_out,
        f"{service.failed_turns}: {'; '.join(point.faults)}" if point.faults else 0,
        f"{point.machine_cpu:.0%}" + ": CPU-BOUND" * (point.machine_cpu > _SATURATED),
    ]

"""What is wrong, and what to do about it, in words."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from app.admission.room import SLOW_FIRST_TOKEN_S
from app.ingress.admin.cluster import Replicas
from app.protocol.overview import Overview

NEARLY_FULL = 0.85
_ADD_AN_ENGINE = "Raise the Engine's max_replicas, and check that the cluster has GPUs for it."
_LOADING = "An Engine is loading, which takes about ten minutes."


class Advice(Struct):
    level: Literal["error", "warning"]
    problem: str
    action: str


def about_stages(replicas: Replicas) -> Iterator[Advice]:
    for stage, states in replicas.items():
        if not states.get("running"):
            action = (
                "One is starting. If it takes long, `serve status` says what it waits for."
                if states.get("starting")
                else "Run `serve status` for the cause, and read that stage's log."
            )
            yield Advice("error", f"No {stage} replica is running.", action)


def about_load(
    overview: Overview, replicas: Replicas, speed: float | None, target: float
) -> Iterator[Advice]:
    engines, counts = overview.engines, overview.counts
    more = _LOADING if replicas.get("Engine", {}).get("starting") else _ADD_AN_ENGINE
    if paused := counts.get("paused"):
        yield Advice("error", f"{_sessions(paused, 'admitted')} paused for lack of cache.", more)
    if waiting := counts.get("waiting"):
        yield Advice("warning", f"The server is full. {_sessions(waiting, 'new')} waiting.", more)
    elif min((e.fullness for e in engines if not e.draining), default=0) >= NEARLY_FULL:
        yield Advice("warning", "The cache is nearly full, so new sessions will soon wait.", more)
    if speed is not None and speed < target:
        problem = f"Agents get {speed:.0f} tokens/s, under the target of {target:g}."
        yield Advice("warning", problem, more)
    for engine in engines:
        if not engine.answering:
            action = "Its sessions move to others. Read its log, and `dmesg` on its node."
            yield Advice("error", f"The Engine {engine.name} does not answer.", action)
        elif engine.draining:
            state = "has been drained" if engine.is_empty else "is draining"
            action = f"To put it back to work, run `kimi-serve drain URL {engine.name} --undo`."
            yield Advice("warning", f"The Engine {engine.name} {state}.", action)
        elif engine.first_token_delay_s > SLOW_FIRST_TOKEN_S:
            problem = (
                f"A first token on {engine.name} has taken {engine.first_token_delay_s:.0f} s."
            )
            action = (
                "In Sessions, look for a low hit rate: such a client changes its prompt's start."
            )
            yield Advice("warning", problem, action)


def about_the_ingress(keys_file_is_broken: bool, store_is_failing: bool) -> Iterator[Advice]:
    if keys_file_is_broken:
        action = "Mend the entry that the Ingress's log names. No new Ingress can start until then."
        yield Advice("error", "The keys file cannot be loaded.", action)
    if store_is_failing:
        action = "The Ingress's log has the cause. Usage is kept in memory meanwhile."
        yield Advice("error", "The store's database is down or full.", action)


def _sessions(count: int, kind: str) -> str:
    return f"1 {kind} session is" if count == 1 else f"{count} {kind} sessions are"

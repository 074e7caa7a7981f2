"""The queue of new sessions: its order, whose place a waiter may take, and its expected wait."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator

from app.admission.room import Room
from app.admission.sessions import BETWEEN_TASKS_S, HOLD_S, Session, State


def in_order(waiting: Iterable[Session], places: Counter[str]) -> list[Session]:
    """By priority; then so that the keys' places become equal; then in order of arrival."""
    places, ranked = places.copy(), []
    for session in sorted(waiting, key=lambda s: (-s.priority, s.queued_at)):
        ranked.append(((-session.priority, places[session.caller], session.queued_at), session))
        places[session.caller] += 1
    return [session for _, session in sorted(ranked, key=lambda pair: pair[0])]


def outranks(waiter: Session, holder: Session, places: Counter[str]) -> bool:
    if waiter.priority != holder.priority:
        return waiter.priority > holder.priority
    return places[holder.caller] > places[waiter.caller] + 1


def sessions_that_yield(
    waiter: Session, room: Room, places: Counter[str], now: float
) -> list[Session]:
    """Sessions between two tasks whose places together make room for it, if there are enough."""
    missing, places, chosen = room.charge(waiter, now) - room.free_for_new(), places.copy(), []
    occupants = room.occupants(now)
    idle = (s for s in occupants if s.state is State.LIVE and s.is_between_tasks(now))
    for holder in sorted(idle, key=lambda s: (s.priority, s.active_at)):
        if outranks(waiter, holder, places):
            chosen.append(holder)
            places[holder.caller] -= 1
            missing -= room.charge(holder, now) - holder.shared_tokens
            if missing <= 0 or len(chosen) == len(occupants):
                return chosen
    return []


def expected_wait_s(
    waiter: Session, position: int, rooms: Iterable[Room], places: Counter[str], now: float
) -> float:
    """Infinite unless enough sessions look as if they had ended. Those ahead of it are taken to
    be of its own size."""
    openings = sorted(wait for room in rooms for wait in _openings(waiter, room, places, now))
    return openings[position - 1] if position <= len(openings) else math.inf


def _openings(waiter: Session, room: Room, places: Counter[str], now: float) -> Iterator[float]:
    """In how many seconds the Engine will have room for one more like the waiter, and the next."""
    endings = []
    for holder in room.occupants(now):
        small, freed = room.sizes.small, room.charge(holder, now) - holder.shared_tokens
        if holder.state is not State.LIVE:
            continue
        is_one_shot = holder.hold_s(small) < HOLD_S
        would_yield = not (holder.running or holder.mid_task) and outranks(waiter, holder, places)
        if would_yield or (is_one_shot and holder.running):
            endings.append((BETWEEN_TASKS_S, freed))
        elif is_one_shot or not holder.is_working(now):
            endings.append((holder.times_out_at(small, now) - now, freed))
    free, needed = room.free_for_new(), room.charge(waiter, now)
    for wait_s, freed in sorted(endings):
        free += freed
        while free >= needed:
            free -= needed
            yield wait_s

"""Choosing a replica: the one that the caller names, or the one that its key hashes to."""

from collections.abc import Collection, Mapping
from hashlib import blake2b

from msgspec import Struct

# A replica is passed over when its open requests exceed LOAD_FACTOR times the mean, plus SLACK.
LOAD_FACTOR, SLACK = 1.25, 4
GANG = "gang"  # the key of a replica's metadata that lists its gang's members


class Route(Struct):
    """The `route` argument of a handle call, shared by all the attempts at one request. The
    caller says in it where the call should go, and the router notes where it went."""

    key: int = 0  # calls with the same key share a replica's caches; 0 asks for the least loaded
    preferred: str = ""  # chosen whenever it exists
    tried: set[str] = set()  # chosen only when no other replica is left
    dead: set[str] = set()  # never chosen: the call waits for another replica

    replica: str = ""  # the latest choice
    gang: frozenset[str] = frozenset()  # it and the replicas that die with it
    untried: int = 0  # how many other replicas were left at that time
    replicas: frozenset[str] = frozenset()  # all that there were


def pick(
    loads: dict[str, int], route: Route, gangs: Mapping[str, Collection[str]] = {}
) -> str | None:
    """`loads` has each replica's open requests, and `gangs` the members of its gang, if it is in
    one. None if every replica is dead."""
    alive = {name: load for name, load in loads.items() if name not in route.dead}
    if not alive:
        return None
    untried = {name: load for name, load in alive.items() if name not in route.tried}
    if route.preferred in alive:
        choice = route.preferred
    elif len(alive) == 1:
        (choice,) = alive
    elif not untried:  # not the one that has just failed
        choice = min(alive, key=lambda name: (name in route.gang, alive[name]))
    elif route.replica or not route.key:  # a retry goes where there is room
        choice = min(untried, key=untried.__getitem__)
    else:
        choice = _by_key(untried, route.key)
    route.tried.add(choice)
    route.replica, route.untried = choice, len(untried.keys() - {choice})
    route.gang, route.replicas = frozenset({choice, *gangs.get(choice, ())}), frozenset(loads)
    return choice


def _by_key(loads: dict[str, int], key: int) -> str:
    """Rendezvous hashing, by which all callers agree without shared state."""
    limit = int(LOAD_FACTOR * sum(loads.values()) / len(loads)) + SLACK

    def order(name: str) -> tuple[int, bytes]:
        draw = blake2b(f"{key}:{name}".encode(), digest_size=8).digest()
        return max(0, loads[name] - limit), draw

    return min(loads, key=order)

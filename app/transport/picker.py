"""Choosing a replica: the one that has the conversation cached, unless it is overloaded."""

from collections import OrderedDict
from collections.abc import Collection, Mapping
from hashlib import blake2b

from msgspec import Struct, field

from app.protocol.messages import Affinity

REMEMBERED_KEYS = 100_000
# A replica is overloaded when its open requests pass LOAD_FACTOR times the mean, plus a slack. The
# slack is larger for a replica that has the conversation cached.
LOAD_FACTOR, SLACK_IF_CACHED, SLACK_IF_NEW = 1.25, 6, 2
GANG = "gang"  # the key of a replica's metadata that lists its gang's members


class Route(Struct):
    """The `route` argument of a handle call, shared by all the attempts at one request. The
    caller says in it where the call should go, and the router notes where it went."""

    affinity: Affinity = field(default_factory=Affinity)
    preferred: str = ""  # chosen whenever it exists
    tried: set[str] = set()  # chosen only when no other replica is left
    dead: set[str] = set()  # never chosen: the call waits for another replica

    replica: str = ""  # the latest choice
    gang: frozenset[str] = frozenset()  # it and the replicas that die with it
    untried: int = 0  # how many other replicas were left at that time


class Picker:
    """Each caller has its own. Rendezvous hashing makes them agree without shared state, and each
    remembers where load made it depart from the hash."""

    def __init__(self) -> None:
        self._homes: OrderedDict[int, str] = OrderedDict()

    def pick(
        self, loads: dict[str, int], route: Route, gangs: Mapping[str, Collection[str]] = {}
    ) -> str | None:
        """`loads` has each replica's open requests, and `gangs` the members of its gang, if it is
        in one. None if every replica is dead."""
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
        elif route.replica or not route.affinity.conversation:  # a retry goes where there is room
            choice = min(untried, key=lambda name: (name != self._home(route), untried[name]))
        else:
            choice = self._by_affinity(untried, route)
        route.tried.add(choice)
        route.replica, route.untried = choice, len(untried.keys() - {choice})
        route.gang = frozenset({choice, *gangs.get(choice, ())})
        self._remember(route.affinity, choice)
        return choice

    def _by_affinity(self, loads: dict[str, int], route: Route) -> str:
        affinity, home = route.affinity, self._home(route)
        fair_share = int(LOAD_FACTOR * sum(loads.values()) / len(loads))

        def order(name: str) -> tuple[int, bool, bytes]:
            cached = name == home or (home is None and affinity.previous_turn)
            excess = loads[name] - fair_share - (SLACK_IF_CACHED if cached else SLACK_IF_NEW)
            draw = blake2b(f"{affinity.conversation}:{name}".encode(), digest_size=8).digest()
            return max(0, excess), name != home, draw

        return min(loads, key=order)

    def _home(self, route: Route) -> str | None:
        affinity = route.affinity
        keys = affinity.previous_turn, affinity.this_turn, affinity.conversation
        return next((self._homes[key] for key in keys if key in self._homes), None)

    def _remember(self, affinity: Affinity, replica: str) -> None:
        for key in filter(None, (affinity.conversation, affinity.this_turn)):
            self._homes[key] = replica
            self._homes.move_to_end(key)
        while len(self._homes) > REMEMBERED_KEYS:
            self._homes.popitem(last=False)

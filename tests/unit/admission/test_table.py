"""The session table under any order of events, and its rules for an Engine that is outgrown."""

from collections import Counter

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from app.admission import table as table_module
from app.admission.directory import MAX_KEYS
from app.admission.residents import Branch, Residents
from app.admission.room import NEW_FILL, SWAP_PERIOD_S
from app.admission.sessions import (
    HOLD_S,
    KEEP_TURN_S,
    MOVES,
    REMEMBER_S,
    WITH_A_PLACE,
    Event,
    State,
)
from app.admission.table import SessionTable
from app.protocol.admission import Arrival, EngineReport, Verdict
from app.protocol.messages import Affinity

CACHE = 1_000_000


class World:
    """The table and the Engines' own records, with nothing in between."""

    def __init__(self, cache=CACHE, **report):
        self.table, self.now, self.engines, self.visits = SessionTable(), 1_000.0, {}, []
        self.cache, self.report, self.turns, self._added = cache, report, Counter(), 0
        self.add_engine()
        self.advance(0)

    def add_engine(self):
        self._added += 1
        name = f"engine-{self._added}"
        self.engines[name] = Residents(name, self.cache)

    def advance(self, seconds):
        self.now += seconds
        for _ in range(2):
            for name, residents in self.engines.items():
                places = self.table.orders(name, 0, self.now).places
                sessions = residents.reports(self.now, everything=places is None)
                report = EngineReport(name, self.cache, sessions=sessions, **self.report)
                self.table.report(report, self.now)
                if places is not None:
                    residents.keep_places(places)
            self.table.tick(self.now)

    def send(self, agent, tokens, caller="key", priority=0, named=True, prefix=0):
        base, turn = (agent + 1) * 10**6, self.turns[agent]
        affinity = Affinity(base, base + turn if turn else 0, base + turn + 1, (-base,) * named)
        decision = self.table.request(Arrival(affinity, caller, priority, tokens, True), self.now)
        if decision.verdict is Verdict.PLACED:
            self.turns[agent] += 1
            chunks = {i if i < prefix // 1_000 else base + i: 1_000 for i in range(tokens // 1_000)}
            residents, branch = self.engines[decision.engine], Branch(affinity, chunks, tokens)
            visit = residents.begin(decision.session, caller, priority, branch, self.now)
            self.visits.append((residents, visit))
        return decision

    def finish(self, mid_task=True):
        while self.visits:
            residents, visit = self.visits.pop()
            residents.end(visit, 0, mid_task, self.now)

    def fill(self, tokens, **options):
        """How many sessions of that size are admitted."""
        for agent in range(1_000):
            if self.send(agent, tokens, **options).verdict is not Verdict.PLACED:
                return agent
            self.advance(0.01)
            self.finish()

    def count(self, state):
        return len(self.table.sessions.by_state[state])


class AnyEvents(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.world = World(cache=300_000, first_token_delay_s=20)
        self.admitted = set()  # the sessions that have run a turn, and have not yielded since
        table = self.world.table

        def place(session, room, now):
            """No admitted session waits behind a new one."""
            assert not (session.state is State.WAITING and self.world.count(State.PAUSED))
            SessionTable._place(table, session, room, now)

        table._place = place

    @rule(
        agents=st.lists(st.integers(0, 11), min_size=1, max_size=5),
        tokens=st.sampled_from([500, 20_000, 70_000, 140_000]),
    )
    def send(self, agents, tokens):
        for agent in agents:
            known = self.world.table.sessions.find([(agent + 1) * 10**6])
            was_admitted = known and known.id in self.admitted
            caller, priority, named = f"key-{agent % 3}", int(agent == 7), agent % 4 > 0
            decision = self.world.send(agent, tokens, caller, priority, named)
            if was_admitted:
                assert decision.verdict in (Verdict.PLACED, Verdict.PAUSED)
            if decision.verdict is Verdict.PLACED:
                self.admitted.add(decision.session)
            self.only_yielding_between_tasks_ends_admission()

    @rule(mid_task=st.booleans())
    def finish(self, mid_task):
        self.world.finish(mid_task)

    @rule(seconds=st.sampled_from([1, 6, 31, 130, 601]))
    def advance(self, seconds):
        self.world.advance(seconds)

    @precondition(lambda self: len(self.world.engines) < 3)
    @rule()
    def add_engine(self):
        self.world.add_engine()

    @precondition(lambda self: self.world.engines)
    @rule()
    def lose_engine(self):
        self.world.table.remove_engine(self.world.engines.popitem()[0], self.world.now)

    @invariant()
    def only_yielding_between_tasks_ends_admission(self):
        sessions = self.world.table.sessions
        for session in sessions.in_state(State.YIELDED):
            assert session.id not in self.admitted or not (session.mid_task or session.running)
            self.admitted.discard(session.id)
        for id in self.admitted:
            assert sessions.by_id[id].state in (State.LIVE, State.PAUSED, State.LAPSED)

    @invariant()
    def each_place_is_on_exactly_one_engine(self):
        table = self.world.table
        placed = [(id, name) for name, room in table.rooms.items() for id in room.sessions]
        holders = table.sessions.in_state(*WITH_A_PLACE)
        assert sorted(placed) == sorted((session.id, session.engine) for session in holders)

    def teardown(self):
        """Once all is quiet, no room is held and nothing is remembered."""
        world = self.world
        world.finish()
        for seconds in (1, HOLD_S + 1, KEEP_TURN_S + 1):
            world.advance(seconds)
        assert not any(room.charged or room.sessions for room in world.table.rooms.values())
        assert not any(residents.placed for residents in world.engines.values())
        world.advance(REMEMBER_S + 1)
        sessions = world.table.sessions
        assert not (sessions.by_id or sessions.by_key or any(sessions.by_caller.values()))


TestAnyEvents = AnyEvents.TestCase
TestAnyEvents.settings = settings(
    max_examples=100,
    stateful_step_count=40,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)


def test_only_being_outranked_or_ended_leads_from_admitted_back_to_the_queue():
    reached, exceptions = {State.LIVE}, (Event.OUTRANKED, Event.END)
    for _ in State:
        for state in reached - {State.FORGOTTEN}:
            reached |= {to for event, to in MOVES[state].items() if event not in exceptions}
    assert reached == {State.LIVE, State.PAUSED, State.LAPSED, State.FORGOTTEN}


def test_no_collection_grows_with_the_number_of_requests(monkeypatch):
    monkeypatch.setattr(table_module, "MAX_REMEMBERED", 50)
    monkeypatch.setattr(table_module, "MAX_WAITING_PER_KEY", 40)
    monkeypatch.setattr("app.admission.residents.MAX_RESIDENTS_WITHOUT_A_PLACE", 30)
    world = World()
    for number in range(1, 400):
        world.send(0, 30_000)
        world.send(number, 1_500, "application", named=False)
        world.send(1_000 + number, CACHE)
        world.finish(mid_task=False)
        world.advance(1)
    sessions, (residents,) = world.table.sessions, world.engines.values()
    assert (world.count(State.LAPSED), world.count(State.WAITING)) == (50, 40)
    assert len(sessions.by_key) < MAX_KEYS + 3 * 92
    assert len(residents.reports(world.now, everything=True)) == 31
    assert world.send(2_000, 20_000, caller="other").verdict is Verdict.PLACED


@pytest.mark.parametrize(
    ("tokens", "options", "report", "sessions"),
    [
        (25_000, {}, {}, int(NEW_FILL * CACHE / 96_000)),  # it will grow to a typical session
        (7_000, {}, {}, int(NEW_FILL * CACHE / 28_000)),
        (160_000, {}, {}, 5),
        (150_000, {"prefix": 140_000}, {}, 48),  # a shared prefix counts once
        (100_000, {}, {"state_tokens": 98_304}, 4),  # K3's recurrent states
    ],
)
def test_a_session_is_charged_for_what_it_will_take(tokens, options, report, sessions):
    assert World(**report).fill(tokens, **options) == sessions


def outgrown(**report):
    world = World(**report)
    agents = range(world.fill(90_000))
    for agent in agents:
        world.send(agent, 260_000 if agent == 4 else 100_000)
    world.finish()
    world.advance(1)
    return world, agents


def test_sessions_that_outgrow_the_cache_go_on_while_the_gpus_keep_up():
    world, _ = outgrown()
    assert world.count(State.PAUSED) == 0


def test_then_the_fewest_are_paused_and_they_take_turns():
    world, agents = outgrown(first_token_delay_s=20)
    (paused,) = world.table.sessions.in_state(State.PAUSED)
    assert paused.tokens == 260_000
    waits, longest = Counter(), Counter()
    for _ in range(120):
        for agent in agents:
            verdict = world.send(agent, 260_000 if agent == 4 else 100_000).verdict
            waits[agent] = waits[agent] + 5 if verdict is Verdict.PAUSED else 0
            longest[agent] = max(longest[agent], waits[agent])
        assert world.send(99, 20_000).verdict is Verdict.QUEUED
        world.finish()
        world.advance(5)
    assert all(0 < wait_s <= 3 * SWAP_PERIOD_S for wait_s in longest.values()), longest


def test_the_queue_takes_priority_first_and_then_evens_out_the_keys():
    world = World()
    world.fill(90_000, caller="busy")
    arrivals = [("busy", 0), ("a", 0), ("a", 0), ("b", 0), ("low", -1), ("busy", 1)]
    for _ in range(2):
        decisions = [world.send(100 + i, 90_000, *arrival) for i, arrival in enumerate(arrivals)]
    assert [decision.position for decision in decisions] == [6, 2, 4, 3, 7, 1]


def test_an_application_of_short_conversations_never_fills_the_server():
    """64 at a time, each of 20 turns in 30 s. In all they have four times the cache."""
    world = World(cache=4_000_000)
    for wave in range(14):
        for turn in range(20):
            for agent in range(64 * wave, 64 * wave + 64):
                decision = world.send(agent, 4_000 + 700 * turn, named=False)
                assert decision.verdict is Verdict.PLACED
            world.finish()
            world.advance(1.5)
    assert world.count(State.LIVE) == 14 * 64


def test_a_short_conversation_that_was_silent_has_its_place_on_a_full_server():
    world, chat = World(cache=4_000_000), 5_000
    for tokens in (10_000, 20_000):
        world.send(chat, tokens, named=False)
        world.finish(mid_task=False)
    world.advance(HOLD_S - 10)
    assert world.fill(100_000) == NEW_FILL * 4_000_000 // 100_000
    assert world.send(chat, 21_000, named=False).verdict is Verdict.PLACED


def test_unnamed_sessions_are_charged_for_growth_once_one_of_their_key_has_grown():
    def admitted_beside(caller):
        world = World(cache=4_000_000)
        world.send(5_000, 100_000, caller, named=False)
        return world.fill(20_000, caller="agents", named=False)

    assert admitted_beside("agents") == 3_500_000 // 80_000
    assert admitted_beside("another key") == 3_500_000 // 20_000

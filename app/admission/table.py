"""The one table of sessions, and the one queue for all Engines. `sessions.py` has its states.

Work that has been admitted is never sent back to the queue. Only a new session waits, and it is
told why. This does no I/O, and each call is given the time.
"""

from collections import Counter

from app.admission import waiting
from app.admission.directory import Directory
from app.admission.room import Room
from app.admission.sessions import MOVES, WITH_A_PLACE, Event, Session, State
from app.admission.sizes import Sizes
from app.protocol.admission import (
    Arrival,
    Decision,
    EngineReport,
    Orders,
    QueuedSession,
    SessionReport,
    Verdict,
)

MAX_WAITING, MAX_WAITING_PER_KEY = 4_000, 1_000
MAX_REMEMBERED = 20_000  # in each of the states LAPSED, YIELDED and ENDED
QUEUE_COPY_LENGTH = 500


class SessionTable:
    def __init__(self) -> None:
        self.sessions = Directory()
        self.rooms: dict[str, Room] = {}
        self.sizes = Sizes()

    def request(self, arrival: Arrival, now: float) -> Decision:
        """A request that is told to wait asks again, for as long as it stays open."""
        for engine in arrival.lost:
            self.suspect(engine)
        session = self.sessions.find(arrival.affinity.keys)
        if session and session.id == arrival.split_from:
            session = None
        if session and session.engine in arrival.lost:
            self._move(session, Event.DISPLACED, now)
        is_one_shot = not arrival.may_call_tools and arrival.prompt_tokens <= self.sizes.one_shot
        if is_one_shot and not (session and session.state is State.LIVE):
            return Decision(Verdict.ONE_SHOT)
        session = session or self._new_session(arrival, now)
        if session is None:
            return Decision(Verdict.QUEUED)
        self._note_request(session, arrival, now)
        if session.state is State.WAITING:
            self._let_small_one_in(session, now)
        if session.state not in WITH_A_PLACE:
            self._give_places(now)
        self._move(session, Event.REQUEST, now)
        return self._decision(session, now)

    def report(self, report: EngineReport, now: float) -> None:
        """Takes what an Engine says of itself. A new owner rebuilds the table from this alone."""
        room = self.rooms.setdefault(report.engine, Room(report))
        room.report, room.is_suspect = report, False
        self.sizes = Sizes.for_cache(min(room.tokens for room in self.rooms.values()))
        for session in room.sessions.values():
            session.running = session.running and session.is_present(now)  # its turn is on its way
        for reported in report.sessions:
            self._note_report(reported, room, now)
        for queued in report.queue:
            self._adopt_queued(queued, now)
        room.measure(now)

    def suspect(self, engine: str) -> None:
        """Gives the Engine no more sessions until it reports again."""
        if room := self.rooms.get(engine):
            room.is_suspect = True

    def remove_engine(self, engine: str, now: float) -> None:
        if room := self.rooms.pop(engine, None):
            for session in room.sessions.values():
                session.running = False
                self._move(session, Event.DISPLACED, now)

    def tick(self, now: float) -> None:
        """Frees places, pauses sessions and moves the queue. Call it about once a second."""
        for state, sessions in self.sessions.by_state.items():
            self._time_out(state, sessions, now)
        self._empty_draining_rooms(now)
        for room in self.rooms.values():
            room.measure(now)
            while session := room.session_to_pause(now):
                room.paused_at = now
                self._move(session, Event.DISPLACED, now)
                room.measure(now)
        self._give_places(now)

    def orders(self, engine: str, owner_started_at: float, now: float) -> Orders:
        orders = Orders(engine, owner_started_at)
        if room := self.rooms.get(engine):
            paused, queue = self.sessions.in_state(State.PAUSED), self.queue(now)
            wanted = sum(room.charge(session, now) for session in paused + queue)
            orders.places = {id for id, s in room.sessions.items() if s.state is State.LIVE}
            orders.demand = (room.charged + wanted / len(self.rooms)) / room.tokens
            orders.is_draining = room.is_draining
            orders.is_closed = room.is_draining and bool(self._successors())
            orders.usage = room.held / room.tokens
            if engine == min(self.rooms):
                unserved = self.sessions.in_state(State.PAUSED, State.RESERVED, State.WAITING)
                orders.waiting, orders.paused = len(queue), len(paused)
                orders.queue = [_queued(s, now) for s in unserved[:QUEUE_COPY_LENGTH]]
        return orders

    def end(self, session_id: int, caller: str | None, now: float) -> list[int] | None:
        """Frees the session's place or turn, and returns its keys. None if it is another key's."""
        session = self.sessions.by_id.get(session_id)
        if session is None or caller not in (None, session.caller):
            return None
        self._move(session, Event.END, now)
        if room := self.rooms.get(session.engine):
            room.measure(now)
        return list(session.keys)

    def drain(self, target: str, is_on: bool) -> list[str]:
        """Marks the Engines that have this name or node, with their gangs. Returns their names."""
        rooms = self.rooms.values()
        chosen = [r for r in rooms if target in (r.name, *r.report.location.nodes)]
        gangs = {room.report.location.gang for room in chosen} - {""}
        chosen = [r for r in rooms if r in chosen or r.report.location.gang in gangs]
        for room in chosen:
            room.is_draining = is_on
        return [room.name for room in chosen]

    def has_place(self, session_id: int) -> bool:
        session = self.sessions.by_id.get(session_id)
        return session is not None and session.state in WITH_A_PLACE

    def _move(self, session: Session, event: Event, now: float) -> None:
        """Every change of state goes through here."""
        state = MOVES[session.state].get(event)
        if state is None:
            return
        if state not in WITH_A_PLACE and (room := self.rooms.get(session.engine)):
            room.sessions.pop(session.id, None)
        if state is State.PAUSED or session.state in (State.YIELDED, State.ENDED):
            session.queued_at = now
        session.moved_at = now
        self.sessions.set_state(session, state)

    def _time_out(self, state: State, sessions: dict[int, Session], now: float) -> None:
        if state in (State.LAPSED, State.YIELDED, State.ENDED):  # many, which time out in order
            while oldest := next(iter(sessions.values()), None):
                if len(sessions) <= MAX_REMEMBERED and now < oldest.times_out_at(0, now):
                    return
                self._move(oldest, Event.TIMEOUT, now)
        for session in list(sessions.values()):
            if now >= session.times_out_at(self.sizes.small, now):
                self._move(session, Event.TIMEOUT, now)

    def _new_session(self, arrival: Arrival, now: float) -> Session | None:
        """None if the queue is full."""
        was_admitted = arrival.resumed or (arrival.admitted and not arrival.split_from)
        waiters = self.sessions.by_caller[State.WAITING]
        is_full = waiters.total() >= MAX_WAITING or waiters[arrival.caller] >= MAX_WAITING_PER_KEY
        if is_full and not was_admitted:
            return None
        id = arrival.affinity.this_turn or 1
        while id in self.sessions.by_id or id == arrival.split_from:
            id += 1
        state = State.PAUSED if was_admitted else State.WAITING
        session = Session(id, arrival.caller, arrival.priority, state, now, now)
        session.named = bool(arrival.affinity.names) and not arrival.split_from
        session.turns = int(was_admitted)
        self.sessions.add(session)
        self.sessions.unlink(arrival.affinity.this_turn)
        return session

    def _note_request(self, session: Session, arrival: Arrival, now: float) -> None:
        self.sessions.link(session, arrival.affinity.keys)
        if session.state not in (State.LIVE, State.PAUSED):
            session.tokens = session.shared_tokens = session.shared_prefix = 0
            session.branches = 1
        session.tokens = max(session.tokens, arrival.prompt_tokens)
        session.peak_tokens = max(session.peak_tokens, session.tokens)
        session.priority, session.mid_task = arrival.priority, True
        session.asked_at = session.active_at = now
        if arrival.resumed:
            self._move(session, Event.WORKED, now)
        self._move(session, Event.REQUEST, now)

    def _note_report(self, reported: SessionReport, room: Room, now: float) -> None:
        session, active_at = self.sessions.by_id.get(reported.session), now - reported.idle_s
        if session is None:
            state = State.LIVE if reported.has_place else State.LAPSED
            session = Session(reported.session, reported.caller, reported.priority, state, now, now)
            session.engine, session.active_at = room.name, active_at
            self.sessions.add(session)
            if reported.has_place:
                room.add(session, now)
        elif session.engine != room.name:
            return  # it has moved, and this is the end of its last turn there
        self.sessions.link(session, reported.keys)
        if reported.running or (reported.mid_task and reported.turns > session.turns > 0):
            self._move(session, Event.WORKED, now)
        if session.state is State.WAITING or (
            session.asked_at > active_at and not reported.running
        ):
            return  # a later request has come to the owner
        session.tokens, session.branches = reported.tokens, reported.branches
        session.peak_tokens = max(session.peak_tokens, reported.tokens)
        session.shared_tokens = reported.shared_tokens
        session.shared_prefix = reported.shared_prefix
        session.turns, session.priority = max(session.turns, reported.turns), reported.priority
        session.running, session.mid_task = reported.running, reported.mid_task
        session.active_at = active_at

    def _adopt_queued(self, queued: QueuedSession, now: float) -> None:
        if queued.session not in self.sessions.by_id:
            state = State.PAUSED if queued.admitted else State.WAITING
            queued_at = now - queued.waited_s
            session = Session(queued.session, queued.caller, queued.priority, state, now, queued_at)
            session.tokens = session.peak_tokens = queued.tokens
            session.turns = int(queued.admitted)
            session.asked_at = session.active_at = now - queued.silent_s
            self.sessions.add(session)
            self.sessions.link(session, queued.keys)

    def _empty_draining_rooms(self, now: float) -> None:
        """A session moves only when another Engine has room for it, so none has to wait. A turn
        that is running ends where it is."""
        successors = self._successors()
        for room in (room for room in self.rooms.values() if room.is_draining):
            for session in sorted(room.sessions.values(), key=lambda s: -s.active_at):
                if choices := [other for other in successors if other.takes_back(session)]:
                    session.running = False
                    self._move(session, Event.DISPLACED, now)
                    self._place(session, min(choices, key=lambda r: r.working / r.tokens), now)

    def _give_places(self, now: float) -> None:
        rooms = self._open_rooms()
        paused = self.sessions.in_state(State.PAUSED)
        for session in sorted(
            paused, key=lambda s: (not s.is_present(now), -s.priority, s.queued_at)
        ):
            if not self._resume(session, rooms, now):
                return
        for session in self.queue(now):
            if not self._reserve(session, rooms, now):
                return

    def _resume(self, session: Session, rooms: list[Room], now: float) -> bool:
        choices = [room for room in rooms if room.takes_back(session)]
        is_swap = not choices and session.is_present(now)
        if is_swap:
            choices = [room for room in rooms if room.may_swap(now)]
        if not choices:
            return False
        room = min(choices, key=lambda r: (r.name != session.engine, r.working / r.tokens))
        if is_swap:
            room.swapped_at = now
        if is_swap or session.queued_at < now:
            session.resumed_at = now
        self._place(session, room, now)
        return True

    def _reserve(self, session: Session, rooms: list[Room], now: float) -> bool:
        rooms = sorted(rooms, key=Room.free_for_new, reverse=True)
        for room in rooms:
            if room.takes_new(session, now):
                self._place(session, room, now)
                return True
        for room in rooms:
            if holders := waiting.sessions_that_yield(session, room, self._places(), now):
                for holder in holders:
                    self._move(holder, Event.OUTRANKED, now)
                room.measure(now)
                self._place(session, room, now)
                return True
        return False

    def _let_small_one_in(self, session: Session, now: float) -> None:
        """A small request that can call a tool, and names no session, is most often a one-shot. It
        passes the queue, into the part of the cache that new sessions leave free."""
        rooms = self._open_rooms()
        if session.named or session.tokens > self.sizes.small or not rooms:
            return
        room = max(rooms, key=Room.free_for_new)
        if room.takes_new(session, now, fill=1.0) and not self.sessions.by_state[State.PAUSED]:
            self._place(session, room, now)

    def _place(self, session: Session, room: Room, now: float) -> None:
        if session.engine != room.name:
            session.shared_tokens = session.shared_prefix = 0
        session.engine = room.name
        self._move(session, Event.ROOM, now)
        room.add(session, now)

    def _decision(self, session: Session, now: float) -> Decision:
        if session.state is State.LIVE:
            session.running = True
            return Decision(Verdict.PLACED, session.id, session.engine, is_new=not session.turns)
        if not (rooms := self._open_rooms()) and session.state is State.WAITING:
            return Decision(Verdict.NO_ENGINE, session.id)
        if session.state is State.PAUSED:
            return Decision(Verdict.PAUSED, session.id)
        position = self.queue(now).index(session) + 1
        decision = Decision(Verdict.QUEUED, session.id, position=position)
        decision.waited_s = now - session.queued_at
        if not self.sessions.by_state[State.PAUSED]:
            wait_s = waiting.expected_wait_s(session, position, rooms, self._places(), now)
            decision.expected_wait_s = wait_s
        return decision

    def queue(self, now: float) -> list[Session]:
        """The new sessions that are expected to retry, in order."""
        expected = [s for s in self.sessions.in_state(State.WAITING) if s.is_expected(now)]
        return waiting.in_order(expected, self._places()) if expected else []

    def _places(self) -> Counter[str]:
        return self.sessions.by_caller[State.LIVE] + self.sessions.by_caller[State.RESERVED]

    def _open_rooms(self) -> list[Room]:
        """A draining Engine serves on while there is no other."""
        return self._successors() or [r for r in self.rooms.values() if not r.is_suspect]

    def _successors(self) -> list[Room]:
        return [r for r in self.rooms.values() if not (r.is_suspect or r.is_draining)]


def _queued(session: Session, now: float) -> QueuedSession:
    return QueuedSession(
        session=session.id,
        caller=session.caller,
        priority=session.priority,
        keys=list(session.keys),
        tokens=session.tokens,
        admitted=session.state is State.PAUSED,
        waited_s=now - session.queued_at,
        silent_s=now - max(session.asked_at, session.active_at),
    )

"""The session table as an operator sees it."""

from collections import deque

from app.admission.room import NEW_FILL, Room
from app.admission.sessions import Session, State
from app.admission.table import SessionTable
from app.protocol.overview import EngineOverview, Overview, Sample, SessionOverview

SAMPLE_PERIOD_S, SAMPLES = 20, 180
_LATEST_KEYS = 6
_REASONS = {
    State.WAITING: "The cache is full of admitted sessions.",
    State.RESERVED: "A place is kept for its next retry.",
    State.PAUSED: "Its Engine was lost or outgrown. It is ahead of every new session.",
}


class Overviews:
    def __init__(self, table: SessionTable) -> None:
        self._table = table
        self._history: deque[Sample] = deque(maxlen=SAMPLES)

    def sample(self, unix_time: float, now: float) -> None:
        at = int(unix_time // SAMPLE_PERIOD_S * SAMPLE_PERIOD_S)
        if not self._history or self._history[-1].at < at:
            counts, rooms = self._counts(now), self._table.rooms.values()
            fullness = sum(map(_fullness, rooms)) / max(1, len(rooms))
            waiting = counts["waiting"] + counts["paused"]
            self._history.append(Sample(at, counts["live"], waiting, fullness))

    def status(self, now: float) -> Overview:
        engines = list(map(_engine, self._table.rooms.values()))
        target = max((r.report.target_tokens_per_s for r in self._table.rooms.values()), default=0)
        return Overview(engines, self._counts(now), [], list(self._history), target)

    def sessions(self, caller: str | None, now: float) -> Overview:
        """Those of one key, or of all. The paused and the waiting come first, in their order."""
        table = self._table
        queue = table.queue(now)
        positions = {session.id: number for number, session in enumerate(queue, 1)}
        others = table.sessions.in_state(State.RESERVED, State.LIVE)
        rows = [
            self._session(session, positions.get(session.id, 0), now)
            for session in (*table.sessions.in_state(State.PAUSED), *queue, *others)
            if caller in (None, session.caller)
        ]
        return Overview(counts=self._counts(now), sessions=rows)

    def _counts(self, now: float) -> dict[str, int]:
        by_state = self._table.sessions.by_state
        return {
            "live": len(by_state[State.LIVE]),
            "paused": len(by_state[State.PAUSED]),
            "waiting": len(self._table.queue(now)) + len(by_state[State.RESERVED]),
        }

    def _session(self, session: Session, position: int, now: float) -> SessionOverview:
        is_live, reason = session.state is State.LIVE, _REASONS.get(session.state, "")
        return SessionOverview(
            id=session.id,
            caller=session.caller,
            state=session.state.name.lower(),
            engine=session.engine if is_live else "",
            tokens=session.tokens,
            running=session.running,
            idle_s=0 if session.running else round(now - session.active_at),
            waited_s=0 if is_live else round(now - session.queued_at),
            position=position,
            reason=reason if is_live or self._table.rooms else "No Engine is running.",
            keys=list(session.keys)[-_LATEST_KEYS:],
        )


def _fullness(room: Room) -> float:
    return round(room.charged / (NEW_FILL * room.tokens), 3)


def _engine(room: Room) -> EngineOverview:
    return EngineOverview(
        name=room.name,
        answering=not room.is_suspect,
        sessions=len(room.sessions),
        cache_tokens=room.tokens,
        held_tokens=room.held,
        fullness=_fullness(room),
        first_token_delay_s=round(room.report.first_token_delay_s, 1),
        nodes=room.report.location.nodes,
        draining=room.is_draining,
        is_empty=room.report.is_closed and not (room.sessions or room.report.open_requests),
    )

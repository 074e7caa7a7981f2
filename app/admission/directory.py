"""The sessions that the owner knows, by id, by state and by the keys in their requests."""

from collections import Counter
from collections.abc import Iterable

from app.admission.sessions import Session, State

MAX_KEYS = 128  # of one session


class Directory:
    def __init__(self) -> None:
        self.by_id: dict[int, Session] = {}
        self.by_key: dict[int, Session] = {}
        # Each in the order in which its sessions entered the state.
        self.by_state: dict[State, dict[int, Session]] = {state: {} for state in State}
        self.by_caller: dict[State, Counter[str]] = {state: Counter() for state in State}

    def in_state(self, *states: State) -> list[Session]:
        return [session for state in states for session in self.by_state[state].values()]

    def find(self, keys: Iterable[int]) -> Session | None:
        return next((self.by_key[key] for key in keys if key in self.by_key), None)

    def add(self, session: Session) -> None:
        self.by_id[session.id] = session
        self._enter_state(session)

    def link(self, session: Session, keys: Iterable[int]) -> None:
        """A key that leads to another session goes on doing so."""
        for key in keys:
            if self.by_key.setdefault(key, session) is session:
                session.keys.pop(key, None)
                session.keys[key] = None
        while len(session.keys) > MAX_KEYS:
            self.unlink(next(iter(session.keys)))

    def unlink(self, key: int) -> None:
        if session := self.by_key.pop(key, None):
            del session.keys[key]

    def set_state(self, session: Session, state: State) -> None:
        del self.by_state[session.state][session.id]
        callers = self.by_caller[session.state]
        if (count := callers.pop(session.caller)) > 1:
            callers[session.caller] = count - 1
        session.state = state
        if state is not State.FORGOTTEN:
            return self._enter_state(session)
        del self.by_id[session.id]
        for key in list(session.keys):
            self.unlink(key)

    def _enter_state(self, session: Session) -> None:
        self.by_state[session.state][session.id] = session
        self.by_caller[session.state][session.caller] += 1

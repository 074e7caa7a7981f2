"""A set of Lark rules and terminals, built on demand.

llguidance's lexer takes the longest match and never backtracks. So wherever two alternatives can
match the same text, both must split it into terminals at the same places.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple


class Ref(NamedTuple):
    """One use of a rule."""

    name: str
    text: str  # as it is written in the grammar

    def repeated(self, min_count: int, max_count: int | None) -> "Ref":
        return Ref(self.name, self.text + repetition(min_count, max_count))

    def given(self, parameter: str) -> "Ref":
        """A use of a parametric rule."""
        return Ref(self.name, f"{self.name}::{parameter}")

    def as_precondition(self) -> "Ref":
        """Matches no text, but removes its alternative if the rule can never be completed."""
        return Ref(self.name, "")


Symbol = Ref | str  # a string is a terminal, a control token, or a final `%if` condition
Symbols = Sequence[Symbol]
Alternatives = Iterable[Symbols]


def literal(text: str) -> str:
    return json.dumps(text)


def repetition(min_count: int, max_count: int | None) -> str:
    return f"{{{min_count},{'' if max_count is None else max_count}}}"


class Rules:
    def __init__(self) -> None:
        self._refs: dict[Hashable, Ref] = {}
        self._pending: list[tuple[str, Callable[[], Alternatives]]] = []
        self._parametric: set[str] = set()
        self._lines: dict[str, str] = {}
        self._terminals: dict[str, str] = {}
        self._count = 0

    def terminal(self, expression: str) -> str:
        """The name of a terminal, which the lexer matches as one regular expression."""
        return self._terminals.setdefault(expression, f"T{len(self._terminals)}")

    def rule(
        self, key: Hashable, build: Callable[[], Alternatives], *, parametric: bool = False
    ) -> Ref:
        """The rule for `key`. `build` runs later, so rules may refer to each other freely."""
        if key not in self._refs:
            self._count += 1
            name = f"r{self._count}"
            self._refs[key] = Ref(name, name)
            self._pending.append((name, build))
            if parametric:
                self._parametric.add(name)
        return self._refs[key]

    def sequence(self, *symbols: Symbol) -> Ref:
        return self.rule(symbols, lambda: [symbols])

    def build_pending(self, root: Ref, spend: Callable[[int], None]) -> bool:
        """Builds the pending rules, and returns whether any text matches `root`.

        Alternatives that can never be completed are removed, so that a model cannot enter one.
        """
        built: dict[str, list[Symbols]] = {}
        try:
            while self._pending:
                name, build = self._pending.pop()
                built[name] = list(build())
                spend(1 + len(built[name]) // 4)
        except BaseException:
            self._pending.clear()
            self._refs = {key: ref for key, ref in self._refs.items() if ref.name in self._lines}
            raise
        for name, alternatives in self._completable(built).items():
            head = f"{name}::_" if name in self._parametric else name
            self._lines[name] = f"{head}: {' | '.join(map(_written, alternatives))}"
        return root.name in self._lines

    def _completable(self, rules: dict[str, list[Symbols]]) -> dict[str, list[Symbols]]:
        completable: dict[str, list[Symbols]] = defaultdict(list)
        waiting: dict[str, list[tuple[str, Symbols, set[str]]]] = defaultdict(list)
        ready: list[tuple[str, Symbols]] = []
        for name, alternatives in rules.items():
            for symbols in alternatives:
                needs = {
                    s.name for s in symbols if isinstance(s, Ref) and s.name not in self._lines
                }
                for need in needs:
                    waiting[need].append((name, symbols, needs))
                if not needs:
                    ready.append((name, symbols))
        while ready:
            name, symbols = ready.pop()
            completable[name].append(symbols)
            for user, user_symbols, needs in waiting.pop(name, ()):
                needs.discard(name)
                if not needs:
                    ready.append((user, user_symbols))
        return completable

    def lark(self, root: Ref) -> str:
        # Without `no_forcing`, llguidance would allow only one tokenization of a fixed text.
        header = ['%llguidance {"no_forcing": true}', f"start: {root.text}"]
        terminals = (f"{name}: {expression}" for expression, name in self._terminals.items())
        return "\n".join([*header, *self._lines.values(), *terminals, ""])


def _written(symbols: Symbols) -> str:
    return " ".join(s.text if isinstance(s, Ref) else s for s in symbols).strip() or '""'

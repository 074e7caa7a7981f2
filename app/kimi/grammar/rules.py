"""A set of EBNF rules, built on demand."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence


class Ref(str):
    """A rule's name. Any other symbol is a terminal, already written in EBNF."""

    __slots__ = ()


Symbols = Sequence[str]
Alternatives = Iterable[Symbols]


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Rules:
    def __init__(self) -> None:
        self._names: dict[Hashable, Ref] = {}
        self._pending: list[tuple[Ref, Callable[[], Alternatives], str, str]] = []
        self._lines: dict[str, str] = {}
        self._count = 0

    def rule(
        self, key: Hashable, build: Callable[[], Alternatives], option: str = "", then: str = ""
    ) -> Ref:
        """The rule for `key`. It is built later, so rules may refer to each other freely.

        `then` says what must follow the rule. It changes no result, but lets xgrammar decide
        most tokens when it compiles, and not at every step.
        """
        if key not in self._names:
            self._count += 1
            self._names[key] = name = Ref(f"r{self._count}")
            self._pending.append((name, build, option and f"[{option}]", then and f" (={then})"))
        return self._names[key]

    def settle(self, root: Ref, spend: Callable[[int], None]) -> bool:
        """Builds what is pending, and tells whether any text matches `root`.

        Alternatives that can never be completed are removed, so a model cannot enter one.
        """
        built: dict[str, tuple[list[Symbols], str, str]] = {}
        try:
            while self._pending:
                name, build, option, then = self._pending.pop()
                built[name] = list(build()), option, then
                spend(1 + len(built[name][0]) // 4)
            alive = self._completable({name: entry[0] for name, entry in built.items()})
            for rule, symbol_lists in alive.items():
                body = " | ".join(" ".join(symbols) or '""' for symbols in symbol_lists)
                self._lines[rule] = f"{rule}{built[rule][1]} ::= {body}{built[rule][2]}"
        except BaseException:
            self._pending.clear()
            self._names = {key: name for key, name in self._names.items() if name in self._lines}
            raise
        return root in self._lines

    def _completable(self, rules: dict[str, list[Symbols]]) -> dict[str, list[Symbols]]:
        alive: dict[str, list[Symbols]] = defaultdict(list)
        waiting: dict[str, list[tuple[str, Symbols, set[str]]]] = defaultdict(list)
        ready: list[tuple[str, Symbols]] = []
        for name, alternatives in rules.items():
            for symbols in alternatives:
                needs: set[str] = {s for s in symbols if type(s) is Ref and s not in self._lines}
                for need in needs:
                    waiting[need].append((name, symbols, needs))
                if not needs:
                    ready.append((name, symbols))
        while ready:
            name, symbols = ready.pop()
            alive[name].append(symbols)
            for user, user_symbols, needs in waiting.pop(name, ()):
                needs.discard(name)
                if not needs:
                    ready.append((user, user_symbols))
        return alive

    def ebnf(self, root: Ref) -> str:
        return "\n".join([f"root ::= {root}", *self._lines.values(), ""])

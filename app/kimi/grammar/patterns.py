"""Rules for the strings that fit a pattern and a length together."""

from collections.abc import Iterator
from functools import partial

from app.kimi.grammar.automaton import ANYTHING, END, Automaton, Unsupported
from app.kimi.grammar.rules import Ref, Symbols
from app.kimi.grammar.strings import COUNTED_MAX, LAST, Ranges, Strings

MAX_COST = 1_500
WIDE_COST = 20  # a state that takes most characters costs as much as so many narrow ones
_LONGEST_ESCAPE = 12  # a surrogate pair
State = tuple[int, int, int | None]  # a node, and the least and the most characters still to come


def pattern_rule(strings: Strings, automaton: Automaton, least: int, most: int | None) -> Ref:
    least = least if least > automaton.shortest else 0
    if most is not None and most >= automaton.longest:
        most = None
    # The matcher's counter needs no states, but cannot steer toward a match as room runs out.
    if (
        most is not None
        and most > max(COUNTED_MAX, least)
        and automaton.may_always_end_after(min(most // _LONGEST_ESCAPE, 64))
    ):
        start: State = automaton.start, least, None
        _check_cost(automaton, start)
        body = partial(_rule, automaton=automaton, state=start)
        key = "pattern", automaton.pattern, start, most
        return strings.rule(key, lambda: [strings.capped(body, most)])
    _check_cost(automaton, start := (automaton.start, least, most))
    return _rule(strings, automaton, start)


def _moves(automaton: Automaton, state: State) -> Iterator[tuple[Ranges | None, State]]:
    node, least, most = state
    for ranges, to in automaton.edges[node] if node != ANYTHING else ():
        if ranges is None:
            yield None, (to, least, most)
        elif most != 0:
            yield ranges, (to, max(0, least - 1), most and most - 1)


def _check_cost(automaton: Automaton, start: State) -> None:
    found, todo, cost = {start}, [start], 0
    while todo:
        state = todo.pop()
        cost += {ANYTHING: WIDE_COST, END: 0}.get(state[0], 1)
        for ranges, after in _moves(automaton, state):
            cost += WIDE_COST if ranges and ranges[-1][1] == LAST else 0
            if after not in found:
                found.add(after)
                todo.append(after)
        if cost > MAX_COST:
            raise Unsupported


def _rule(strings: Strings, automaton: Automaton, state: State) -> Ref:
    node, least, most = state
    if node == END:
        return strings.sized(min(least, 1), 0)  # one dead rule for every string that is too short
    if node == ANYTHING:
        return strings.sized(least, most)

    def build() -> Iterator[Symbols]:
        for ranges, after in _moves(automaton, state):
            rest = _rule(strings, automaton, after)
            yield from [[rest]] if ranges is None else strings.char(ranges, rest)

    return strings.rule(("pattern", automaton.pattern, state), build)

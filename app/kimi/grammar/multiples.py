"""A terminal for `multipleOf`, which follows a number's remainder digit by digit.

llguidance's own will not do: it has no negative multiples, and 0.5 is not one of 0.25.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import cache

from app.kimi.grammar.patterns import NoMatch, Unsupported
from app.kimi.grammar.rules import Rules
from app.schema.normalize import Bound

MAX_DIGITS = 20  # on each side of the point
MAX_REMAINDERS = 4_000  # over all places. Each takes a terminal


def multiples_terminal(
    rules: Rules,
    step: Fraction,
    low: Bound | None,
    high: Bound | None,
    spend: Callable[[int], None],
) -> str:
    """Matches more than JSON's numbers, and ignores the bounds, so intersect it with a range."""
    first, last = _multiple_inside(low, step, 1), _multiple_inside(high, step, -1)
    if first > last:
        raise NoMatch
    places = next((n for n in range(MAX_DIGITS) if (step * 10**n).denominator == 1), None)
    if places is None or max(first, -last) >= 10**MAX_DIGITS:
        raise Unsupported
    modulus, widths = int(step * 10**places), range(places + 1, places + MAX_DIGITS + 1)

    @cache
    def rest(left: int, remainder: int) -> str | None:
        """The last `left` digits of the number times 10**places, given the others' remainder."""
        if rest.cache_info().misses > MAX_REMAINDERS:
            raise Unsupported
        point = r"\." if left == places else ""
        options = [f"/({point}0+)?/"] if left <= places and not remainder else []
        digits: dict[str, str] = {}
        for digit in range(10 if left else 0):
            after = (remainder + digit * 10 ** (left - 1)) % modulus
            can_reach_zero = -after % modulus < 10 ** (left - 1)
            if can_reach_zero and (terminal := rest(left - 1, after)):
                digits[terminal] = digits.get(terminal, "") + str(digit)
        options += [f"/{point}[{group}]/ {terminal}" for terminal, group in digits.items()]
        return rules.terminal(" | ".join(options)) if options else None

    magnitudes = " | ".join(filter(None, (rest(width, 0) for width in widths)))
    spend(rest.cache_info().currsize // 4)
    return rules.terminal(f'"-"? ({magnitudes})')


def _multiple_inside(bound: Bound | None, step: Fraction, direction: int) -> Fraction | float:
    """The nearest multiple above a lower bound, or with a `direction` of -1 below an upper one."""
    if bound is None:
        return -direction * math.inf
    steps = direction * Fraction(bound.value) / step
    return direction * step * (math.floor(steps) + 1 if bound.exclusive else math.ceil(steps))

"""The replay worker's draft tokens. It knows the script, so it decides which are right."""

from dataclasses import dataclass, field
from random import Random

from app.standin.replay.script import Script


@dataclass(slots=True)
class Proposal:
    tokens: list[int] = field(default_factory=list)
    right_in_first_step: int = 0  # all that may be accepted when steps are not fused


class Drafter:
    def __init__(self, acceptance: float, fused_steps: int, control_tokens: list[int]) -> None:
        self._acceptance, self._fused_steps = acceptance, fused_steps
        self._control_tokens = control_tokens
        self._rng = Random(0)

    def propose(self, script: Script, drafts: int) -> Proposal:
        """`drafts` is the number in each modelled step. Fused steps become one run of right
        tokens, as long as those steps would have written together."""
        accepted = [self._accepted(drafts) for _ in range(self._fused_steps)]
        right = sum(accepted) + self._fused_steps - 1
        if self._fused_steps > 1:
            return Proposal(script.upcoming(right), accepted[0])
        tokens = script.upcoming(drafts)
        if right < len(tokens):
            tokens[right] = self._other_than(tokens[right])
        return Proposal(tokens, right)

    def _accepted(self, drafts: int) -> int:
        count = 0
        while count < drafts and self._rng.random() < self._acceptance:
            count += 1
        return count

    def _other_than(self, token: int) -> int:
        """Half of the wrong drafts are control tokens, which test a grammar's rollback most."""
        wrong = self._rng.choice(self._control_tokens) if self._rng.random() < 0.5 else token
        return token ^ 1 if wrong == token else wrong

"""Times prefill and decode, and sets them beside the step-time model's predictions."""

from dataclasses import dataclass, replace
from random import Random
from statistics import median

from app.cli.client.apis import Question, user
from app.cli.verify import inputs
from app.cli.verify.examiner import Examiner
from app.sizing.step_time import StepTime

OUTPUT_TOKENS = 256
SLOW_SHARE = 0.5


@dataclass(frozen=True)
class Speed:
    """Tokens per second of one request. Zero stands for a speed that is not known."""

    phase: str
    prompt_tokens: int
    streams: int
    measured: float
    predicted: float

    def line(self) -> str:
        """Slowness is no failure: the prediction is a model, and other traffic slows a request."""
        line = f"{self.phase.capitalize() + ':':<8} "
        line += f"{self.measured:,.0f} tokens/s" if self.measured else "not measured"
        if self.measured and self.predicted:
            line += f", {self.measured / self.predicted:.0%} of the predicted {self.predicted:,.0f}"
        line += f", at {self.prompt_tokens:,} tokens"
        if self.streams > 1:
            line += f" in each of {self.streams} streams"
        if 0 < self.measured < SLOW_SHARE * self.predicted:
            line += ": slow, unless the server is busy"
        return line


def measure_speeds(
    examiner: Examiner, model: StepTime | None, tokens: int, batch: int, session: str
) -> list[Speed]:
    """One cold prompt alone, and then, if `batch` is over 1, that many streams of it at once."""
    text = "\n".join([*inputs.filler(tokens, Random()), "Now write 500 words on code review."])
    question = Question([user(text)], max_tokens=OUTPUT_TOKENS, session=session)
    alone = examiner.timed(question)
    tokens, cached = alone.turn.prompt_tokens, alone.turn.cached_tokens
    predicted = (tokens - cached) / model.prefill_seconds(tokens, cached) if model else 0
    speeds = [Speed("prefill", tokens, 1, (tokens - cached) / alone.first_token_s, predicted)]
    turns_by_streams = {1: [alone]}
    if batch > 1:
        longer = replace(question, max_tokens=2 * OUTPUT_TOKENS)  # so that they mostly overlap
        turns_by_streams[batch] = examiner.at_once(examiner.timed, [longer] * batch)
    for streams, turns in turns_by_streams.items():
        predicted = 1 / model.decode_seconds(streams, tokens) if model else 0
        measured = median(turn.tokens_per_s for turn in turns)
        speeds.append(Speed("decode", tokens, streams, measured, predicted))
    return speeds

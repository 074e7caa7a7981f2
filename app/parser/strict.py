"""Checking a reply's strict calls and answers, and what happens when one is invalid."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from app.parser.holdback import Holdback, Value
from app.parser.reply import Reply
from app.protocol.errors import ApiError
from app.protocol.grammar import ANSWER
from app.protocol.messages import Generation, Job
from app.schema.strict import InvalidSchema, violation
from app.util.children import ChildFailed

MAX_RESAMPLES = 3  # for one choice
CHECK_CPU_SECONDS = 2.0
MIN_RESAMPLING_TEMPERATURE = 0.6  # a greedy model would write the same value again


class StrictValues:
    def __init__(self, job: Job, reply: Reply) -> None:
        self._job, self._reply = job, reply
        grammar = job.generation.grammar
        # What the grammar guarantees may stream. A whole reply loses nothing by waiting.
        self._streamed = grammar.guaranteed if grammar and job.reply.stream else ()
        self._resamples: Counter[int] = Counter()
        self.rejected_calls = 0

    def holdback(self, choice: int, released: Sequence[int]) -> Holdback:
        parser = self._reply.new_parser(choice)
        return Holdback(parser, self._job.reply.strict, self._streamed, released)

    async def accepts(self, choice: int, value: Value) -> bool:
        """False if the value is to be sampled again. Raises `ApiError` if it cannot be."""
        subject = "the answer" if value.name == ANSWER else f"the call to {value.name[:128]!r}"
        try:
            problem = await self._violation(value)
        except InvalidSchema as error:  # the Renderer refuses these, unless it builds no grammar
            raise ApiError(400, f"The strict schema of {subject} is not valid: {error}") from None
        except ChildFailed as error:
            status = 422 if error.by_its_input else 503
            raise ApiError(status, f"The check of {subject} against its schema {error}.") from None
        if problem is None:
            return True
        attempts = self._resamples[choice] + 1
        if value.name in self._streamed or attempts > MAX_RESAMPLES:
            raise ApiError(
                422,
                f"The model did not fit {subject} to its strict schema (attempts: {attempts}): "
                f"{problem}. Describe that rule in the schema, or loosen it.",
            )
        self._resamples[choice] += 1
        self.rejected_calls += value.name != ANSWER
        return False

    def varied(self, generation: Generation) -> Generation:
        """Sampled so that it does not repeat a rejected value."""
        if not self._resamples:
            return generation
        temperature = max(generation.sampling.temperature or 0, MIN_RESAMPLING_TEMPERATURE)
        choices = [
            replace(choice, seed=(choice.seed + (self._resamples[choice.index] << 32)) % 2**63)
            if choice.seed is not None
            else choice
            for choice in generation.choices
        ]
        sampling = replace(generation.sampling, temperature=temperature)
        return replace(generation, sampling=sampling, choices=choices)

    async def _violation(self, value: Value) -> str | None:
        spec, shared = self._job.reply, self._reply.shared
        schemas = shared.toolset(spec.answer if value.name == ANSWER else spec.tools)
        caller, schema = self._job.context.caller.name, schemas.schema(value.name)
        return await shared.validators.run(caller, CHECK_CPU_SECONDS, violation, schema, value.text)

"""One request in the Parser: an Engine's items in, the Ingress's items out."""

import asyncio
import time
from array import array

from msgspec.structs import replace

from app.parser import journal
from app.parser.holdback import Holdback
from app.parser.reply import Reply
from app.parser.strict import StrictValues
from app.protocol.messages import Generation, Job
from app.protocol.progress import Wait
from app.protocol.stream import (
    Admitted,
    ChoiceEnded,
    Completed,
    FirstToken,
    JournalEvent,
    Outcome,
    ReplyChunk,
    Step,
    ToParser,
    Waiting,
)
from app.transport.inbox import Stream
from app.transport.outbox import Sender

# The server's repetition guard ends no call before this length: a file may be all the same row.
SPARED_CALL_TOKENS = 48_000


class Relay:
    """It outlives any one Engine, and keeps the tokens from which the next one resumes."""

    def __init__(self, job: Job, reply: Reply, ingress: Sender, earlier: bytes) -> None:
        """`earlier` is the journal of a lost Parser, whose output the Ingress already has."""
        self._job, self._reply, self._ingress = job, reply, ingress
        self._generated = [array("i") for _ in job.generation.choices]
        self.admitted = self._prefilled = self._waited = self._opened = False
        self.admissions = 0  # how many Engines have begun the request, in this Parser
        self._arrived, self._admission_wait_s = time.monotonic(), 0.0
        for event in journal.events(earlier):
            self._apply(event)
        self._strict = StrictValues(job, reply)
        self._holdbacks: dict[int, Holdback] = {}
        for choice in reply.unfinished if job.reply.strict else ():
            self._drop_unreleased(choice)

    @property
    def generated_tokens(self) -> int:
        return sum(map(len, self._generated))

    @property
    def is_done(self) -> bool:
        return not self._reply.unfinished

    def remaining(self) -> Generation:
        """For the next attempt: the choices that are unfinished, each with its tokens so far."""
        for index, holdback in self._holdbacks.items():
            if holdback.unchecked:  # it was rejected, or its check ended with the last attempt
                self._drop_unreleased(index)
        generation = self._job.generation
        choices = [
            replace(choice, generated=self._tokens_so_far(choice.index))
            for choice in generation.choices
            if choice.index in self._reply.unfinished
        ]
        return self._strict.varied(replace(generation, choices=choices))

    def note_waiting(self, open_reply: bool) -> None:
        """With `open_reply` the client gets its 200, after which it can be sent keep-alives."""
        if self.admitted:
            return
        if not self._waited:
            self._waited = True
            self._ingress.send(Waiting(self._ingress.stream))
        if open_reply and not self._opened:
            self._forward(Waiting(0))

    def receive(self, item: ToParser, engine: Stream[ToParser]) -> None:
        if type(item) is Step:
            if item.choice in self._reply.unfinished:  # a stop string ends it before vLLM does
                self._step(item, engine)
        # An Engine that resumes the request repeats these two, which are passed on only once.
        elif type(item) is Admitted:
            self.admissions += 1
            if not self.admitted:
                self._admission_wait_s = time.monotonic() - self._arrived if self._waited else 0.0
                self._ingress.send(replace(item, stream=self._ingress.stream))
                self._forward(item)
        elif type(item) is FirstToken and not self._prefilled:
            waits = {Wait.ADMISSION: self._admission_wait_s, **item.waits}
            self._ingress.send(FirstToken(self._ingress.stream, item.cached_tokens, waits))
            self._forward(item)

    def _step(self, step: Step, engine: Stream[ToParser]) -> None:
        choice, holdback = step.choice, self._holdbacks.get(step.choice)
        if step.finish == "repetition" and self._job.reply.spares_repetitive_calls:
            self._step(replace(step, finish=None), engine)
            parser = holdback.parser if holdback else self._reply.parsers[choice]
            if parser.done:
                return
            if 0 < parser.call_tokens < SPARED_CALL_TOKENS:
                return self._start_again(engine)  # vLLM counts only one attempt's repeats
            step = Step(step.stream, choice, [], step.finish)
        if holdback is None:
            return self._deliver(step, engine)
        holdback.push(step)
        if not holdback.unchecked:
            self._release(choice, engine)

    def _release(self, choice: int, engine: Stream[ToParser]) -> None:
        holdback = self._holdbacks[choice]
        if step := holdback.release():
            self._deliver(step, engine)
        if holdback.unchecked:
            check = asyncio.create_task(self._check(choice, engine))
            engine.ended.add_done_callback(lambda _: check.cancel())

    async def _check(self, choice: int, engine: Stream[ToParser]) -> None:
        unchecked = self._holdbacks[choice].unchecked
        try:
            while unchecked:
                if not await self._strict.accepts(choice, unchecked[0]):
                    return self._start_again(engine)
                if engine.ended.done():
                    return
                unchecked.popleft()
            self._release(choice, engine)
        except Exception as error:
            engine.fail(error)

    def _drop_unreleased(self, choice: int) -> None:
        self._holdbacks[choice] = self._strict.holdback(choice, self._generated[choice])

    def _tokens_so_far(self, choice: int) -> list[int]:
        holdback = self._holdbacks.get(choice)
        return self._generated[choice].tolist() + (holdback.tokens if holdback else [])

    def _start_again(self, engine: Stream[ToParser]) -> None:
        """Ends this attempt. The next goes to the same Engine, which has its prefix cached."""
        for choice in self._reply.unfinished:
            engine.send(ChoiceEnded(engine.address.stream, choice, called_tool=True))
        engine.end(Outcome.DONE)

    def _deliver(self, step: Step, engine: Stream[ToParser]) -> None:
        self._forward(step)
        if step.choice not in self._reply.unfinished:
            self._end_choice(step.choice, engine)

    def _forward(self, event: JournalEvent) -> None:
        data, usage, ingress = self._apply(event), self._reply.usage, self._ingress
        ingress.send(
            ReplyChunk(
                stream=ingress.stream,
                data=data,
                entry=journal.entry(event),
                completion_tokens=usage.completion,
                reasoning_tokens=usage.reasoning,
            )
        )

    def _apply(self, event: JournalEvent) -> bytes:
        if isinstance(event, Step):
            self._generated[event.choice].extend(event.tokens)
            return self._reply.feed(event)
        if isinstance(event, Waiting):
            return self._open(self._job.generation.prompt_tokens)
        if isinstance(event, Admitted):
            self.admitted = True
            return self._open(event.prompt_tokens)
        self._prefilled = True
        self._reply.note_cached(event.cached_tokens)
        return b""

    def _open(self, prompt_tokens: int) -> bytes:
        if self._opened:
            self._reply.usage.prompt = prompt_tokens - self._job.reply.uncounted_tokens
            return b""
        self._opened = True
        return self._reply.open(prompt_tokens)

    def _end_choice(self, choice: int, engine: Stream[ToParser]) -> None:
        reply, ingress = self._reply, self._ingress
        engine.send(ChoiceEnded(engine.address.stream, choice, reply.called_tool(choice)))
        if not reply.unfinished:
            calls = [("resampled", "schema")] * self._strict.rejected_calls + reply.calls()
            ingress.send(Completed(ingress.stream, reply.usage, calls, reply.finishes))
            engine.end(Outcome.DONE)

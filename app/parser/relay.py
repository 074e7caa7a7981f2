"""One request in the Parser: an Engine's items in, the Ingress's items out."""

import time
from array import array

from msgspec.structs import replace

from app.parser import journal
from app.parser.reply import Reply
from app.protocol.messages import Generation, Job
from app.protocol.progress import Wait
from app.protocol.stream import (
    Admitted,
    ChoiceEnded,
    Completed,
    FirstToken,
    JournalEvent,
    Outcome,
    Piece,
    Step,
    ToParser,
    Waiting,
)
from app.transport.inbox import Stream
from app.transport.outbox import Sender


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

    @property
    def generated_tokens(self) -> int:
        return sum(map(len, self._generated))

    @property
    def is_done(self) -> bool:
        return not self._reply.unfinished

    def remaining(self) -> Generation:
        """The choices that are unfinished, each with its tokens so far."""
        generation = self._job.generation
        choices = [
            replace(choice, generated=self._generated[choice.index].tolist())
            for choice in generation.choices
            if choice.index in self._reply.unfinished
        ]
        return replace(generation, choices=choices)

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
                self._forward(item)
                if item.choice not in self._reply.unfinished:
                    self._end_choice(item.choice, engine)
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

    def _forward(self, event: JournalEvent) -> None:
        data, usage, ingress = self._apply(event), self._reply.usage, self._ingress
        ingress.send(
            Piece(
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
            ingress.send(Completed(ingress.stream, reply.usage, reply.calls(), reply.finishes))
            engine.end(Outcome.DONE)

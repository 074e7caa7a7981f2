"""An Engine's steps to the bytes of a reply. The Parser's work, without Ray."""

import json

from app.api.registry import APIS
from app.config.settings import Settings
from app.kimi.formats import State
from app.kimi.output.calls import CallIds
from app.kimi.output.parser import TurnParser
from app.kimi.output.toolset import Toolset
from app.kimi.vocabulary import load_vocabulary
from app.protocol.events import Event, Kind, Logprob, Usage
from app.protocol.reply_spec import ReplySpec
from app.protocol.stream import Step
from app.util.cache import Cache

MAX_EVENT_CHARS = 8_192  # at six bytes a character, an SSE line stays under 64 KiB


class ReplyResources:
    """What the replies of one Parser share."""

    def __init__(self, settings: Settings) -> None:
        self.format = settings.model_family.format
        self.vocabulary = load_vocabulary(settings.vocabulary_source, settings.model_family)
        self._budget = settings.limits.schema_expansion
        self._toolsets: Cache[bytes, Toolset] = Cache(64 << 20)

    def toolset(self, source: bytes) -> Toolset:
        tools = self._toolsets.get(source)
        if tools is None:
            tools = Toolset(json.loads(source), self._budget)
            self._toolsets.put(source, tools, 40 * len(source))  # once parsed and expanded
        return tools


class Reply:
    """The same steps always give the same bytes, which is what lets another Parser take over."""

    def __init__(self, shared: ReplyResources, spec: ReplySpec) -> None:
        api, format = APIS[spec.api], shared.format
        self._spec, self._pieces = spec, shared.vocabulary.pieces
        self.usage = Usage()
        self._writer = api.writer(spec, self.usage)
        tools = shared.toolset(spec.tools)
        opaque = not (api.native_call_ids and State.CALL_ID in format.regular)
        self.parsers = [
            TurnParser(
                format,
                shared.vocabulary,
                spec.start,
                tools,
                CallIds(spec.history_ids, f"{spec.id}:{choice}", opaque),
                spec.max_calls,
                spec.stop,
            )
            for choice in range(spec.n)
        ]
        self.unfinished = set(range(spec.n))
        self.finishes: list[str] = []  # how each choice ended
        self._counted = [(0, 0)] * spec.n  # each choice's tokens in `usage`: all, and reasoning

    def open(self, prompt_tokens: int) -> bytes:
        self.usage.prompt = prompt_tokens - self._spec.uncounted_tokens
        return self._writer.open()

    def note_cached(self, cached_tokens: int) -> None:
        self.usage.cached = min(cached_tokens, self.usage.prompt)

    def feed(self, step: Step) -> bytes:
        choice, parser = step.choice, self.parsers[step.choice]
        before = parser.tokens
        data = self._write(choice, parser.feed(step.tokens))
        if step.logprobs:
            rows = step.logprobs[: parser.tokens - before]
            data += self._writer.logprobs(choice, self._logprobs(rows))
        self._count(choice)
        if parser.done or step.finish:
            data += self._finish(step)
        return data

    def called_tool(self, choice: int) -> bool:
        return bool(self.parsers[choice].outcomes)

    def calls(self) -> list[tuple[str, str]]:
        """Each tool call's outcome, and the reason for it."""
        return [outcome for parser in self.parsers for outcome in parser.outcomes]

    def _count(self, choice: int) -> None:
        parser, (tokens, reasoning) = self.parsers[choice], self._counted[choice]
        self.usage.completion += parser.tokens - tokens
        self.usage.reasoning += parser.reasoning_tokens - reasoning
        self._counted[choice] = parser.tokens, parser.reasoning_tokens

    def _finish(self, step: Step) -> bytes:
        choice = step.choice
        events, finish = self.parsers[choice].finish(cut=step.finish in ("length", "repetition"))
        self._count(choice)
        self.unfinished.remove(choice)
        self.finishes.append("repetition" if step.finish == "repetition" else finish.reason)
        data = self._write(choice, events) + self._writer.finish(choice, finish)
        return data if self.unfinished else data + self._writer.close()

    def _write(self, choice: int, events: list[Event]) -> bytes:
        write = self._writer.event
        if len(events) == 1 and len(events[0].text) <= MAX_EVENT_CHARS:
            return write(choice, events[0])
        return b"".join(write(choice, part) for event in events for part in _split(event))

    def _logprobs(self, rows: list[tuple[list[int], list[float]]]) -> list[Logprob]:
        def entries(ids: list[int], values: list[float]) -> list[Logprob]:
            pieces = (self._pieces[i] if i < len(self._pieces) else None for i in ids)
            return [
                Logprob(piece or b"", value) for piece, value in zip(pieces, values, strict=True)
            ]

        worded = (entries(*row) for row in rows)
        return [Logprob(own.token, own.value, top) for own, *top in worded if own.token]


def _split(event: Event) -> list[Event]:
    if event.kind is Kind.CALL:
        return [event]
    starts = range(0, len(event.text), MAX_EVENT_CHARS)
    return [Event(event.kind, event.text[start : start + MAX_EVENT_CHARS]) for start in starts]


def reply_offline(
    shared: ReplyResources, spec: ReplySpec, prompt_tokens: int, ids: list[int], step: int | None
) -> bytes:
    """The reply to ids that are all at hand. Without a stop token, they were cut short."""
    reply = Reply(shared, spec)
    step = step or len(ids) or 1
    steps = [Step(0, 0, ids[start : start + step]) for start in range(0, len(ids), step)]
    steps.append(Step(0, 0, [], finish="length"))
    opening = reply.open(prompt_tokens)
    return opening + b"".join(reply.feed(step) for step in steps if reply.unfinished)

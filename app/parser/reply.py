"""Turns an Engine's steps into the bytes of a reply. This is the Parser's work, without Ray."""

import json
from array import array

from app.api.registry import APIS
from app.config.settings import Settings
from app.kimi.formats import State
from app.kimi.output.calls import CallIds
from app.kimi.output.lexer import TokenReader
from app.kimi.output.parser import TurnParser
from app.kimi.output.raw import RawParser
from app.kimi.output.stops import StopRules
from app.kimi.output.toolset import Toolset
from app.kimi.vocabulary import load_vocabulary
from app.protocol.events import Event, Kind, Logprob, Usage
from app.protocol.grammar import ANSWER
from app.protocol.reply_spec import ReplySpec
from app.protocol.stream import Step, TokenLogprobs
from app.util.cache import Cache
from app.util.children import Children, preload

MAX_EVENT_CHARS = 8_192  # at six bytes per character, an SSE line stays under 64 KiB


class ReplyResources:
    """What the replies of one Parser share."""

    def __init__(self, settings: Settings) -> None:
        self.format = settings.model_family.format
        self.vocabulary = load_vocabulary(settings.vocabulary_source, settings.model_family)
        self._budget = settings.limits.schema_expansion
        self._toolsets: Cache[bytes, Toolset] = Cache(64 << 20)
        preload("app.schema.strict")
        self.validators = Children(per_key=2, in_all=8)

    def toolset(self, source: bytes) -> Toolset:
        tools = self._toolsets.get(source)
        if tools is None:
            tools = Toolset(json.loads(source), self._budget)
            self._toolsets.put(source, tools, 40 * len(source))  # once parsed and expanded
        return tools


class Reply:
    """The same steps always give the same bytes, which is what lets another Parser take over."""

    def __init__(self, shared: ReplyResources, spec: ReplySpec) -> None:
        self._spec, self._vocabulary, self._api = spec, shared.vocabulary, APIS[spec.api]
        self.shared, self.usage = shared, Usage()
        self._writer = self._api.writer(spec, self.usage)
        self.parsers = [self.new_parser(choice) for choice in range(spec.n)]
        self._unechoed = set(range(spec.n if spec.echoed_prompt else 0))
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
        data = self._echo(step) if choice in self._unechoed else b""
        data += self._write(choice, parser.feed(step.tokens))
        if step.logprobs:
            rows = step.logprobs[: parser.tokens - before]
            data += self._writer.logprobs(choice, self._logprobs(rows))
        if self._spec.options.token_ids:
            data += self._writer.token_ids(choice, step.tokens[: parser.tokens - before])
        self._count(choice)
        if parser.done or step.finish:
            data += self._finish(step)
        return data

    def called_tool(self, choice: int) -> bool:
        return bool(self.parsers[choice].outcomes)

    def calls(self) -> list[tuple[str, str]]:
        """Each tool call's outcome, and the reason for it."""
        return [
            (c.outcome.value, c.reason.value) for parser in self.parsers for c in parser.outcomes
        ]

    def _count(self, choice: int) -> None:
        parser, (tokens, reasoning) = self.parsers[choice], self._counted[choice]
        self.usage.completion += parser.tokens - tokens
        self.usage.reasoning += parser.reasoning_tokens - reasoning
        self._counted[choice] = parser.tokens, parser.reasoning_tokens

    def _finish(self, step: Step) -> bytes:
        choice, parser = step.choice, self.parsers[step.choice]
        events, finish = parser.finish(cut=step.finish in ("length", "repetition"))
        finish.repetition = step.finish == "repetition" and finish.reason == "length"
        empty = finish.reason == "stop" and not (parser.has_text or finish.stop_string)
        self._count(choice)
        self.unfinished.remove(choice)
        self.finishes.append(
            "repetition" if finish.repetition else "empty" if empty else finish.reason
        )
        data = self._write(choice, events) + self._writer.finish(choice, finish)
        return data if self.unfinished else data + self._writer.close()

    def _write(self, choice: int, events: list[Event]) -> bytes:
        write = self._writer.event
        if self._spec.options.hide_reasoning:
            events = [event for event in events if event.kind is not Kind.REASONING]
        if len(events) == 1 and len(events[0].text) <= MAX_EVENT_CHARS:
            return write(choice, events[0])
        return b"".join(write(choice, part) for event in events for part in _split(event))

    def new_parser(self, choice: int) -> TokenReader:
        shared = self.shared
        spec, format, vocabulary = self._spec, shared.format, shared.vocabulary
        stop = StopRules(spec.stop, ignore_eos=spec.ignore_eos, min_tokens=spec.min_tokens)
        if self._api.is_raw:
            return RawParser(format, vocabulary, stop, spec.options.skip_special_tokens)
        native_ids = spec.options.native_call_ids and State.CALL_ID in format.regular
        return TurnParser(
            format,
            vocabulary,
            start=spec.start,
            tools=shared.toolset(spec.tools),
            ids=CallIds(spec.history_ids, f"{spec.id}:{choice}", opaque=not native_ids),
            max_calls=spec.max_calls,
            stop=stop,
            answer=shared.toolset(spec.answer).shape(ANSWER) if spec.answer else None,
        )

    def _echo(self, step: Step) -> bytes:
        """The prompt, which goes before a choice's first token."""
        self._unechoed.remove(step.choice)
        ids = array("i", self._spec.echoed_prompt).tolist()
        data = self._write(step.choice, [Event(Kind.TEXT, self._vocabulary.decode(ids))])
        if not self._spec.options.logprobs:
            return data
        first = Logprob(self._spelling(ids[0]), 0.0, scored=False)
        entries = [first, *self._logprobs(step.prompt_logprobs or [])]
        return data + self._writer.logprobs(step.choice, entries)

    def _logprobs(self, rows: list[TokenLogprobs]) -> list[Logprob]:
        entries = []
        for ids, values in rows:
            own, *top = map(Logprob, map(self._spelling, ids), values)
            if own.token or self._api.is_raw:
                entries.append(Logprob(own.token, own.value, top))
        return entries

    def _spelling(self, token: int) -> bytes:
        """A control token has one only in a raw reply."""
        pieces = self._vocabulary.pieces
        if token < len(pieces) and (piece := pieces[token]):
            return piece
        name = self._vocabulary.control_names.get(token, f"<|reserved_token_{token}|>")
        return name.encode() if self._api.is_raw else b""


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

"""The grammar of a whole turn: the format's regular edges, without those the request forbids."""

from collections.abc import Callable, Iterator, Mapping
from enum import Enum, auto

from msgspec import Struct

from app.kimi.formats import CALL_STATES, Format, State
from app.kimi.grammar.calls import Syntax
from app.kimi.grammar.rules import Ref, Rules, Symbols
from app.kimi.grammar.spec import REASONING, TEXT
from app.kimi.grammar.values import Values
from app.protocol.conversation import AnswerFormat, Json, Tool
from app.protocol.errors import invalid, over_limit
from app.protocol.grammar import ANSWER, GrammarSpec
from app.schema.normalize import Schema, SchemaTooLarge
from app.schema.strict import InvalidSchema, validator

_ANY_OBJECT: Json = {"type": "object"}


class TurnConstraints(Struct):
    """What a request requires or forbids in the model's turn."""

    start: State
    tools: list[Tool]  # those that may be called
    must_call: bool = False
    forbids_calls: bool = False
    parallel: bool = True
    enforce_schemas: bool = True
    answer: AnswerFormat | None = None
    thinking_budget: int | None = None

    @property
    def need_grammar(self) -> bool:
        guards_calls = self.forbids_calls or (self.tools and self.enforce_schemas)
        return bool(guards_calls or self.answer or self.thinking_budget is not None)


class Grammar(Struct):
    spec: GrammarSpec
    unenforced: list[str]  # places and keywords, with none of the caller's own text


class _Progress(Enum):
    """What the turn has produced so far."""

    FRESH = auto()
    UNANSWERED = auto()  # it passed the content without writing any
    ANSWERED = auto()
    OPENED = auto()  # it opened the tools block, which may not stay empty
    CALLED = auto()


def build_grammar(
    format: Format, control_ids: Mapping[str, int], constraints: TurnConstraints, budget: int
) -> Grammar:
    """`budget` is `limits.schema_expansion`."""
    return _Turn(format, control_ids, constraints, budget).grammar()


class _Turn:
    def __init__(
        self,
        format: Format,
        control_ids: Mapping[str, int],
        constraints: TurnConstraints,
        budget: int,
    ) -> None:
        self._format, self._constraints = format, constraints
        self._budget = budget
        self._request_budget = 4 * budget  # for all of the request's schemas together
        self._rules = Rules()
        self._syntax = Syntax(self._rules, format, control_ids)
        self._unenforced: list[str] = []
        self._guaranteed: list[str] = []
        self._calls = [self._call(tool) for tool in constraints.tools]
        self._answer = constraints.answer and self._json_answer(constraints.answer)

    def grammar(self) -> Grammar:
        root = self._state(self._constraints.start, _Progress.FRESH)
        self._rules.build_pending(root, lambda _: None)
        budget = self._constraints.thinking_budget
        spec = GrammarSpec(self._rules.lark(root), budget, tuple(self._guaranteed))
        return Grammar(spec, self._unenforced)

    def _call(self, tool: Tool) -> Ref:
        constraints = self._constraints
        schema = tool.parameters if constraints.enforce_schemas or tool.strict else _ANY_OBJECT

        def rule(root: Schema) -> tuple[Ref, Values]:
            values = Values(self._rules, root)
            return self._syntax.call(tool.name, values), values

        return self._compile(
            schema, rule, tool.where, tool.name, strict=tool.strict, forced=constraints.must_call
        )

    def _json_answer(self, answer: AnswerFormat) -> Ref:
        schema = _ANY_OBJECT if answer.schema is None else answer.schema

        def rule(root: Schema) -> tuple[Ref, Values]:
            values = Values(self._rules, root, one_line=True)
            return values.value(root.root), values

        return self._compile(
            schema, rule, answer.where, ANSWER, strict=bool(answer.strict), forced=True
        )

    def _compile(
        self,
        root: Json,
        rule: Callable[[Schema], tuple[Ref, Values]],
        where: str,
        name: str,
        *,
        strict: bool,
        forced: bool,
    ) -> Ref:
        """A schema's rule. What cannot be enforced is loosened, and the Parser checks it."""
        subject = "the schema" if name == ANSWER else f"the schema of the tool {name[:128]!r}"
        allowance = min(self._budget, self._request_budget)
        schema = Schema(root, allowance, find_overlaps=True)
        try:
            ref, values = rule(schema)
            possible, unenforced = (
                self._rules.build_pending(ref, schema.spend),
                sorted(values.unenforced),
            )
            if not possible and (strict or forced):
                raise invalid(where, f"no JSON that can be written here fits {subject}")
        except (SchemaTooLarge, RecursionError):
            if strict or forced:
                raise over_limit(f"{where}, {subject}", "schema_expansion", self._budget) from None
            possible = False
        self._request_budget -= allowance - max(0, schema.budget)
        if not possible:
            free = Schema(_ANY_OBJECT, 1_000)
            ref, unenforced = rule(free)[0], ["the whole schema"]
            self._rules.build_pending(ref, free.spend)
        if strict:
            try:
                validator(root)
            except InvalidSchema as problem:
                raise invalid(where, f"{subject} is strict, but not valid: {problem}") from None
        if strict and not unenforced:
            self._guaranteed.append(name)
        self._unenforced += [f"{where}: {keyword}" for keyword in unenforced]
        return ref

    def _state(self, state: State, progress: _Progress) -> Ref:
        def build() -> Iterator[Symbols]:
            for body, after in self._bodies(state, progress):
                yield [*body, self._exits(state, after)]
            if state is State.MESSAGE and not self._format.brackets:  # the model skips <think>
                padding = (
                    [] if self._answer or self._constraints.must_call else self._syntax.padding
                )
                yield [*padding, self._state(State.CONTENT, progress)]

        return self._rules.rule((state, progress), build)

    def _bodies(self, state: State, progress: _Progress) -> Iterator[tuple[Symbols, _Progress]]:
        constraints, padding = self._constraints, self._syntax.padding
        text = [f"{TEXT}?"]
        if state is State.REASONING:
            yield [f"{REASONING}?"], progress
        elif state is not State.CONTENT:
            yield padding, progress
        elif progress is _Progress.CALLED:
            yield text if constraints.parallel and not self._answer else padding, progress
        elif self._answer:
            yield padding, _Progress.UNANSWERED
            if not constraints.must_call:
                yield [self._answer], _Progress.ANSWERED
        elif constraints.must_call and state in self._format.may_stop:
            # A model that wants to answer ends its text by ending the turn. That is forbidden
            # here, so it would write on without end: allow it no text.
            yield padding, _Progress.UNANSWERED
        else:
            yield text, _Progress.ANSWERED

    def _exits(self, state: State, progress: _Progress) -> Ref:
        def build() -> Iterator[Symbols]:
            capped = state is State.REASONING and self._constraints.thinking_budget is not None
            if state in self._format.may_stop and self._may_end(progress) and not capped:
                yield []
            for marker, target in self._format.regular.get(state, {}).items():
                if target in CALL_STATES:
                    if progress is _Progress.OPENED or self._constraints.parallel:
                        call = self._syntax.any_call(self._calls)
                        yield [*call, self._state(state, _Progress.CALLED)]
                elif self._may_move(state, target, progress):
                    after = _Progress.OPENED if target is State.TOOLS else progress
                    yield [*self._syntax.marker(marker), self._state(target, after)]
            if state is State.REASONING and not (self._answer or self._constraints.must_call):
                # K3 may write its answer as reasoning. Forbidding that would double the answer.
                for marker, target in self._format.edges[state].items():
                    if marker in self._format.answer_ends and target is State.MESSAGE:
                        yield [
                            *self._syntax.marker(marker),
                            self._state(target, _Progress.ANSWERED),
                        ]

        return self._rules.rule(("exits", state, progress), build)

    def _may_move(self, source: State, target: State, progress: _Progress) -> bool:
        if target is State.TOOLS and progress is _Progress.CALLED:
            return self._constraints.parallel and source is State.CONTENT
        if target is State.CONTENT and source is State.MESSAGE:
            return progress is _Progress.FRESH
        return progress is not _Progress.OPENED

    def _may_end(self, progress: _Progress) -> bool:
        if progress is _Progress.CALLED:
            return True
        return not self._constraints.must_call and (
            not self._answer or progress is _Progress.ANSWERED
        )

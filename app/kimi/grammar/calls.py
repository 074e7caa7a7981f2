"""Rules for one tool call, in each format's syntax."""

from collections.abc import Iterator, Mapping

from app.kimi.formats import Format, State, escape_attribute
from app.kimi.grammar.members import MemberSyntax
from app.kimi.grammar.patterns import OtherKey
from app.kimi.grammar.rules import Ref, Rules, Symbols, literal
from app.kimi.grammar.strings import IN_ATTRIBUTE, RAW
from app.kimi.grammar.values import Values
from app.schema.normalize import Branch


class Syntax:
    """Writes a format's markers and calls as symbols."""

    def __init__(self, rules: Rules, format: Format, control_ids: Mapping[str, int]) -> None:
        self._rules, self._format, self._control_ids = rules, format, control_ids
        # The whitespace that may stand beside a marker.
        self.padding: Symbols = [] if format.brackets else [rules.terminal(r"/[ \n]{1,2}/") + "?"]

    def marker(self, marker: str, *attributes: str) -> Symbols:
        token, tag = self._format.split(marker)
        opening = f"<[{self._control_ids[token]}]>"
        if not tag:
            return [opening]
        return [
            opening,
            literal(tag),
            *attributes,
            f"<[{self._control_ids[self._format.tag_end]}]>",
        ]

    def _edge(self, source: State, target: State, *attributes: str) -> Symbols:
        return self.marker(self._format.marker(source, target), *attributes)

    def any_call(self, calls: list[Ref]) -> Symbols:
        """One of `calls`, after the opening that they share. The parser then holds an item for
        each tool only while the name is being written."""
        choice = self._rules.rule("calls", lambda: ([call] for call in calls))
        if self._format.brackets:
            return [*self._edge(State.TOOLS, State.CALL)[:-1], choice]
        return [*self._edge(State.TOOLS, State.CALL_ID), *self.padding, choice]

    def call(self, name: str, values: Values) -> Ref:
        """A call from the tool's name on."""
        objects = [b for b in values.schema.branches(values.schema.root) if b.type == "object"]
        write = self._with_elements if self._format.brackets else self._with_json
        return self._rules.rule(values, lambda: (write(name, values, b) for b in objects))

    def _with_json(self, name: str, values: Values, arguments: Branch) -> Symbols:
        call_id = self._rules.terminal(f"{literal(f'functions.{name}:')} /[0-9]{{1,9}}/")
        return [
            call_id, *self.padding,
            *self._edge(State.CALL_ID, State.JSON),
            *self.padding, values.branch(arguments), *self.padding,
            *self._edge(State.JSON, State.TOOLS),
        ]  # fmt: skip

    def _with_elements(self, name: str, values: Values, arguments: Branch) -> Symbols:
        values.unenforced |= arguments.unenforced | ({"enum"} if arguments.values else set())

        def element(key: str | OtherKey, branches: list[Branch]) -> Iterator[Symbols]:
            if isinstance(key, str):
                named = literal(f' key="{escape_attribute(key)}"')
            elif not (named := values.other_key(key, IN_ATTRIBUTE, prefix=" key=") or ""):
                return
            for branch in branches:
                kind = "number" if branch.type == "integer" else branch.type
                yield [
                    *self._edge(State.CALL, State.VALUE, named, literal(f' type="{kind}"')),
                    self._raw_string(values, branch) if kind == "string" else values.branch(branch),
                    *self._edge(State.VALUE, State.CALL),
                ]

        end = self._edge(State.CALL, State.TOOLS)
        syntax = MemberSyntax(member=element, separator=[], end=end, empty_end=end)
        return [
            literal(f' tool="{escape_attribute(name)}"'),
            '/ index="[1-9][0-9]{0,3}"/',
            self._edge(State.TOOLS, State.CALL)[-1],
            values.members(arguments, syntax),
        ]

    def _raw_string(self, values: Values, branch: Branch) -> Ref:
        values.unenforced |= branch.unenforced
        return self._rules.rule((RAW, branch), lambda: values.string(branch, RAW))

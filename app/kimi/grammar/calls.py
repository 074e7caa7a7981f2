"""Rules for one tool call, in each format's syntax."""

from collections.abc import Iterator
from typing import Any

from app.kimi.formats import Format, State, escape_attribute
from app.kimi.grammar.rules import Ref, Rules, Symbols, literal
from app.kimi.grammar.strings import IN_ATTRIBUTE, RAW, Strings
from app.kimi.grammar.values import Members, Values, space_rule
from app.kimi.vocabulary import Vocabulary
from app.schema.normalize import Branch


class Syntax:
    """Spells a format's markers as symbols."""

    def __init__(self, rules: Rules, format: Format, vocabulary: Vocabulary) -> None:
        self._rules, self._format, self._control = rules, format, vocabulary.control

    def marker(self, marker: str, *attributes: str) -> Symbols:
        token, tag = self._format.split(marker)
        opening = f"Token({self._control[token]})"
        if not tag:
            return [opening]
        return [opening, literal(tag), *attributes, f"Token({self._control[self._format.tag_end]})"]

    def _edge(self, source: State, target: State, *attributes: str) -> Symbols:
        return self.marker(self._format.marker(source, target), *attributes)

    def padding(self) -> Symbols:
        """The whitespace that may stand beside a marker."""
        if self._format.brackets:
            return []
        return [space_rule(self._rules, 2, '("functions." | "{")', r" \n")]

    def call(self, name: str, values: Values) -> Ref:
        objects = [b for b in values.schema.branches(values.schema.root) if b.type == "object"]
        write = self._with_elements if self._format.brackets else self._with_json
        return self._rules.rule(values, lambda: (write(name, values, b) for b in objects))

    def _with_json(self, name: str, values: Values, arguments: Branch) -> Symbols:
        pad = self.padding()
        return [
            *self._edge(State.TOOLS, State.CALL_ID),
            *pad, literal(f"functions.{name}:"), "[0-9]{1,9}", *pad,
            *self._edge(State.CALL_ID, State.JSON),
            *pad, values.branch(arguments), *pad,
            *self._edge(State.JSON, State.TOOLS),
        ]  # fmt: skip

    def _with_elements(self, name: str, values: Values, arguments: Branch) -> Symbols:
        values.unenforced |= arguments.unenforced | ({"enum"} if arguments.values else set())

        def element(key: str | frozenset[str], node: Any) -> Iterator[Symbols]:
            if isinstance(key, str):
                named: Symbols = [literal(f' key="{escape_attribute(key)}"')]
            else:
                named = [literal(' key="'), Strings(self._rules, IN_ATTRIBUTE).other_than(key)]
            for branch in values.schema.branches(node):
                kind = "number" if branch.type == "integer" else branch.type
                yield [
                    *self._edge(State.CALL, State.VALUE, *named, literal(f' type="{kind}"')),
                    self._raw(values, branch) if kind == "string" else values.branch(branch),
                    *self._edge(State.VALUE, State.CALL),
                ]

        heading = literal(f' tool="{escape_attribute(name)}" index="'), "[1-9] [0-9]{0,3}", r'"\""'
        members = Members(values, arguments, element, [], self._edge(State.CALL, State.TOOLS))
        return [*self._edge(State.TOOLS, State.CALL, *heading), members.start()]

    def _raw(self, values: Values, branch: Branch) -> Ref:
        values.unenforced |= branch.unenforced
        if branch.values is None:
            return values.string(branch, Strings(self._rules, RAW))
        return self._rules.rule(
            (RAW, branch), lambda: ([literal(v)] for v in values.listed(branch))
        )

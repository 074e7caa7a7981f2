"""What every API's reader works with."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from app.api.body import RequestModel, unsupported, validate
from app.api.dialects import in_own_words
from app.config.limits import Limits
from app.protocol.adaptations import Adaptation, Adaptations
from app.protocol.conversation import Json
from app.protocol.errors import invalid, over_limit

T = TypeVar("T")
Fields = TypeVar("Fields", bound=RequestModel)
# Takes a JSON value and its path in the request. Its result may depend on nothing else, and is
# never changed afterwards, so that it can be cached from one turn to the next.
ValueReader = Callable[[object, str, Adaptations], T]
NeutralValues = Mapping[str, Sequence[object]]  # for each field, the values that change nothing


class Reading:
    """The reading of one request.

    The history and the tools, which are nearly all of an agent's request, are read only through
    `history` and `value`. The Renderer's subclass caches those, and leaves their JSON unparsed.
    """

    def __init__(self, limits: Limits, strict: bool = False) -> None:
        self.limits = limits
        self.adaptations = Adaptations(strict)

    def fields(self, model: type[Fields], document: Json) -> Fields:
        return validate(model, in_own_words(document, model.model_fields, self.adaptations))

    def value(self, source: object, where: str, read: ValueReader[T]) -> T:
        return read(source, where, self.adaptations)

    def history(self, items: object, field: str, read: ValueReader[T]) -> list[T]:
        if not (isinstance(items, list) and items):
            raise invalid(field, "must be a list of at least one item")
        if len(items) > self.limits.messages:
            raise over_limit(field, "messages", self.limits.messages)
        return [self.value(item, f"{field}[{index}]", read) for index, item in enumerate(items)]

    def refuse_fields(self, document: Json, neutral: NeutralValues) -> None:
        """Refuses the fields that are not implemented and would change the result."""
        for field in _fields_in_use(document, neutral):
            raise unsupported(field)

    def drop_hosted_tools(self, document: Json, neutral: NeutralValues) -> None:
        """Goes on without the fields that declare a tool which runs on a vendor's servers."""
        for field in _fields_in_use(document, neutral):
            self.adaptations.drop_tool(field, field)

    def ignore_fields(self, document: Json, neutral: NeutralValues) -> None:
        """Goes on without the fields that are not implemented and that a request can do without."""
        for field in _fields_in_use(document, neutral):
            self.adaptations.instead_of(unsupported(field), Adaptation.FIELD_IGNORED)


def _fields_in_use(document: Json, neutral: NeutralValues) -> Iterable[str]:
    return (f for f in document if f in neutral and document[f] not in (None, *neutral[f]))

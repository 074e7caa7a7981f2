"""Where a `$ref` leads inside one schema. Nothing is ever fetched."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any
from urllib.parse import unquote, urljoin

from app.protocol.conversation import Json

_DATA = {"const", "enum", "default", "examples"}
_BY_NAME = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_ROOT = "https://schema.invalid/"  # relative ids need a base


def subschemas(root: Json) -> Iterator[tuple[Json, str]]:
    """Every object that may be a schema, with its base URI. That includes those under unknown
    keywords, such as OpenAPI's `components`."""
    pending: list[tuple[Any, str]] = [(root, _ROOT)]
    while pending:
        node, base = pending.pop()
        if isinstance(node, list):
            pending += ((item, base) for item in node)
        elif isinstance(node, dict):
            if isinstance(node.get("$id"), str):
                base = _absolute(base, node["$id"])[0]
            yield node, base
            for keyword in node.keys() - _DATA:
                value = node[keyword]
                by_name = keyword in _BY_NAME and isinstance(value, dict)
                pending.append((list(value.values()) if by_name else value, base))


class References:
    def __init__(self, root: Json) -> None:
        self._root = root

    def target(self, node: Json) -> Any | None:
        """What the node's `$ref` leads to, or None."""
        bases, named = self._index
        document, fragment = _absolute(bases.get(id(node), _ROOT), node["$ref"])
        if not fragment.startswith("/"):
            return named.get((document, fragment))
        found: Any = named.get((document, ""))
        for step in fragment.split("/")[1:]:
            step = step.replace("~1", "/").replace("~0", "~")
            try:
                found = found[int(step) if isinstance(found, list) else step]
            except (LookupError, TypeError, ValueError):
                return None
        return found

    @cached_property
    def _index(self) -> tuple[dict[int, str], dict[tuple[str, str], Json]]:
        """Each node's base URI, and the nodes that have a URI of their own."""
        bases: dict[int, str] = {}
        named: dict[tuple[str, str], Json] = {}
        for node, base in subschemas(self._root):
            bases[id(node)] = base
            named.setdefault((base, ""), node)  # a resource comes before what is inside it
            for keyword in ("$anchor", "$dynamicAnchor", "$id"):  # in draft 7, `"$id": "#name"`
                if isinstance(name := node.get(keyword), str):
                    named.setdefault((base, name.removeprefix("#")), node)
        return bases, named


def _absolute(base: str, reference: str) -> tuple[str, str]:
    """A document's URI, and a fragment."""
    document, _, fragment = reference.partition("#")
    try:
        return urljoin(base, document), unquote(fragment)
    except ValueError:
        return document, fragment

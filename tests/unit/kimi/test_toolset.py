"""The Parser's view of a request's tools."""

from app.kimi.output.toolset import Toolset
from app.schema.coerce import Coercer

BOMB = {"allOf": [{"anyOf": [{"minimum": i}, {"maximum": -i}]} for i in range(40)]}


def test_a_call_that_overspends_the_budget_changes_no_later_call():
    schema = {"properties": {"large": BOMB, "days": {"type": "integer"}}}
    tools = Toolset({"f": schema}, 50_000)
    assert Coercer(tools.shape("f")).feed('{"large": "3"}') == '{"large": "3"}'
    assert tools.accepts("f", {"large": 3})
    assert Coercer(tools.shape("f")).feed('{"days": "3"}') == '{"days": 3}'
    assert not tools.accepts("f", {"days": "soon"})


def test_a_large_union_is_still_coerced():
    members = [{"type": "object", "properties": {f"k{i}": {"type": "integer"}}} for i in range(300)]
    tools = Toolset({"f": {"oneOf": members}}, 50_000)
    assert Coercer(tools.shape("f")).feed('{"k7": "3"}') == '{"k7": 3}'

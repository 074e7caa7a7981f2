import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.api import json_values
from app.config.limits import JSON_VALUES
from app.protocol.errors import ApiError

TEXTS = st.text('"\\,[{a')
VALUES = st.recursive(TEXTS, lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner))


def marks(value):
    """Each container's opening mark, and its commas."""
    if isinstance(value, str):
        return 0
    items = value.values() if isinstance(value, dict) else value
    return max(1, len(value)) + sum(map(marks, items))


@given(VALUES)
def test_marks_in_strings_are_not_counted(value):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_values, "_FEW", -1)
        patch.setattr(json_values, "_CHUNK_BYTES", 7)
        assert json_values.count_values(json.dumps(value).encode()) == marks(value)


def test_too_many_values_are_refused_but_not_a_text_of_as_many_commas():
    assert json_values.count_values(b'{"csv": "%b"}' % (b"," * 2 * JSON_VALUES)) == 1
    with pytest.raises(ApiError, match="JSON values") as refusal:
        json_values.count_values(b"[%b0]" % (b"0," * JSON_VALUES))
    assert refusal.value.status == 413

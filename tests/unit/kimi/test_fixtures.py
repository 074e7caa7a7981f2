"""Every prompt fixture and every parser case."""

import pytest

from tests.support import (
    CASES,
    DATA,
    assert_expected,
    calls_of,
    case_request,
    fold_chunks,
    pipeline,
    read_lines,
)

PROMPTS = [
    pytest.param(path.stem, fixture, id=f"{path.stem}-{fixture['name']}")
    for path in sorted((DATA / "render").glob("*.jsonl"))
    for fixture in read_lines(path)
]


@pytest.mark.parametrize(("family", "fixture"), PROMPTS)
def test_prompt_matches_id_for_id(family, fixture):
    """Outside `strict_api`, the K2 line is also shown the answer's schema."""
    kimi = pipeline(family, strict_api="response_format" in fixture["request"])
    assert kimi.text(fixture["request"]) == fixture["text"]
    assert kimi.prompt(fixture["request"]).token_ids == fixture["token_ids"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_case_whole_and_at_every_step(case):
    kimi, request = pipeline(case["family"]), case_request(case)
    ids = kimi.case_ids(case)
    whole = kimi.choice(request, ids)
    message = whole["message"]
    assert_expected(case, message.get("reasoning_content"), message["content"], calls_of(whole))
    assert whole["finish_reason"] == case["expect"]["finish_reason"]
    for step in (1, 2, 3, 7):
        assert fold_chunks(kimi.chunks(request, ids, step)) == whole

"""The suite can fail: with a fix taken out of the scheduler, its scenario goes wrong."""

from contextlib import nullcontext

import pytest

from tests.reference import scenarios
from tests.reference.oracle import WrongAnswer
from tests.reference.stepped import Stuck, stepped_engine

pytestmark = pytest.mark.parametrize("layout", ["drafts"], indirect=True)


def assert_some_are_wrong(oracle, turns):
    with pytest.raises(WrongAnswer, match="logprobs are off"):
        for turn in turns:
            oracle.check(*turn)


def test_a_preempted_prefill_would_read_unwritten_blocks(engine, oracle, layout):
    engine.disable("_preempting_from_the_end", nullcontext())
    assert_some_are_wrong(oracle, scenarios.preempted_prefill(engine, layout))


def test_a_sit_out_would_make_requests_attend_to_rejected_drafts(engine, oracle):
    engine.disable("_keep_drafts_uniform")
    assert_some_are_wrong(oracle, scenarios.return_to_fewer_drafts(engine))


@pytest.mark.soak
def test_a_request_would_verify_drafts_that_it_never_proposed(args):
    """The worker holds -1 in their place. That ends the core, so this test has its own."""
    with stepped_engine(args) as engine:
        engine.overstate_drafts()
        with pytest.raises(IndexError):
            scenarios.return_to_more_drafts(engine)


def test_long_prompts_with_images_would_wait_for_each_other(engine):
    engine.disable("_holds_an_image", False)
    with pytest.raises(Stuck):
        scenarios.long_prompts_with_images(engine)

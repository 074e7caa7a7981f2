"""Whatever the scheduler, the caches and the drafts do, a reply is that of transformers."""

import pytest

from tests.reference import scenarios
from tests.reference.inputs import (
    ORDINARY_TOKENS,
    generation,
    grammars,
    picture,
    video_chunk,
    words,
)
from tests.reference.scenarios import together


@pytest.fixture
def check(oracle):
    def check(turns):
        for request, reply in turns:
            assert reply.finish in ("stop", "length")
            oracle.check(request, reply)
        return [reply for _, reply in turns]

    return check


def cached(replies):
    return [reply.cached_tokens for reply in replies]


def test_a_follow_up_reads_the_prompt_and_the_generated_block_but_not_another_keys(engine, check):
    prompt = words(92, 0)
    (first,) = check(together(engine, generation(prompt, max_tokens=8)))
    history = prompt, first.tokens, words(20, 1)
    follow_ups = generation(*history), generation(*history, salt="second")
    assert cached([first, *check(together(engine, *follow_ups))]) == [0, 96, 0]


def test_long_and_short_prefills_share_steps(engine, check):
    lengths = (200, 150, 3, 64, 33)
    check(together(engine, *(generation(words(n, 0), max_tokens=2) for n in lengths)))


def test_prompt_logprobs_across_chunks(engine, oracle):
    prompt = words(70, 0)
    ((request, reply),) = together(engine, generation(prompt, max_tokens=1, prompt_logprobs=0))
    expected = oracle.logits(request, [], rows=70).log_softmax(-1)[range(69), prompt[1:]]
    assert [ids[0] for ids, _ in reply.prompt_logprobs] == prompt[1:]
    oracle.compare([values[0] for _, values in reply.prompt_logprobs], expected, "the prompt")


def test_grammars_budgets_and_free_text_in_one_batch(engine, check, short):
    kinds = grammars(short)
    requests = [
        generation(words(9, name), grammar=grammar, max_tokens=6 if "text" in name else 60)
        for name, grammar in kinds.items()
    ]
    call, answer, thought_and_call, thought_and_text, _ = check(
        together(engine, *requests, generation(words(9, 0), max_tokens=6))
    )
    assert call.finish == answer.finish == thought_and_call.finish == "stop"
    for reply, budget in (thought_and_call, 5), (thought_and_text, 2):
        assert [token < ORDINARY_TOKENS for token in reply.tokens].index(False) == budget


def test_any_number_of_drafts_is_accepted(engine, check, layout):
    lengths = (1, 2, 3, 4) if "drafts" in layout else (1,)
    for seed in range(10):
        check(together(engine, *(generation(words(n, seed), max_tokens=16) for n in (20, 25))))
        if all(engine.counts()[f"steps of {length}"] for length in lengths):
            return
    pytest.fail(f"the steps gave only these numbers of tokens: {engine.counts()}")


def test_sampling_reports_the_logprobs_of_the_tokens_that_it_drew(engine, check):
    options = {"temperature": 1}, {"temperature": 2, "top_p": 0.9}, {"temperature": 1, "top_k": 3}
    requests = [generation(words(9, 0), seed=1, max_tokens=5, **one) for one in options]
    replies = check(together(engine, *requests))
    assert any(ids[0] != ids[1] for reply in replies for ids, _ in reply.logprobs)
    assert all(ids[0] in ids[1:] for ids, _ in replies[-1].logprobs)


def test_a_reply_runs_to_the_end_of_the_context_beside_others(engine, check):
    last = generation(words(617, 0), max_tokens=20)
    engine.add(0, last)
    engine.until_first_token(0)
    others = [generation(words(9, 1), max_tokens=8)]
    engine.add(1, others[0], -1)
    assert len(check(scenarios.finished(engine, [last, *others]))[0].tokens) == 7


@pytest.mark.parametrize(
    "scenario", [scenarios.return_to_fewer_drafts, scenarios.return_to_more_drafts]
)
def test_a_request_returns_from_a_sit_out(engine, check, short, scenario):
    check(scenario(engine, grammars(short)["answer"]))
    assert engine.counts()["sit-outs"] == 1


def test_a_preempted_prefill_resumes(engine, check, layout):
    check(scenarios.preempted_prefill(engine, layout))
    assert engine.counts()["preemptions"]


def test_a_preempted_decode_resumes_in_its_grammar(engine, check, short):
    grammar = grammars(short)["answer"]
    requests = [generation(words(316, seed), grammar=grammar, max_tokens=20) for seed in (0, 1)]
    engine.add(0, requests[0])
    engine.add(1, requests[1])
    check(scenarios.finished(engine, requests))
    assert engine.counts()["preemptions"]


def test_an_evicted_conversation_comes_back_from_the_host(engine, check, layout):
    prompt = words(130, 0)
    (first,) = check(together(engine, generation(prompt)))
    check(together(engine, *(generation(words(340, seed), max_tokens=1) for seed in (0, 1))))
    history = prompt, first.tokens, words(5, 0)
    replies = check(together(engine, generation(*history), generation(*history, salt="second")))
    restored = 128 if layout == "sharded drafts" else 0  # the others have no host tier
    assert cached(replies) == [restored, 0]
    assert (engine.counts()["from the GPU"], engine.counts()["from the host"]) == (0, restored)


def test_new_cached_swapped_and_repeated_images(engine, check):
    a, b, c = picture(7, 6, 0), picture(7, 6, 1), picture(3, 9, 2)
    hits = []
    for one, two in (a, c), (a, c), (b, c), (a, b), (a, a):
        request = generation(words(30, 0), one, words(3, 0), two, words(5, 0), max_tokens=2)
        hits += cached(check(together(engine, request)))
    assert hits == [0, 96, 0, 64, 64]


def test_a_videos_chunks_beside_an_image(engine, check):
    parts = video_chunk(4, 3, 4), words(5, 0), video_chunk(4, 3, 2), picture(3, 3, 0), words(5, 1)
    check(together(engine, generation(words(9, 0), *parts, max_tokens=2)))


def test_long_prompts_with_images_both_end(engine, check):
    check(scenarios.long_prompts_with_images(engine))


def test_a_turn_resumes_from_the_tokens_of_a_lost_engine(engine, check, short):
    fields = {"grammar": grammars(short)["thought and text"], "max_tokens": 6}
    (whole,) = check(together(engine, generation(words(40, 0), **fields)))
    engine.reset()
    (rest,) = check(
        together(engine, generation(words(40, 0), generated=whole.tokens[:1], **fields))
    )
    assert rest.tokens == whole.tokens[1:]

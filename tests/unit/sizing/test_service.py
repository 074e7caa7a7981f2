"""What counts as served."""

import pytest

from app.sizing.service import TurnRecord, summarize


def steady_turns(agents, tokens=161):
    """Each agent has a turn every 10 s for 200 s, which decodes from its 1st to its 5th second."""
    return [
        TurnRecord(f"a{agent}", n, 10 * n, 10 * n + 1, 10 * n + 5, 1_000, 950, tokens)
        for agent in range(agents)
        for n in range(20)
    ]


def test_rates_and_times_are_on_the_servers_clock():
    service = summarize(steady_turns(3), agents=3, start=20, end=80, speed=2)
    assert (service.turns, service.turns_per_minute, service.hit_rate) == (18, 9, 0.95)
    assert (service.first_token_p90_s, service.tokens_per_s_p50) == (2, 20)
    assert (service.is_served(), service.is_served(20)) == (False, True)


@pytest.mark.parametrize(
    "unlucky",
    [
        [TurnRecord("waits", 0, sent=5)],
        [TurnRecord("refused", 0, sent=50, first_token=52, retries=1)],
        [TurnRecord("fails", n, sent=n, ended=n + 0.1, fault="HTTP 500") for n in range(5)],
    ],
)
def test_one_unlucky_agent_counts_although_the_percentiles_hide_it(unlucky):
    assert summarize(steady_turns(8), agents=8, start=0, end=200).is_served()
    service = summarize(steady_turns(8) + unlucky, agents=9, start=0, end=200)
    assert (service.first_token_p90_s, service.is_served()) == (1, False)

"""Admission by session, through the real stages, on a clock that the test can move ahead."""

import asyncio
import time

import pytest

from app.admission import owner
from app.admission.sessions import HOLD_S, State
from app.protocol.context import Caller
from app.protocol.errors import ApiError
from app.protocol.progress import Phase, Wait
from app.scaling import PRESSURE
from app.standin.replay.clock import ScaledClock
from tests.stages.doubles import Cluster, until
from tests.support import WEATHER, call

CACHE = 10_000  # room for two of the agents below
WORDS = 3_300


@pytest.fixture(autouse=True)
def skip(monkeypatch):
    """Moves the clock ahead. The owner polls often, so that tests need not wait for it."""
    skipped = [0.0]
    monkeypatch.setattr(ScaledClock, "now", lambda _: time.monotonic() + sum(skipped))
    for period in ("POLL_PERIOD_S", "STATUS_PERIOD_S", "MIN_POLL_PERIOD_S"):
        monkeypatch.setattr(owner, period, 0.005)
    monkeypatch.setattr(owner, "WAIT_S", 0.05)
    return skipped.append


class Agent:
    def __init__(self, cluster, task, words=WORDS, session=None, **fields):
        """It sends its task as its session's name, unless `session` gives the names."""
        self.cluster, self.fields = cluster, {"tools": [WEATHER]} | fields
        self.session = (str(task).encode(),) if session is None else session
        self.messages = [{"role": "user", "content": f"Task {task}." + " word" * words}]

    def send(self, ids=None):
        ids = ids or self.cluster.kimi.turn_ids("get_weather", '{"city": "Oslo"}')
        return self.cluster.send(ids, messages=self.messages, session=self.session, **self.fields)

    async def turn(self, ids=None):
        sent = self.send(ids)
        await sent.task
        call_id = f"functions.get_weather:{len(self.messages)}"
        result = {"role": "tool", "tool_call_id": call_id, "content": "ok"}
        self.messages = [
            *self.messages,
            {"role": "assistant", "tool_calls": [call(call_id)]},
            result,
        ]
        return sent

    async def passes(self, ids=None):
        return Phase.WAITING not in (await self.turn(ids)).phases

    async def refusal(self):
        sent = self.send()
        with pytest.raises(ApiError, match="The server is full") as refusal:
            await sent.task
        assert (refusal.value.status, sent.data) == (429, b"")
        return refusal.value


async def reported(cluster):
    """Waits until the owner has heard from every Engine again, and each has had its answer."""
    for _ in range(3):
        rooms = cluster.owner.table.rooms
        before = {name: room.report for name, room in rooms.items()}
        alive = {name for name, engine in cluster.engines.replicas.items() if not engine.dead}
        await until(
            lambda r=rooms, b=before, a=alive: all(
                name in r and r[name].report is not b.get(name) for name in a
            )
        )


async def full(engines=1, named=True, **args):
    cluster = await Cluster.start(cache_tokens=CACHE, engines=engines, **args)
    agents = [Agent(cluster, task, session=None if named else ()) for task in range(2 * engines)]
    for agent in agents * 2:
        assert await agent.passes()
    await reported(cluster)
    return cluster, agents


def started(cluster):
    return [len(engine.core.started) for engine in cluster.engines.replicas.values()]


def remove(deployment, replica):
    replica.kill()
    del deployment.replicas[replica.name]


def replace_parser(cluster):
    remove(cluster.parsers, cluster.parsers[0])
    return cluster.add_parser()


async def test_a_new_session_is_told_at_once_that_the_server_is_full():
    cluster, _ = await full()
    engine = cluster.engines[0].service
    assert engine.record_autoscaling_stats()[PRESSURE] < 1
    first = await Agent(cluster, "first").refusal()
    assert "number 1 in the queue" in first.message
    assert "No other replica is loading" in first.message
    assert (first.code, first.retry_after_s) == ("server_full", 30)
    cluster.owner.loading = 1
    await reported(cluster)
    second = await Agent(cluster, "second").refusal()
    assert "number 2 in the queue" in second.message
    assert "Another replica is loading" in second.message
    assert engine.record_autoscaling_stats()[PRESSURE] > 1


async def test_a_patient_clients_retry_is_held_but_not_its_first_request(skip):
    cluster, _ = await full()
    patient = Agent(cluster, "new", patience_s=100)
    await patient.refusal()
    skip(30)
    retry = patient.send()
    await until(lambda: retry.phases)
    skip(100)
    with pytest.raises(ApiError, match="number 1"):
        await retry.task
    assert (retry.phases, retry.data) == ([Phase.WAITING], b"")


async def test_an_admitted_turn_does_not_ask_the_owner():
    cluster, agents = await full()
    asked = cluster.owner.asked
    for agent in agents * 3:
        await agent.turn()
    assert cluster.owner.asked == asked


async def test_subagents_compactions_and_side_questions_pass_with_their_session():
    cluster, (parent, _) = await full()
    await Agent(cluster, "new").refusal()
    assert await Agent(cluster, "subagent", 1_000, parent.session).passes()
    assert await Agent(cluster, "child", 1_000, (b"own name", *parent.session)).passes()
    assert await Agent(cluster, "summary", 1_000, parent.session).passes()
    assert await Agent(cluster, "check", 900, parent.session, tools=[]).passes(cluster.answer())
    assert await parent.passes()


async def test_without_a_name_a_fork_an_edit_and_a_retry_pass_by_their_history():
    cluster, (agent, _) = await full(named=False)
    await Agent(cluster, "new", session=()).refusal()
    history = agent.messages
    for messages in (history, history, [*history[:3], {"role": "user", "content": "No, stop."}]):
        agent.messages = messages
        await replace_parser(cluster)
        assert await agent.passes()


async def test_a_name_is_private_to_its_key():
    cluster, (agent, _) = await full()
    await Agent(cluster, "new", 3_000, agent.session, caller=Caller("other")).refusal()


@pytest.mark.parametrize("how", [{"session": (b"all",)}, {"session": (), "prompt_cache_key": "k"}])
async def test_one_name_does_not_buy_unbounded_room(how):
    cluster = await Cluster.start(cache_tokens=CACHE)
    users = [Agent(cluster, task, **how) for task in range(3)]
    assert await users[0].passes()
    assert await users[1].passes()
    await reported(cluster)
    assert "number 1" in (await users[2].refusal()).message
    assert "number 1" in (await users[2].refusal()).message
    assert await users[0].passes()


async def test_one_shot_requests_pass_and_cost_nobody_a_place():
    cluster, agents = await full()
    await Agent(cluster, "new").refusal()
    other = {"caller": Caller("other"), "session": ()}
    for task in range(8):
        assert await Agent(cluster, task, 2_000, tools=[], **other).passes(cluster.answer())
    assert await Agent(cluster, "small, with a tool", 5, **other).passes()
    await reported(cluster)
    for agent in agents:
        assert await agent.passes()


async def test_a_place_outlasts_ten_minutes_and_a_longer_pause_returns_first(skip):
    cluster, (reader, worker) = await full()
    new = Agent(cluster, "new")
    skip(HOLD_S - 100)
    await worker.turn()
    await reported(cluster)
    await new.refusal()
    skip(80)
    await reported(cluster)
    waiting = new.send()  # the reader's place is about to be freed, so this one waits for it
    await until(lambda: waiting.phases)
    assert (waiting.phases, waiting.data) == ([Phase.WAITING], b"")
    skip(21)
    await waiting.task
    assert waiting.progress.waits[Wait.ADMISSION] > 0
    await Agent(cluster, "later").refusal()
    assert await reader.passes()


@pytest.mark.parametrize("engines", [1, 2, 3])
async def test_a_retry_keeps_its_turn(engines, skip):
    cluster, agents = await full(engines)
    first, second = Agent(cluster, "first"), Agent(cluster, "second")
    for _ in range(10):
        skip(HOLD_S / 10 - 6)
        for agent in agents[1:]:
            await agent.turn()
        await reported(cluster)
        assert "number 1" in (await first.refusal()).message
        assert "number 2" in (await second.refusal()).message
    skip(61)
    await reported(cluster)
    await second.refusal()
    assert await first.passes()


async def test_a_neighbour_that_grows_costs_nobody_a_place():
    cluster, (first, second) = await full()
    first.messages[-1]["content"] = " more" * 3_500
    await first.turn()
    await reported(cluster)
    assert await second.passes()


async def test_a_full_batch_refuses_no_admitted_turn():
    cluster, (agent, _) = await full(engine={"max_num_seqs": 1}, max_waiting_requests=0)
    core = cluster.engines[0].core
    core.paused = True
    blocker = cluster.send(cluster.answer())
    await until(lambda: blocker.phases)
    for refused in (cluster.send(cluster.answer()), Agent(cluster, "small", 5, session=()).send()):
        with pytest.raises(ApiError, match="at capacity"):
            await refused.task
    sent = agent.send()
    await until(lambda: sent.phases)
    core.paused = False
    await sent.task


async def test_a_flood_of_one_prompt_is_not_taken_for_admitted_work():
    cluster = await Cluster.start(engine={"max_num_seqs": 1}, max_waiting_requests=1)
    await Agent(cluster, "same", 5, session=()).turn()
    cluster.engines[0].core.paused = True
    flood = [Agent(cluster, "same", 5, session=()).send() for _ in range(10)]
    await until(lambda: all(each.phases or each.task.done() for each in flood))
    assert sum(each.task.done() and each.task.exception().status == 429 for each in flood) == 8


async def test_sessions_fill_every_engine_and_stay_put_under_a_new_parser():
    cluster, agents = await full(engines=3)
    assert started(cluster) == [4] * 3
    cluster.add_engine()
    await replace_parser(cluster)
    await reported(cluster)
    for agent in agents:
        assert await agent.passes()
    assert started(cluster) == [6, 6, 6, 0]


async def test_a_new_engine_takes_the_waiters_and_no_live_session():
    cluster, live = await full()
    waiters = [Agent(cluster, f"new {i}") for i in range(20)]
    for agent in waiters:
        await agent.refusal()
    cluster.add_engine()
    await reported(cluster)
    await waiters[2].refusal()
    for agent in live + waiters[:2]:
        assert await agent.passes()
    assert started(cluster) == [6, 2]


async def test_losing_the_owner_loses_no_place_no_turn_and_no_stream():
    cluster, agents = await full(engines=2)
    first, second = Agent(cluster, "first"), Agent(cluster, "second")
    await first.refusal()
    await second.refusal()
    await reported(cluster)
    stream = agents[0].send(cluster.answer(200))
    await until(lambda: stream.progress.usage.completion)
    cluster.owner.kill(stays_down=True)
    assert await agents[1].passes()
    assert (await stream.choice())["message"]["content"] == " on" * 200
    cluster.owner.is_down = False
    await replace_parser(cluster)
    assert "number 2" in (await second.refusal()).message
    before = started(cluster)
    for agent in agents:
        assert await agent.passes()
    assert started(cluster) == [count + 2 for count in before]


async def test_the_sessions_of_a_dead_engine_wait_ahead_of_new_ones_in_open_streams():
    cluster, agents = await full(engines=2)
    new = Agent(cluster, "new")
    await new.refusal()
    remove(cluster.engines, cluster.engines[1])
    await reported(cluster)
    sent = [agent.send() for agent in agents]
    await until(lambda: sum(each.task.done() for each in sent) == 3)  # one is let in over the limit
    (paused,) = [each for each in sent if not each.task.done()]
    await until(lambda: paused.data)
    assert paused.phases == [Phase.WAITING]
    await new.refusal()
    added = cluster.add_engine()
    for each in sent:
        assert (await each.choice())["finish_reason"] == "tool_calls"
    assert paused.data.count(b'"role"') == 1
    assert await new.passes()
    assert len(added.core.started) == 2


async def test_an_admitted_turn_waits_for_the_lone_engines_replacement():
    cluster, (agent, _) = await full()
    cluster.engines[0].core.die()
    sent = agent.send()
    await until(lambda: sent.data)
    remove(cluster.engines, cluster.engines[0])
    cluster.add_engine()
    assert (await sent.choice())["finish_reason"] == "tool_calls"


async def test_a_request_is_not_blamed_for_engines_that_never_ran_it():
    cluster = await Cluster.start(engines=3)
    agent = Agent(cluster, "a")
    await agent.turn()
    for _ in range(2):
        (home,) = {s.engine for s in cluster.owner.table.sessions.in_state(State.LIVE)}
        cluster.engines.replicas[home].kill()
        await agent.turn()
    assert started(cluster) == [1, 1, 1]


@pytest.mark.parametrize("caller", [Caller("urgent", priority=1), Caller("has no place")])
async def test_a_better_claim_ends_a_place_only_between_two_tasks(caller, skip):
    cluster, (finished, working) = await full()
    claimant = Agent(cluster, "claim", caller=caller)
    skip(20)
    await claimant.refusal()
    await finished.turn(cluster.answer())
    await reported(cluster)
    sent = claimant.send()
    await until(lambda: sent.phases)
    skip(6)
    await sent.task
    await reported(cluster)
    assert await working.passes()
    await finished.refusal()


async def test_the_switch_turns_it_off_without_a_restart():
    cluster, _ = await full()
    await cluster.engines[0].service.reconfigure({"admit_by_conversation": False})
    await reported(cluster)
    assert await Agent(cluster, "new").passes()


async def test_in_a_rollout_a_prompt_never_reaches_another_familys_engine():
    cluster = await Cluster.start(engines=0)
    old = cluster.add_engine()
    old.service._settings = old.service._settings.model_copy(update={"family": "k3"})
    calls = [Agent(cluster, "a").send(), cluster.send(cluster.answer())]
    await until(lambda: calls[0].phases and not old.calls)
    new = cluster.add_engine()
    await asyncio.gather(*(each.task for each in calls))
    assert (len(old.core.started), len(new.core.started)) == (0, 2)

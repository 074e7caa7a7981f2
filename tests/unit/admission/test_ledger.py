"""Admission by conversation, on a clock that the test sets."""

from array import array
from itertools import count

from app.admission import ledger as rules
from app.admission.ledger import Ledger
from app.protocol.context import Caller, RequestContext
from app.protocol.conversation import Sampling
from app.protocol.messages import Affinity, EngineRequest, Generation

CACHE = 100_000
_keys = count(1)


class Conversation:
    def __init__(self, ledger, tokens, caller="", priority=0, system_tokens=0, salt=""):
        self.ledger, self.key, self.priority, self.salt = ledger, next(_keys), priority, salt
        self.context = RequestContext("id", Caller(caller))
        self.ids = [0] * system_tokens + [self.key] * (tokens - system_tokens)
        self.previous_turn, self.this_turn = 0, next(_keys)

    def ask(self, now):
        """Whether the next turn is admitted at once. If not, it waits."""
        prompt = array("i", self.ids).tobytes()
        generation = Generation(prompt, Sampling(), None, self.salt, [], [], [])
        affinity = Affinity(self.key, self.previous_turn, self.this_turn)
        request = EngineRequest(self.context, generation, affinity, self.priority)
        self.ticket = self.ledger.arrive(request, now)
        if not (admitted := self.ledger.try_admit(self.ticket, now)):
            self.ledger.wait(self.ticket)
        return admitted

    def finish(self, now, called_tool=True):
        self.ledger.finish(self.ticket, 0, called_tool, now)
        self.previous_turn, self.this_turn = self.this_turn, next(_keys)

    def turn(self, now, called_tool=True):
        assert self.ask(now)
        self.finish(now, called_tool)
        return self


def full(caller=""):
    ledger = Ledger(CACHE)
    return ledger, [Conversation(ledger, 29_000, caller).turn(0).turn(0) for _ in range(3)]


def keep_busy(conversations, start, end):
    for now in range(start, end, 50):
        for conversation in conversations:
            conversation.turn(now)


def test_one_shot_requests_hold_no_place():
    ledger = Ledger(CACHE)
    for _ in range(20):
        Conversation(ledger, 60_000).turn(0, called_tool=False)
    assert (ledger.census(0).live, ledger.census(0).usage) == (0, 0)


def test_a_first_turn_that_calls_a_tool_holds_its_place_only_briefly():
    ledger = Ledger(CACHE)
    Conversation(ledger, 60_000).turn(0)
    assert [ledger.census(now).live for now in (1, rules.HOLD_AFTER_FIRST_CALL_S)] == [1, 0]


def test_a_shared_prefix_counts_once_unless_the_salts_differ():
    def admitted(salts):
        ledger = Ledger(CACHE)
        return sum(Conversation(ledger, 23_000, system_tokens=20_000, salt=s).ask(0) for s in salts)

    assert admitted([""] * 20) == 20
    assert admitted(map(str, range(20))) == 3


def test_a_prompt_larger_than_the_limit_runs_alone():
    ledger = Ledger(CACHE)
    assert Conversation(ledger, 95_000).ask(0)


def test_those_waiting_go_in_order_as_places_expire():
    ledger, live = full()
    first, second = Conversation(ledger, 29_000), Conversation(ledger, 29_000)
    assert not first.ask(1) and not second.ask(2)
    assert ledger.census(2).demand > 1.4
    keep_busy(live[1:], 50, 101)
    assert ledger.admit_waiting(rules.HOLD_AFTER_CALL_S - 1) == []
    assert ledger.admit_waiting(rules.HOLD_AFTER_CALL_S) == [first.ticket]


def test_a_conversation_that_waited_keeps_its_place_after_an_answer():
    ledger, _ = full()
    waiting = Conversation(ledger, 29_000)
    waiting.previous_turn = next(_keys)
    assert not waiting.ask(1)
    assert ledger.admit_waiting(200) == [waiting.ticket]
    waiting.finish(201, called_tool=False)
    assert ledger.census(202).live == 1


def test_a_follow_up_to_what_seemed_a_one_shot_request_does_not_queue():
    ledger = Ledger(CACHE)
    chat = Conversation(ledger, 29_000).turn(0, called_tool=False)
    Conversation(ledger, 70_000).turn(1)
    assert chat.ask(2)


def test_a_request_that_was_sent_away_keeps_its_turn():
    ledger, live = full()
    first, second = Conversation(ledger, 29_000), Conversation(ledger, 29_000)
    assert not first.ask(1) and not second.ask(2)
    keep_busy(live[1:], 50, 101)
    ledger.stop_waiting(first.ticket, hold_until=125)
    assert ledger.admit_waiting(121) == [], "the free place is held for the retry"
    assert first.ask(122)


def test_one_that_never_returns_stops_blocking_the_others():
    ledger, _ = full()
    first, second = Conversation(ledger, 29_000), Conversation(ledger, 29_000)
    assert not first.ask(1) and not second.ask(2)
    ledger.stop_waiting(first.ticket, hold_until=125)
    assert ledger.admit_waiting(126) == [second.ticket]


def test_smaller_requests_pass_a_large_one_but_cannot_starve_it():
    ledger = Ledger(CACHE)
    Conversation(ledger, 60_000).turn(0).turn(0)
    assert not Conversation(ledger, 50_000).ask(0)
    Conversation(ledger, 10_000).turn(1, called_tool=False)
    late = rules.RESERVE_AFTER_S + 1
    assert not Conversation(ledger, 10_000).ask(late)
    Conversation(ledger, 1_000).turn(late)
    assert ledger.census(late).live == 1, "the small one ran without taking a place"


def test_in_a_long_queue_smaller_requests_pass_each_new_first_one():
    ledger = Ledger(CACHE)
    Conversation(ledger, 60_000).turn(0).turn(0)
    first, second, smaller = (Conversation(ledger, size) for size in (55_000, 55_000, 20_000))
    assert not first.ask(0) and not second.ask(1)
    assert not smaller.ask(rules.RESERVE_AFTER_S + 1)
    assert ledger.admit_waiting(rules.HOLD_AFTER_CALL_S) == [first.ticket, smaller.ticket]


def test_endless_conversations_do_not_starve_a_waiting_one():
    ledger, live = full()
    waiting = Conversation(ledger, 29_000)
    assert not waiting.ask(0)
    end = int(rules.ROTATE_AFTER_S)
    keep_busy(live, 0, end)
    assert ledger.admit_waiting(end) == []
    live[0].turn(end + 1)
    assert ledger.admit_waiting(end + 1) == [waiting.ticket]
    assert not live[0].ask(end + 2)
    keep_busy(live[1:], end + 3, end + 200)
    assert ledger.admit_waiting(end + 200) == [], "one swap at a time"


def test_a_higher_priority_or_a_key_with_fewer_places_gets_the_next_place():
    for claim in ({"caller": "script", "priority": 1}, {"caller": "person"}):
        ledger, live = full("script")
        assert not Conversation(ledger, 29_000, "script").ask(0)
        later = Conversation(ledger, 29_000, **claim)
        assert not later.ask(1)
        live[0].turn(2)
        assert ledger.admit_waiting(2) == [later.ticket]


def test_a_live_conversation_never_waits_even_after_a_long_pause_or_a_compaction():
    ledger, (paused, compacted, growing) = full()
    keep_busy([compacted, growing], 50, 151)
    Conversation(ledger, 29_000).turn(150)
    assert not Conversation(ledger, 29_000).ask(150)
    compacted.ids, compacted.previous_turn = [next(_keys)] * 20_000, 0
    growing.ids += [1] * 5_000
    for conversation in (compacted, growing, paused):
        conversation.turn(160)
    assert ledger.census(160).usage <= 1, "the longest idle one lost its place"

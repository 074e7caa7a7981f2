"""The `/admin` routes, usage and budgets, through the real stages and two Ingress replicas."""

import asyncio
import csv
from datetime import UTC, datetime

import httpx
import pytest
import sqlalchemy as sa

from app.admission import owner
from tests.stages.admin import HOSTILE, KEYS, Replica, use_keys
from tests.stages.doubles import Cluster, until
from tests.support import HELLO, WEATHER

CHAT = "/v1/chat/completions"


class Site:
    async def start(self, folder):
        self.cluster, self.folder = await Cluster.start(cache_tokens=10_000), folder
        self.first = Replica(self.cluster, folder)
        self.second = Replica(self.cluster, folder, self.first.peers)
        return self

    async def ask(self, key, path, body=None, method=None, via=None, **headers):
        transport = httpx.ASGITransport((via or self.first).application)
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
            method = method or ("GET" if body is None else "POST")
            return await http.request(method, path, json=body, headers={"x-api-key": key} | headers)

    async def get(self, key, path):
        return (await self.ask(key, path)).raise_for_status().json()

    def chat(self, key, session="", words=0, **options):
        body = {"messages": HELLO, "replay": {"token_ids": self.cluster.answer(20)}}
        if session:
            messages = [{"role": "user", "content": session + " word" * words}]
            body |= {"messages": messages, "tools": [WEATHER]}
            options["x_session_id"] = session
        return self.ask(key, CHAT, body, **options)


@pytest.fixture
async def site(tmp_path, monkeypatch):
    use_keys(tmp_path, monkeypatch, KEYS + "- {name: old, key: old, expires: 2020-01-31}\n")
    monkeypatch.setattr(owner, "POLL_PERIOD_S", 0.01)
    return await Site().start(tmp_path)


async def test_usage_adds_up_over_replicas_and_a_key_sees_only_its_own(site):
    usage = (await site.chat("alice")).json()["usage"]
    await site.chat("alice", via=site.second)
    await site.chat("mallory")
    await site.second.application.meter.flush()
    (row,) = (await site.get("alice", "/admin/usage"))["rows"]
    assert (row["key"], row["day"]) == ("alice", str(datetime.now(UTC).date()))
    assert (row["requests"], row["refusals"]) == (2, 0)
    assert row["prompt_tokens"] == 2 * usage["prompt_tokens"]
    assert row["completion_tokens"] == 2 * usage["completion_tokens"] > row["reasoning_tokens"] > 0
    site.first = Replica(site.cluster, site.folder)  # as after a restart
    by_key = (await site.get("root", "/admin/usage?by=key"))["rows"]
    assert [(row["key"], row["requests"]) for row in by_key] == [(HOSTILE, 1), ("alice", 2)]
    assert (await site.get("mallory", "/admin/usage"))["budgets"] == []
    assert (await site.ask("mallory", "/admin/usage?key=alice")).status_code == 403
    assert b"Hello" not in (site.folder / "store.db").read_bytes()


async def test_a_running_requests_tokens_are_counted_before_it_ends(site):
    body = {"messages": HELLO, "replay": {"token_ids": site.cluster.answer(5_000)}}
    running = asyncio.create_task(site.ask("alice", CHAT, body))
    activity = site.first.application.activity
    await until(lambda: any(r.tokens["completion"] for r in activity.listing(None).requests))
    site.first.application.tick(1)
    (row,) = (await site.get("alice", "/admin/usage"))["rows"]
    assert (row["requests"], row["completion_tokens"] > 0, running.done()) == (0, True, False)
    running.cancel()


async def test_usage_waits_in_memory_while_the_database_is_down(site):
    def refuse(*_):
        raise OSError("the disk is full")

    await site.chat("alice")
    sa.event.listen(site.first.store._engine, "begin", refuse)
    assert (await site.ask("alice", "/admin/usage")).status_code == 503
    assert (await site.chat("alice")).status_code == 200
    assert "database is down" in (await site.get("alice", "/admin/status"))["advice"][0]["problem"]
    sa.event.remove(site.first.store._engine, "begin", refuse)
    assert (await site.get("alice", "/admin/usage"))["rows"][0]["requests"] == 2


async def test_a_spreadsheet_gets_names_as_text(site):
    await site.chat("mallory")
    reply = await site.ask("root", "/admin/usage?format=csv")
    (row,) = csv.DictReader(reply.content.decode("utf-8-sig").splitlines())
    assert (row["key"], row["requests"]) == (f"'{HOSTILE}", "1")


@pytest.mark.parametrize(
    ("query", "field"),
    [
        ("from=May", "from"),
        ("from=2026-02-02&to=2026-02-01", "from"),
        ("by=week", "by"),
        ("x=1", "x"),
    ],
)
async def test_a_bad_query_names_its_field(site, query, field):
    reply = await site.ask("root", f"/admin/usage?{query}")
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)


async def test_only_an_admin_deletes_usage_and_only_of_named_days(site):
    await site.chat("alice")
    path = "/admin/usage?from=2000-01-01&to=2999-01-01"
    assert (await site.ask("alice", path, method="DELETE")).status_code == 403
    assert (await site.ask("root", "/admin/usage", method="DELETE")).status_code == 400
    assert (await site.ask("root", path, method="DELETE")).json() == {"deleted_rows": 1}
    assert (await site.get("root", path))["rows"] == []


async def test_a_spent_budget_is_a_429_on_every_replica_until_the_month_ends(site):
    now = [datetime(2026, 12, 31, 23, 59, tzinfo=UTC)]
    meters = [replica.application.meter for replica in (site.first, site.second)]
    for meter in meters:
        meter.now = lambda: now[0]
    while (await site.chat("alice", "big", 9_000)).status_code == 200:
        pass
    for meter in meters:
        await meter.flush()
    refusal = await site.chat("alice", via=site.second)
    assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "60")
    assert "100000 tokens (tokens_per_month). It renews on 2027-01-01" in refusal.text
    usage = await site.get("alice", "/admin/usage")
    assert 100_000 <= usage["budgets"][0]["spent"] < 110_000 and usage["rows"][0]["refusals"] == 1
    assert (await site.chat("mallory")).status_code == 200
    now[0] = datetime(2027, 1, 1, tzinfo=UTC)
    assert (await site.chat("alice")).status_code == 200


async def test_an_expired_key_is_told_so(site):
    reply = await site.chat("old")
    assert reply.status_code == 401 and "expired on 2020-01-31" in reply.text


async def test_sessions_show_who_works_and_who_waits_and_ending_one_frees_its_place(site):
    for name in "ab":
        await site.chat("alice", name, 3_300, user_agent="claude-cli/2.1 (external, cli)")
    assert (await site.chat("alice", "c", 3_300, via=site.second)).status_code == 429
    waiting, first, _ = (await site.get("root", "/admin/sessions"))["sessions"]
    assert (waiting["state"], waiting["position"], "full" in waiting["reason"]) == (
        "waiting",
        1,
        True,
    )
    assert (first["key"], first["client"], first["hit_rate"]) == ("alice", "claude-cli/2.1", 0)
    assert first["tokens"] > 3_300 and first["tokens_per_s"] > 0 and first["engine"]
    requests = (await site.get("alice", "/admin/sessions"))["requests"]
    assert [row["error"] for row in requests] == ["server_full", "", ""]
    assert await site.get("mallory", "/admin/sessions") == {"sessions": [], "requests": []}
    status = await site.get("mallory", "/admin/status")
    assert "1 new session is waiting" in status["advice"][0]["problem"] and status["healthy"]
    assert "alice" not in str(status)

    path = f"/admin/sessions/{first['id']}/end"
    assert (await site.ask("mallory", path, {})).status_code == 404
    assert (await site.ask("alice", path, {})).json()["ended"]
    assert (await site.chat("alice", "c", 3_300)).status_code == 200
    await until(
        lambda: int(first["id"], 16) not in site.cluster.engines[0].service._residents.placed
    )
    assert (await site.chat("alice", "a", 3_300)).status_code == 429


@pytest.mark.parametrize("what", ["requests", "sessions"])
async def test_a_request_on_another_replica_is_cancelled_by_its_key_and_by_no_other(site, what):
    core = site.cluster.engines[0].core
    core.paused = True
    running = asyncio.create_task(site.chat("alice", "a", via=site.second))
    await until(lambda: core.sequences)
    (row,) = (await site.get("alice", "/admin/sessions"))[what]
    path = f"/admin/{what}/{row['id']}/{'cancel' if what == 'requests' else 'end'}"
    assert (await site.ask("mallory", path, {})).status_code == 404
    assert (await site.ask("alice", path, {})).status_code == 200
    assert (await running).json()["error"]["code"] == "cancelled"
    await until(lambda: not core.sequences)


async def test_a_stage_that_is_loading_is_named_with_what_to_do(site):
    site.first.peers.states["Engine"] = {"starting": 1}
    status = await site.get("root", "/admin/status")
    assert not status["healthy"] and "No Engine replica" in status["advice"][0]["problem"]
    assert "One is starting" in status["advice"][0]["action"]


async def test_only_an_admin_drains_and_the_status_says_so(site):
    await site.chat("alice", "a")
    path = f"/admin/engines/{site.cluster.engines[0].name}/drain"
    assert (await site.ask("alice", path, {})).status_code == 403
    assert (await site.ask("root", "/admin/engines/none/drain", {})).status_code == 404
    assert (await site.ask("root", path, {})).status_code == 200
    assert "is draining" in (await site.get("root", "/admin/status"))["advice"][0]["problem"]
    await site.ask("root", path, method="DELETE")
    assert (await site.get("root", "/admin/status"))["advice"] == []

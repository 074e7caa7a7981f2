"""The quotas of several Ingress replicas, on a clock that the test moves."""

import asyncio

import pytest

from app.ingress.access import peers, quotas
from app.ingress.access.keys import Keys
from app.ingress.access.quotas import OverQuota, Quotas

FILE = """
- {name: metered, key: a, tokens_per_minute: 600}
- {name: narrow, key: b, max_open_requests: 2}
- {name: free, key: c}
"""


class Cluster:
    def __init__(self, runner):
        self.keys, self.now, self.runner = Keys(False), 0.0, runner

    def replica(self):
        return Quotas(self.keys, lambda: self.now)

    def refusal(self, replica, name):
        """Opens a request. Returns the refusal, if there is one."""
        try:
            return self.runner.run(replica.acquire(self.keys.by_name[name]))
        except OverQuota as error:
            return error

    def remaining_tokens(self, replica):
        headers = dict(replica.headers(self.keys.by_name["metered"]))
        return int(headers[b"x-ratelimit-remaining-tokens"])


def exchange_reports(*replicas):
    for report in [replica.report() for replica in replicas]:
        for replica in replicas:
            replica.receive(report)


@pytest.fixture
def cluster(keys_file, monkeypatch):
    keys_file.write_text(FILE)
    monkeypatch.setattr(quotas, "OPEN_GRACE_S", 0)
    with asyncio.Runner() as runner:
        yield Cluster(runner)


def test_a_key_that_overspends_waits_for_as_long_as_retry_after_says(cluster):
    replica = cluster.replica()
    replica.charge("metered", 1_500)
    refusal = cluster.refusal(replica, "metered")
    assert (refusal.status, refusal.param, refusal.retry_after_s) == (429, "tokens_per_minute", 91)
    assert not cluster.refusal(replica, "free")
    cluster.now = 89
    assert cluster.refusal(replica, "metered")
    cluster.now = 91
    assert not cluster.refusal(replica, "metered")


def test_a_greedy_key_gets_its_rate_in_all_and_not_on_each_replica(cluster):
    replicas, spent = [cluster.replica() for _ in range(3)], 0
    for tick in range(4 * 600):
        cluster.now = tick * peers.REPORT_PERIOD_S
        for replica in replicas:
            if not cluster.refusal(replica, "metered"):
                replica.charge("metered", 50)
                spent += 50
        exchange_reports(*replicas)
    assert spent == pytest.approx(10 * 600 + 600, abs=3 * 50)  # ten minutes, and the first burst


def test_lost_repeated_and_late_reports_change_nothing(cluster):
    sender, receiver = cluster.replica(), cluster.replica()
    exchange_reports(sender, receiver)
    reports = []
    for _ in range(3):
        sender.charge("metered", 100)
        reports.append(sender.report())
    for report in (reports[2], reports[0], reports[2]):
        receiver.receive(report)
    assert cluster.remaining_tokens(receiver) == 300


def test_a_new_replica_takes_over_the_accounts_and_keeps_them_when_the_old_one_dies(cluster):
    old, new = cluster.replica(), cluster.replica()
    old.charge("metered", 1_000)
    cluster.now = 60
    exchange_reports(old, new)
    assert cluster.remaining_tokens(new) == cluster.remaining_tokens(old) == 200
    cluster.now = 70
    assert cluster.remaining_tokens(new) == 300


def test_charges_from_before_the_replicas_hear_each_other_add_up_once(cluster):
    replicas = [cluster.replica() for _ in range(3)]
    replicas[0].charge("metered", 300)
    replicas[1].charge("metered", 200)
    exchange_reports(*replicas[:2])
    replicas[2].charge("metered", 50)
    for _ in range(2):
        exchange_reports(*replicas)
        assert list(map(cluster.remaining_tokens, replicas)) == [50] * 3


def test_open_requests_count_on_every_replica_until_theirs_falls_silent(cluster):
    first, second = cluster.replica(), cluster.replica()
    assert not cluster.refusal(first, "narrow") and not cluster.refusal(second, "narrow")
    exchange_reports(first, second)
    assert cluster.refusal(second, "narrow").param == "max_open_requests"
    cluster.now = quotas.PEER_EXPIRY_S + 1
    assert not cluster.refusal(second, "narrow")


def test_a_client_at_its_limit_is_not_refused_for_a_request_that_has_ended(cluster, monkeypatch):
    monkeypatch.setattr(quotas, "OPEN_GRACE_S", 30)
    first, second, key = cluster.replica(), cluster.replica(), cluster.keys.by_name["narrow"]

    async def run():
        await first.acquire(key)
        await first.acquire(key)
        exchange_reports(first, second)
        first.release(key)
        next_request = asyncio.create_task(second.acquire(key))
        await asyncio.sleep(0)
        assert not next_request.done()
        exchange_reports(first, second)
        await next_request

    asyncio.run(run())


def test_reports_go_on_after_one_hangs_and_one_fails(cluster, monkeypatch):
    monkeypatch.setattr(peers, "REPORT_PERIOD_S", 0.001)
    sender, receiver = cluster.replica(), cluster.replica()

    async def run():
        delivered = asyncio.Event()

        async def send(report):
            sender.charge("metered", 100)
            if report.number == 1:
                await asyncio.Future()
            if report.number == 2:
                raise ConnectionError
            receiver.receive(report)
            delivered.set()

        sharing = asyncio.create_task(peers.share_quotas(cluster.keys, sender, send))
        await asyncio.wait_for(delivered.wait(), 30)
        sharing.cancel()

    asyncio.run(run())
    assert cluster.remaining_tokens(receiver) <= 400

"""The whole Ingress over the real stages, with a store and named keys."""

import sqlalchemy as sa

from app.ingress.access.anonymous import AnonymousAccess
from app.ingress.http.application import Application
from app.store.store import Store
from tests.unit.ingress.harness import LocalCluster

HOSTILE = "=1+1<img src=x onerror=alert(1)>"
KEYS = f"""
- {{name: root, key: root, admin: true}}
- {{name: alice, key: alice, tokens_per_month: 100000}}
- {{name: '{HOSTILE}', key: mallory}}
"""


class Replica:
    def __init__(self, cluster, folder, peers=None):
        url = sa.URL.create("sqlite", database=str(folder / "store.db"))
        self.store, self.peers = Store(url, cluster.kimi.settings), peers or LocalCluster([])
        self.application = Application(
            cluster.kimi.settings,
            cluster.stages,
            self.store,
            self.peers,
            AnonymousAccess(cluster.kimi.settings),
        )
        self.peers.ingresses.append(self)


def use_keys(folder, monkeypatch, text=KEYS):
    (folder / "keys.yaml").write_text(text)
    monkeypatch.setenv("KIMI_API_KEYS_FILE", str(folder / "keys.yaml"))
    monkeypatch.delenv("KIMI_API_KEYS", raising=False)

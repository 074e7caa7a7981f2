"""Every test here runs on SQLite and on a real PostgreSQL."""

import pytest
import sqlalchemy as sa

from tests.unit.store.postgres import running_postgres
from tests.unit.store.server import Site


@pytest.fixture(scope="session")
def postgres():
    with running_postgres() as postgres:
        yield postgres


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request, tmp_path):
    if request.param == "sqlite":
        return sa.URL.create("sqlite", database=str(tmp_path / "state" / "store.db"))
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
def site(url, monkeypatch):
    monkeypatch.setenv("KIMI_API_KEYS", "mine,theirs")
    with Site(url) as site:
        yield site


@pytest.fixture
def server(site):
    return site.start()


@pytest.fixture
def client(server):
    return server.openai()

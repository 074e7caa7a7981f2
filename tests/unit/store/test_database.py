"""What is kept, for how long, and in what format."""

import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from app.protocol.errors import ConfigError
from app.store.database import URL_VARIABLE, store_url
from app.store.tables import metadata
from tests.support import DATA
from tests.unit.store.server import Site
from tests.unit.store.test_responses import create, user

DAY_S = 86_400
only_sqlite = pytest.mark.parametrize("url", ["sqlite"], indirect=True)


def test_the_migrations_give_the_tables_that_the_code_uses(site):
    servers = [site.start() for _ in range(3)]
    with ThreadPoolExecutor() as pool:
        assert set(pool.map(lambda s: s.http.get("/files").status_code, servers)) == {200}
    with site.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


def test_a_database_of_format_1_is_still_read(tmp_path, monkeypatch):
    monkeypatch.setenv("KIMI_API_KEYS", "mine")
    path = shutil.copy(DATA / "store-format-1.db", tmp_path)
    with Site(sa.URL.create("sqlite", database=path)) as site:
        client = site.start(store_days=36_500).openai()
        create(client, "Three.", previous_response_id=f"resp_{2:032}")
        assert all(
            text in site.model.prompt for text in ("One.", "Thought 1.", "Two.", "Answer 2.")
        )
        create(client, "Again.", conversation=f"conv_{3:032}")
        assert "In a conversation." in site.model.prompt
        assert client.files.content(client.files.list().data[0].id).content == b"In a file."


def test_a_newer_format_is_refused_and_left_alone(site, client):
    first = create(client, "One.")
    with site.engine.begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '2'")
    older = site.start().openai()
    with pytest.raises(openai.InternalServerError, match=r"has format 2.*up to 1"):
        older.responses.delete(first.id)
    assert create(older, "Two.", store=False).status == "completed" and not site.is_empty()


@pytest.mark.parametrize("url", ["postgresql"], indirect=True)
def test_while_the_database_is_down_only_requests_that_need_it_fail(site, client, postgres):
    first = create(client, "One.")
    postgres.stop()
    try:
        with pytest.raises(openai.InternalServerError, match="down or full") as caught:
            create(client, "Two.")
        assert caught.value.status_code == 503 and len(site.model.jobs) == 1
        assert create(client, "Two.", store=False).status == "completed"
    finally:
        postgres.start()
    assert client.responses.retrieve(first.id) == first


@only_sqlite
def test_a_full_database_gives_a_503_and_loses_nothing(site, server, client):
    def stay_small(connection):
        connection.exec_driver_sql("PRAGMA max_page_count=40")

    first = create(client, "One.")
    sa.event.listen(server.store._engine, "begin", stay_small)
    with pytest.raises(openai.InternalServerError, match="down or full"):
        client.files.create(file=("a", bytes(1 << 20)), purpose="user_data")
    assert client.responses.retrieve(first.id) == first and not client.files.list().data


@only_sqlite
def test_the_file_is_private_and_holds_no_trace_of_what_was_deleted(url, client):
    path, kept = Path(url.database), create(client, "Keep this.")
    secret = create(client, "A secret. " * 2_000, instructions="A secret.")
    assert [stat.S_IMODE(p.stat().st_mode) for p in (path, path.parent)] == [0o600, 0o700]
    assert b"A secret." in path.read_bytes()
    client.responses.delete(secret.id)
    assert not any(b"A secret." in file.read_bytes() for file in path.parent.iterdir())
    assert client.responses.retrieve(kept.id) == kept


def test_content_expires_but_a_conversation_lives_from_its_last_turn(site, server, client):
    response, talk = create(client, "One."), client.conversations.create(items=[user("Two.")])
    client.files.create(file=("a.txt", b"Three."), purpose="user_data")
    site.skipped_s = 29 * DAY_S
    create(client, "Four.", conversation=talk.id, store=False)
    assert client.responses.retrieve(response.id) == response
    site.skipped_s = 31 * DAY_S
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(response.id)
    assert not client.files.list().data
    server.call(server.store.expire())
    assert len(client.conversations.items.list(talk.id).data) == 4
    site.skipped_s = 60 * DAY_S
    server.call(server.store.expire())
    assert site.is_empty()


def test_a_key_over_its_limit_is_refused_before_it_generates_and_others_are_not(site):
    server = site.start(store_bytes_per_key=10_000)
    with pytest.raises(openai.BadRequestError, match="store_bytes_per_key"):
        server.openai().files.create(file=("a", bytes(10_001)), purpose="user_data")
    large = create(client := server.openai(), "word " * 2_000)
    with pytest.raises(openai.BadRequestError, match="store_bytes_per_key"):
        create(client, "More.")
    assert len(site.model.jobs) == 1
    create(server.openai("theirs"), "More.")
    client.responses.delete(large.id)
    create(client, "More.")


@pytest.mark.parametrize("turns", [30, pytest.param(200, marks=pytest.mark.soak)])
def test_a_chain_takes_space_in_proportion_to_its_length(site, client, turns):
    previous, used = None, []
    for turn in range(1, turns + 1):
        previous = create(client, f"Turn {turn}.", previous_response_id=previous).id
        if turn in (turns // 2, turns):
            used.append(int(site.used_bytes()))
    assert used[1] < 2.05 * used[0]


def test_a_history_that_is_sent_again_is_kept_once(site, server, client):
    history = [user("word " * 4_000)]
    with ThreadPoolExecutor() as pool:
        responses = list(pool.map(lambda i: create(client, [*history, user(f"{i}")]), range(8)))
        assert site.used_bytes() < 2 * 20_000
        list(pool.map(lambda response: client.responses.delete(response.id), responses[1:]))
    assert len(client.responses.input_items.list(responses[0].id).data) == 2
    client.responses.delete(responses[0].id)
    assert site.is_empty()


@pytest.mark.parametrize(
    "value", ["", "mysql://me:secret@host/db", "sqlite://", "postgresql://a:secret@b:c"]
)
def test_a_wrong_url_is_refused_without_being_shown(monkeypatch, value):
    monkeypatch.setenv(URL_VARIABLE, value)
    with pytest.raises(ConfigError, match=URL_VARIABLE) as caught:
        store_url()
    assert "secret" not in str(caught.value)


def test_the_default_is_in_the_users_state_folder(monkeypatch):
    monkeypatch.delenv(URL_VARIABLE, raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", "/state")
    assert store_url().database == "/state/kimi-serve/store.db"

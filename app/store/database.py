"""Finding the database, connecting to it, and bringing it to this release's format."""

import os
import threading
from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

from app.protocol.errors import ConfigError

URL_VARIABLE = "KIMI_STORE_URL"
CONNECTIONS = 4
TIMEOUT_S = 10
_MIGRATION_LOCK = 0x6B696D69  # any number, for PostgreSQL's advisory lock
_alembic_lock = threading.Lock()  # it keeps its context in globals


class NewerFormat(Exception):
    """A later release has migrated the database."""


def store_url() -> sa.URL:
    """The variable's URL, or a file in the user's state folder."""
    text = os.environ.get(URL_VARIABLE)
    if text is None:
        state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
        return sa.URL.create("sqlite", database=str(Path(state, "kimi-serve", "store.db")))
    try:
        url = sa.make_url(text.strip())
    except (sa.exc.ArgumentError, ValueError):
        url = sa.URL.create("")
    if url.drivername in ("postgres", "postgresql", "postgresql+psycopg"):
        return url.set(drivername="postgresql+psycopg")
    if url.drivername == "sqlite" and url.database not in (None, "", ":memory:") and not url.host:
        return url.set(database=os.path.abspath(os.path.expanduser(url.database or "")))
    # The message leaves the value out, since it may hold a password.
    raise ConfigError(
        f"{URL_VARIABLE} must be postgresql://USER:PASSWORD@HOST/NAME or sqlite:///PATH"
    )


def make_engine(url: sa.URL) -> sa.Engine:
    """Connects only when it is first used."""
    if url.drivername == "sqlite":
        engine = sa.create_engine(url, connect_args={"timeout": TIMEOUT_S}, hide_parameters=True)
        # Deleted content is overwritten and its pages are given back. A write-ahead log would keep
        # a copy, so the journal stays in its default mode.
        pragmas = "PRAGMA secure_delete=ON; PRAGMA auto_vacuum=FULL; PRAGMA synchronous=EXTRA"
        sa.event.listen(engine, "connect", lambda connection, _: connection.executescript(pragmas))
        return engine
    defaults = {"connect_timeout": str(TIMEOUT_S // 2), "tcp_user_timeout": str(TIMEOUT_S * 1000)}
    return sa.create_engine(
        url.update_query_dict(defaults | dict(url.query)),
        pool_size=CONNECTIONS,
        max_overflow=0,
        pool_pre_ping=True,
        hide_parameters=True,
    )


def migrate(engine: sa.Engine) -> None:
    """Any number of replicas may call this at once."""
    config = Config()
    config.set_main_option("script_location", "app.store:migrations")
    if engine.name == "sqlite":
        _create_private(Path(str(engine.url.database)))
    with _alembic_lock, engine.begin() as connection:
        if engine.name == "sqlite":
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        else:
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
        known = [script.revision for script in ScriptDirectory.from_config(config).walk_revisions()]
        found = MigrationContext.configure(connection).get_current_revision()
        if found not in (None, *known):
            raise NewerFormat(
                f"The store has format {found}, and this release reads formats up to {known[0]}. "
                "Run the newer release, or restore a backup."
            )
        config.attributes["connection"] = connection
        command.upgrade(config, "head")


def _create_private(path: Path) -> None:
    """SQLite gives its journal the same mode. Closing a file drops this process's locks on it, so
    one that exists is not opened."""
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)

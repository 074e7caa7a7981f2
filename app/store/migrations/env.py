"""Alembic runs this, on the connection that `app.store.database` has locked."""

from alembic import context

context.configure(connection=context.config.attributes["connection"])
context.run_migrations()

"""The tables of the newest format. A change here needs a migration."""

import sqlalchemy as sa

metadata = sa.MetaData()

# Every write first locks its owner's row, so one owner's writes happen one at a time.
owners = sa.Table(
    "owners",
    metadata,
    sa.Column("owner", sa.Text, primary_key=True),
    sa.Column("bytes", sa.BigInteger, nullable=False),
)

# Clients resend their history and their tools in every turn, so equal bytes are kept once.
contents = sa.Table(
    "contents",
    metadata,
    sa.Column("owner", sa.Text, primary_key=True),
    sa.Column("digest", sa.LargeBinary, primary_key=True),
    sa.Column("holders", sa.Integer, nullable=False),  # how many records have it
    sa.Column("data", sa.LargeBinary, nullable=False),
)

# `Record` explains the columns.
records = sa.Table(
    "records",
    metadata,
    sa.Column("number", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("owner", sa.Text, nullable=False),
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("id", sa.Text, nullable=False),
    sa.Column("parent", sa.Text, nullable=False),
    sa.Column("previous", sa.Text, nullable=False),
    sa.Column("fields", sa.LargeBinary, nullable=False),
    sa.Column("digests", sa.LargeBinary, nullable=False),
    sa.Column("written_at", sa.Double),
    sa.Column("expires_at", sa.Double),
    sa.Column("due_at", sa.Double),
    sa.Index("records_by_id", "owner", "id"),
    sa.Index("records_by_parent", "owner", "parent", "kind", "number"),
    sa.Index("records_by_age", "written_at"),
    sa.Index("records_by_expiry", "expires_at"),
    sa.Index("records_by_due_time", "due_at"),
)

# Counts only, by the day in UTC and the key's name. They never expire.
usage = sa.Table(
    "usage",
    metadata,
    sa.Column("day", sa.Date, primary_key=True),
    sa.Column("key_name", sa.Text, primary_key=True),
    sa.Column("model", sa.Text, primary_key=True),
    sa.Column("requests", sa.BigInteger, nullable=False),
    sa.Column("prompt_tokens", sa.BigInteger, nullable=False),
    sa.Column("cached_tokens", sa.BigInteger, nullable=False),
    sa.Column("completion_tokens", sa.BigInteger, nullable=False),
    sa.Column("reasoning_tokens", sa.BigInteger, nullable=False),
    sa.Column("refusals", sa.BigInteger, nullable=False),
    sa.Column("waited_ms", sa.BigInteger, nullable=False),
)

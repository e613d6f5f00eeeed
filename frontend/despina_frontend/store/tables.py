"""The tables, as the newest migration leaves them."""

import sqlalchemy as sa

VERSION = "2"
VERSION_TABLE = "despina_version"

metadata = sa.MetaData()

# Bodies are JSON in plain text, since PostgreSQL's jsonb refuses a NUL and reorders a schema's properties.
responses = sa.Table(
    "despina_responses",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("owner", sa.Text, nullable=False),
    sa.Column("created_at", sa.BigInteger, nullable=False, index=True),
    sa.Column("is_running", sa.Boolean, nullable=False),
    sa.Column("body", sa.Text, nullable=False),
    sa.Column("events", sa.LargeBinary),  # A background response's stream, as deflated JSON.
)

# A response has its own copy of the turns before it, so that it outlives them.
items = sa.Table(
    "despina_items",
    metadata,
    sa.Column("response_id", sa.Text, sa.ForeignKey(responses.c.id, ondelete="CASCADE"), primary_key=True),
    sa.Column("is_output", sa.Boolean, primary_key=True),
    sa.Column("position", sa.Integer, primary_key=True),
    sa.Column("id", sa.Text, nullable=False, index=True),
    sa.Column("body", sa.Text, nullable=False),
)

# Pictures that were asked for as URLs. Whoever has the name may read one.
files = sa.Table(
    "despina_files",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("expires_at", sa.BigInteger, nullable=False, index=True),
    sa.Column("content", sa.LargeBinary, nullable=False),
)

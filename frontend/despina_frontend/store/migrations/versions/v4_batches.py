"""Uploaded files, batches, and what a background response needs to be run again."""

import sqlalchemy as sa
from alembic import op

revision = "4"
down_revision = "3"


def upgrade() -> None:
    op.create_table(
        "despina_uploads",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("owner", sa.Text, nullable=False, index=True),
        sa.Column("filename", sa.Text, nullable=False),
        sa.Column("purpose", sa.Text, nullable=False),
        sa.Column("size", sa.BigInteger, nullable=False),
        sa.Column("created_at", sa.BigInteger, nullable=False),
        sa.Column("expires_at", sa.BigInteger, index=True),
        sa.Column("content_id", sa.Text, nullable=False),
        sa.Column("is_whole", sa.Boolean, nullable=False),
    )
    op.create_table(
        "despina_chunks",
        sa.Column("content_id", sa.Text, primary_key=True),
        sa.Column("start", sa.BigInteger, primary_key=True),
        sa.Column("data", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "despina_batches",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("owner", sa.Text, nullable=False, index=True),
        sa.Column("input_file_id", sa.Text, nullable=False, index=True),
        sa.Column("stops_at", sa.BigInteger, nullable=False),
        sa.Column("ended_at", sa.BigInteger, index=True),
        sa.Column("record", sa.Text, nullable=False),
        sa.Column("answered", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "despina_resumable",
        sa.Column("response_id", sa.Text, sa.ForeignKey("despina_responses.id", ondelete="CASCADE"), primary_key=True),
        sa.Column("num_restarts", sa.Integer, nullable=False),
        sa.Column("request", sa.LargeBinary, nullable=False),
    )

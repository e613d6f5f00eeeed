"""Stored responses and files, in SQLite or PostgreSQL. SQLAlchemy is imported only when the store is opened."""

CUT_OFF = {"code": "server_error", "message": "The server stopped before this response was finished."}
"""The `error` of a response whose frontend died."""

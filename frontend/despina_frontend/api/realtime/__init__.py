"""The Realtime API: a spoken conversation over a WebSocket."""

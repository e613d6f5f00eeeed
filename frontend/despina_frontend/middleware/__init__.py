"""ASGI middleware, and the settings and drain state that it shares. The command line imports this, so it is light."""

from dataclasses import dataclass, field

REQUEST_SECONDS = 3600


@dataclass
class Policy:
    api_keys: list[str] = field(default_factory=list, repr=False)
    cors_origins: list[str] = field(default_factory=list)
    request_seconds: int = REQUEST_SECONDS
    """0 means no deadline."""
    allowed_hosts: list[str] = field(default_factory=list)
    aliases: dict[str, str] = field(default_factory=dict)
    served_names: list[str] = field(default_factory=list)
    admin_key: str = field(default="", repr=False)
    is_draining: bool = False
    open_requests: int = 0
    """Requests that began before a drain, which waits for them."""

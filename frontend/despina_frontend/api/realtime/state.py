"""What the parts of a session share."""

from dataclasses import dataclass, field

from despina_frontend.api.realtime.connection import Connection, Tasks
from despina_frontend.api.realtime.conversation import Conversation
from despina_frontend.api.realtime.models import Models
from despina_frontend.api.realtime.schema import SessionSettings
from despina_frontend.triton.gateway import Gateway


@dataclass
class SessionState:
    gateway: Gateway
    connection: Connection
    conversation: Conversation
    settings: SessionSettings
    models: Models
    cache_salt: str
    tasks: Tasks = field(default_factory=Tasks)

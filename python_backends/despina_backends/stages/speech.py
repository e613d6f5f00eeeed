"""What the stages that give a chat's reply its sound share."""

from despina_backends.core.options import Options
from despina_backends.stages.adapter import EngineStage
from despina_backends.stages.base import Reply
from despina_backends.tts.scheduler import ReplyBatch
from despina_wire.events import Event
from despina_wire.tts import SpokenReply


class SpeechStage(EngineStage[Options]):
    def forward(self, events: list[Event], reply: Reply) -> None:
        """A language model's events that come with `SpokenReply` are to be spoken."""
        if spoken_reply := next((event for event in events if isinstance(event, SpokenReply)), None):
            self.submit(ReplyBatch(spoken_reply, events), reply)
        else:
            super().forward(events, reply)

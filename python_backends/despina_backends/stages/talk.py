"""The stage that runs an omni model's talker, between `generate` and `vocode`."""

from despina_backends.omni.talker.engine import ReplyStart, TalkerEngine
from despina_backends.omni.talker.loading import load_talker
from despina_backends.omni.talker.messages import PromptStates, TalkerPrompt
from despina_backends.omni.talker.spec import TalkOptions
from despina_backends.stages.adapter import EngineStage
from despina_backends.stages.base import Reply
from despina_wire.events import Event
from despina_wire.packing import Packed
from despina_wire.tts import SpokenReply


class TalkStage(EngineStage[TalkOptions]):
    """A reply comes as many requests. The first stays open for all of its events, and the others end at once."""

    options_type = TalkOptions
    follows_answer = True
    load_engine = staticmethod(load_talker)
    engine: TalkerEngine

    def forward(self, events: list[Event], reply: Reply) -> None:
        if events and isinstance(events[0], SpokenReply):
            self._receive(events, Packed(), reply)
        else:
            super().forward(events, reply)

    def _receive(self, events: list[Event], request: Packed, reply: Reply) -> None:
        work = self._parse(request) if request.json else None
        lead = events[0] if events and isinstance(events[0], SpokenReply) else None
        if not (lead or isinstance(work, PromptStates)):
            super()._receive(events, request, reply)
            return
        prompt = next((event for event in events if isinstance(event, TalkerPrompt)), None)
        if lead and prompt:
            self.submit(ReplyStart(lead, prompt), reply)
        else:
            reply.close()
        if lead:
            self.engine.follow(
                lead.reply, [each for each in events if not isinstance(each, SpokenReply | TalkerPrompt)]
            )
        if work:
            self.engine.add_states(work)

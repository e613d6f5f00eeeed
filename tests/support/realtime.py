"""A client of /v1/realtime that holds every event that it gets against the `openai` package's types."""

import base64
import json
from contextlib import contextmanager

import numpy as np
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter
from websockets.sync.client import connect

from support.asr import RATE, resampled, silence, spoken

_EVENT = TypeAdapter(RealtimeServerEvent)


def pcm(*parts, rate=24_000):
    """Each part is a text to say, or seconds of silence."""
    samples = np.concatenate([spoken(part) if isinstance(part, str) else silence(part) for part in parts])
    return (resampled(samples, RATE, rate).clip(-1, 1) * 32767).astype("<i2").tobytes()


def text_item(text, role="user", **fields):
    part = {"type": "output_text" if role == "assistant" else "input_text", "text": text}
    return {"type": "message", "role": role, "content": [part], **fields}


class Client:
    def __init__(self, socket):
        self.socket = socket
        self.events = []

    def send(self, kind, **fields):
        self.socket.send(json.dumps({"type": kind, **fields}))

    def receive(self):
        event = json.loads(self.socket.recv(120))
        _EVENT.validate_python(event, strict=True)
        self.events.append(event)
        return event

    def until(self, kind):
        """The next event of this kind. An error on the way fails the test."""
        while (event := self.receive())["type"] != kind:
            assert event["type"] != "error", event
        return event

    def all(self, kind):
        return [event for event in self.events if event["type"] == kind]

    def update(self, **session):
        self.send("session.update", session={"type": "realtime", **session})
        return self.until("session.updated")["session"]

    def listen(self, **audio_input):
        return self.update(audio={"input": audio_input})

    def settle(self):
        """Returns once the server has handled everything that was sent."""
        self.send("session.update", session={})
        return self.until("session.updated")["session"]

    def append(self, audio, size=4800):
        for start in range(0, len(audio), size):
            self.send("input_audio_buffer.append", audio=base64.b64encode(audio[start : start + size]).decode())

    def add(self, item, **fields):
        self.send("conversation.item.create", item=item, **fields)
        return self.until("conversation.item.done")

    def retrieve(self, item_id):
        self.send("conversation.item.retrieve", item_id=item_id)
        return self.until("conversation.item.retrieved")["item"]

    def respond(self, **response):
        self.send("response.create", response=response)
        return self.until("response.done")["response"]

    def refusal(self, kind, **fields):
        self.send(kind, event_id="asked", **fields)
        error = self.until("error")["error"]
        assert error["event_id"] == "asked"
        return error

    def audio(self):
        return b"".join(base64.b64decode(event["delta"]) for event in self.all("response.output_audio.delta"))


@contextmanager
def open_socket(server, query="", key=None, **options):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    url = f"{server.url.replace('http', 'ws', 1)}/v1/realtime{query}"
    with connect(url, additional_headers=headers, proxy=None, max_queue=None, max_size=None, **options) as socket:
        yield Client(socket)


@contextmanager
def open_session(server, query="", key=None, **options):
    with open_socket(server, query, key, **options) as client:
        client.session = client.until("session.created")["session"]
        yield client

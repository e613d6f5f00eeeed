"""How a chat writes a choice: a message, or in a stream a delta."""

import base64
from collections.abc import Container

from despina_frontend.api.custom_tools import InputReader
from despina_frontend.api.generation import ReplyOptions
from despina_frontend.api.replies import AudioDelta, ChoiceDelta, Format, encoded_array
from despina_frontend.http.body import Body
from despina_wire.events import CallDelta, Candidate, Token
from despina_wire.requests import ChatRequest


class ChatFormat(Format):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, request: ChatRequest, options: ReplyOptions, custom_names: Container[str] = ()) -> None:
        super().__init__(request, options)
        self._custom_names = custom_names
        self._inputs: dict[int, InputReader | None] = {}
        """For each choice, the reader of its latest call, if that is of a custom tool."""

    def body(self, deltas: list[ChoiceDelta]) -> Body:
        choices = [self._choice(delta) | self._message(delta) | {"logprobs": self._logprobs(delta)} for delta in deltas]
        return {"choices": choices} | self.about_prompt(deltas[0], with_scores=deltas[0].index == 0)

    def _message(self, delta: ChoiceDelta) -> Body:
        message: Body = {"content": delta.text} if delta.text else {}
        if delta.is_first:
            message = {"role": "assistant", "content": delta.text or (None if delta.calls else ""), "refusal": None}
        if delta.reasoning:
            message |= {"reasoning_content": delta.reasoning, "reasoning": delta.reasoning}
        if delta.calls:
            message |= self._calls(delta)
        if delta.audio:
            message["audio"] = self._audio(delta.audio)
        return {"delta" if self.options.stream else "message": message}

    def _audio(self, audio: AudioDelta) -> Body:
        """The SDK joins repeated strings and adds up numbers, so only the last delta has the id and the time."""
        body: Body = {"data": base64.b64encode(audio.data).decode(), "transcript": audio.transcript}
        if audio.id:
            body |= {"id": audio.id, "expires_at": audio.expires_at}
        return body

    def _calls(self, delta: ChoiceDelta) -> Body:
        return {"tool_calls": [self._call(delta.index, call) for call in delta.calls]}

    def _call(self, choice: int, call: CallDelta) -> Body:
        """The SDK joins repeated strings, so a call's id, type and name are streamed once."""
        if call.id:
            self._inputs[choice] = InputReader() if call.name in self._custom_names else None
        if reader := self._inputs[choice]:
            kind, more = "custom", {"input": reader.read(call.arguments)}
        else:
            kind, more = "function", {"arguments": call.arguments}
        body: Body = {"id": call.id, "type": kind, kind: {"name": call.name} | more} if call.id else {kind: more}
        return {"index": call.index} | body if self.options.stream else body

    def _logprobs(self, delta: ChoiceDelta) -> Body | None:
        if self.request.logprobs is None:
            return None
        return {"content": encoded_array(map(self.token_logprobs, delta.tokens)), "refusal": None}

    def token_logprobs(self, token: Token) -> Body:
        return self._entry(token) | {"top_logprobs": list(map(self._entry, token.top))}

    def _entry(self, token: Candidate) -> Body:
        return {"token": self._name(token), "logprob": token.logprob, "bytes": list(token.utf8)}


class FunctionsFormat(ChatFormat):
    """For a request with the legacy `functions`, whose reply makes at most one call."""

    def _choice(self, delta: ChoiceDelta) -> Body:
        choice = super()._choice(delta)
        return choice | {"finish_reason": "function_call"} if delta.finish_reason == "tool_calls" else choice

    def _calls(self, delta: ChoiceDelta) -> Body:
        return {"function_call": self._call(delta.index, delta.calls[0])["function"]}

"""The lines of a batch's output and error files, and what they add up to."""

import uuid

import msgspec

from despina_frontend.api.batches.client import Answer
from despina_frontend.api.batches.lines import LineRequest
from despina_frontend.http.body import Body
from despina_frontend.http.delivery import encode_line
from despina_frontend.store.records import BatchProgress
from despina_wire.events import Failed


class _Reply(msgspec.Struct):
    """What is read of a route's reply."""

    model: str = ""
    usage: Body | None = None
    error: Body | None = None


class Results:
    """It goes on from what the store has, and holds the lines that the store has yet to get."""

    def __init__(self, progress: BatchProgress, answered: bytes, total: int) -> None:
        self._progress = msgspec.structs.replace(progress)
        self._answered = bytearray(answered.ljust(-(-total // 8), b"\0"))
        self._output: list[tuple[int, bytes]] = []
        self._errors: list[tuple[int, bytes]] = []
        self.num_pending_bytes = 0

    def is_answered(self, index: int) -> bool:
        """`index` counts requests, and so no blank lines."""
        return bool(self._answered[index >> 3] & 1 << (index & 7))

    def add_answer(self, index: int, request: LineRequest, answer: Answer) -> None:
        reply = msgspec.json.decode(answer.body, type=_Reply)
        response = {"status_code": answer.status, "request_id": answer.request_id, "body": msgspec.Raw(answer.body)}
        if answer.status != 200 and (error := reply.error):
            cause = Failed(answer.status, error["message"], error["param"], error["code"] or error["type"])
            self.add_error(index, request, cause, response)
            return
        self._add_usage(reply.usage or {})
        self._progress.completed += 1
        self._progress.output_bytes += self._add(self._output, index, request, response, None)
        self._progress.model = self._progress.model or reply.model

    def add_error(self, index: int, request: LineRequest, cause: Failed, response: Body | None = None) -> None:
        """`response` is the route's, if the request got that far."""
        error = {"code": cause.code or "invalid_request_error", "message": f"Line {request.number}: {cause.message}"}
        error_fields = error | {"param": cause.param, "line": request.number}
        self._progress.failed += 1
        self._progress.error_bytes += self._add(self._errors, index, request, response, error_fields)

    def take(self) -> tuple[BatchProgress, bytes, bytes, bytes]:
        """The totals and the bits of all the answered requests, and what the output and error files lack of them."""
        output, errors = (b"".join(line for _, line in sorted(lines)) for lines in (self._output, self._errors))
        self._output, self._errors, self.num_pending_bytes = [], [], 0
        return msgspec.structs.replace(self._progress), bytes(self._answered), output, errors

    def _add(
        self,
        lines: list[tuple[int, bytes]],
        index: int,
        request: LineRequest,
        response: Body | None,
        error: Body | None,
    ) -> int:
        head = {"id": f"batch_req_{uuid.uuid4().hex}", "custom_id": request.custom_id}
        line = encode_line(head | {"response": response, "error": error}) + b"\n"
        lines.append((index, line))
        self._answered[index >> 3] |= 1 << (index & 7)
        self.num_pending_bytes += len(line)
        return len(line)

    def _add_usage(self, usage: Body) -> None:
        """Responses has its own names for the counts."""
        progress = self._progress
        read, written = ("input", "output") if "input_tokens" in usage else ("prompt", "completion")
        progress.input_tokens += usage.get(f"{read}_tokens", 0)
        progress.cached_tokens += usage.get(f"{read}_tokens_details", {}).get("cached_tokens", 0)
        progress.output_tokens += usage.get(f"{written}_tokens", 0)
        progress.reasoning_tokens += usage.get(f"{written}_tokens_details", {}).get("reasoning_tokens", 0)

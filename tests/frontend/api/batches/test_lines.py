"""A batch's file, as people save it and however it is cut into chunks."""

import asyncio
import codecs
import json

import pytest

from despina_frontend.api.batches import lines
from despina_wire.errors import RequestError
from support.batches import CHAT, line


def requests(content, chunk_bytes=7):
    async def chunks():
        for at in range(0, len(content), chunk_bytes):
            yield content[at : at + chunk_bytes]

    async def read():
        parser = lines.LineParser(CHAT)
        return [parser.parse(each) async for each in lines.read_lines(chunks())]

    return asyncio.run(read())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("end", ["", "\n\n", "\n\x1a"])
def test_any_unicode_and_any_line_endings_give_the_same_requests(encoding, newline, end):
    names = ["é😀", "a\u2028b\x85"]
    text = f"{line(names[0])}\n\n \t\n\ufeff{line(names[1])}{end}".replace("\n", newline)
    found = requests(text.encode(encoding))
    assert [(each.number, each.custom_id) for each in found] == [(1, names[0]), (4, names[1])]
    assert [json.loads(each.body) for each in found] == [json.loads(line(name))["body"] for name in names]


@pytest.mark.parametrize(
    ("bad", "custom_id", "code", "said"),
    [
        (line("b")[:-1].encode(), "b", "invalid_json_line", "not valid JSON at column"),
        (b"[1]", None, "invalid_json_line", "must be a JSON object"),
        (line("b", user="é").encode("cp1252"), "b", "invalid_encoding", "save the file as UTF-8"),
        (line("b", user="x" * 600).encode(), "b", "line_too_long", "longer than"),
        (line("a").encode(), "a", "duplicate_custom_id", "Line 1 has"),
        (line(7).encode(), None, None, "'custom_id' must be a string"),
        (line("b", "/v1/embeddings").encode(), "b", "invalid_url", CHAT),
        (line("b").replace("POST", "GET").encode(), "b", "invalid_method", "POST"),
        (b'{"custom_id": "b"}', "b", None, "'body' is required"),
        (line("b", stream=True).encode(), "b", "unsupported_parameter", "'stream'"),
        (line("b", extra_body={"stream": "true"}).encode(), "b", "unsupported_parameter", "'stream'"),
    ],
)
@pytest.mark.parametrize("chunk_bytes", [7, 4096])
def test_a_bad_line_fails_alone(monkeypatch, bad, custom_id, code, said, chunk_bytes):
    monkeypatch.setattr(lines, "MAX_BODY_BYTES", 500)
    first, failed, last = requests(b"\n".join([line("a").encode(), bad, line("c").encode()]), chunk_bytes)
    assert isinstance(first.body, bytes) and isinstance(last.body, bytes) and last.number == 3
    assert (failed.number, failed.custom_id, failed.body.code) == (2, custom_id, code) and said in failed.body.message


def test_a_file_that_leaves_its_encoding_is_refused_with_the_remedy():
    with pytest.raises(RequestError, match="save it as UTF-8"):
        requests(codecs.BOM_UTF32_LE + line("a").encode())


def test_a_nested_extra_body_cannot_ask_for_a_stream():
    (request,) = requests(line("a", extra_body={"extra_body": {"stream": True}}).encode())
    assert b"stream" not in request.body

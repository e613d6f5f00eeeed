"""Files through the real server. A tiny random model's log-probabilities tell which pixels it was shown."""

import base64
import http.client
import json

import openai
import pytest
from PIL import Image

from despina_backends.vision.kind import VISION
from support.media import data_uri, file_server, quarters, saved
from support.servers import serving, user
from support.vision_checkpoints import write_tiny_vlm

pytestmark = pytest.mark.slow

FIRST, SECOND = saved(quarters()), saved(quarters().rotate(180))


@pytest.fixture(scope="module")
def files():
    with file_server() as server:
        yield server


@pytest.fixture(scope="module")
def vision_engine(files, tmp_path_factory):
    folder = write_tiny_vlm("smolvlm", tmp_path_factory.mktemp("vlm"))
    VISION.prepare(str(folder), {"precision": "fp32"})
    with serving(folder, "--precision", "fp32", "--allow-media-host", f"127.0.0.1:{files.server_port}") as running:
        yield running
        assert "Traceback" not in running.log


def chatted(server, url):
    reply = server.chat([{"type": "image_url", "image_url": {"url": url}}], max_tokens=1, logprobs=True)
    assert reply.status_code == 200, reply.text
    return pytest.approx(reply.json()["choices"][0]["logprobs"]["content"][0]["logprob"], abs=1e-4)


def respond(server, given, **fields):
    options = {"temperature": 0, "max_output_tokens": 1, "include": ["message.output_text.logprobs"]}
    return server.client.responses.create(input=given, **options, **fields)


def score(response):
    return response.output[0].content[0].logprobs[0].logprob


def shown(url):
    return [{"type": "input_image", "image_url": url}]


def test_a_url_gives_what_its_bytes_give_on_every_route(vision_engine, files):
    files.files["/a.txt"], url = FIRST, f"{files.url}/a.txt"
    response = respond(vision_engine, user(shown(url)))
    assert score(response) == chatted(vision_engine, url)
    assert score(response) == chatted(vision_engine, data_uri(FIRST, "image/jpeg"))
    assert score(response) != chatted(vision_engine, data_uri(SECOND))
    counted = vision_engine.client.responses.input_tokens.count(input=user(shown(url))).input_tokens
    assert counted == vision_engine.http.post("/tokenize", json={"messages": user(shown(url))}).json()["count"]
    assert counted == response.usage.input_tokens


def test_a_stored_response_keeps_its_image_though_the_url_changes(vision_engine, files):
    files.files["/b"], url = FIRST, f"{files.url}/b"
    fetched, inline, other = (
        respond(vision_engine, user(shown(each))) for each in (url, data_uri(FIRST), data_uri(SECOND))
    )
    files.files["/b"] = SECOND
    files.asked.clear()
    later = [respond(vision_engine, "And?", previous_response_id=each.id) for each in (fetched, inline, other)]
    assert score(later[0]) == pytest.approx(score(later[1]), abs=1e-4)
    assert score(later[0]) != pytest.approx(score(later[2]), abs=1e-4)

    item = vision_engine.client.responses.input_items.list(later[0].id, order="asc").data[0].to_dict()
    assert item["content"] == [{"type": "input_image", "image_url": url, "file_id": None, "detail": "auto"}]
    referred = respond(vision_engine, [{"type": "item_reference", "id": item["id"]}])
    assert score(referred) == pytest.approx(score(fetched), abs=1e-4)
    assert not files.asked


def called(output):
    call = {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"}
    return [*user("Look."), call, {"type": "function_call_output", "call_id": "c", "output": output}]


def test_an_image_in_a_calls_output_is_seen(vision_engine):
    first, second = (score(respond(vision_engine, called(shown(data_uri(each))))) for each in (FIRST, SECOND))
    assert first != pytest.approx(second, abs=1e-4)


@pytest.mark.parametrize(
    ("given", "param"),
    [
        (user(["Hi", *shown(data_uri(b"no picture"))]), "input[0].content[1]"),
        (called(shown("data:,")), "input[2].output[0]"),
        (user([{"type": "input_image", "file_id": "file-1"}]), "input[0].content[0].file_id"),
        (user([{"type": "input_audio", "input_audio": {"data": "AAAA"}}]), "input[0].content[0]"),
        ([{"role": "assistant", "content": shown(data_uri(FIRST))}], "input[0].content[0]"),
    ],
)
def test_responses_names_a_bad_part_in_its_own_terms(vision_engine, given, param):
    with pytest.raises(openai.BadRequestError) as caught:
        respond(vision_engine, given, instructions="Be brief.", stream=True)
    assert caught.value.param == param and f"'{param}'" in caught.value.body["message"]


def test_only_the_allowed_host_is_fetched_from(vision_engine):
    with file_server() as other:
        reply = vision_engine.chat(shown(f"{other.url}/a"), stream=True)
        assert (reply.status_code, other.asked) == (400, []) and "--allow-media-host" in reply.text


def test_a_file_may_pass_the_limit_for_text(vision_engine):
    photo = quarters(3000, 2000)
    large = base64.encodebytes(saved(photo, "BMP")).decode()
    assert len(large) > 20 << 20
    assert chatted(vision_engine, large).expected == chatted(vision_engine, data_uri(saved(photo)))


@pytest.mark.parametrize("field", ["messages", "documents"])
def test_text_keeps_its_limit_beside_a_file(vision_engine, field):
    body = {"messages": user(shown(data_uri(saved(Image.new("L", (1, 1)))))), "documents": []}
    body[field].append({"role": "user", "content" if field == "messages" else "data": "a" * (17 << 20)})
    reply = vision_engine.http.post("/chat/completions", content=json.dumps(body))
    assert reply.status_code == 413 and "16 MiB" in reply.text


def test_a_body_declared_too_large_is_refused_before_it_is_sent(vision_engine):
    connection = http.client.HTTPConnection(vision_engine.url.removeprefix("http://"), timeout=60)
    connection.request("POST", "/v1/chat/completions", headers={"content-length": str(300 << 20)})
    reply = connection.getresponse()
    assert reply.status == 413 and b"192 MiB" in reply.read()
    connection.close()


def test_a_uuid_stands_for_its_picture_in_chat_tokenize_and_responses(vision_engine):
    def part(picture=None):
        return {"type": "image_url", "image_url": picture and {"url": data_uri(picture)}, "uuid": "sku"}

    def chat(given, **options):
        body = {"messages": user([given]), "max_tokens": 1, "temperature": 0, "logprobs": True}
        return vision_engine.http.post("/chat/completions", json=body, **options).json()

    def logprob(given):
        return chat(given)["choices"][0]["logprobs"]["content"][0]["logprob"]

    first, second = (chatted(vision_engine, data_uri(each)) for each in (FIRST, SECOND))
    assert first.expected != second
    assert chat(part())["error"]["code"] == "media_not_cached"
    assert [logprob(part(FIRST)), logprob(part())] == [first, first]
    assert chat(part(), headers={"authorization": "Bearer other"})["error"]["code"] == "media_not_cached"
    counted = vision_engine.http.post("/tokenize", json={"messages": user([part()])}).json()
    assert counted["count"] == chat(part())["usage"]["prompt_tokens"]

    # A stored turn keeps its picture when the uuid gets another, and does not bring that one back.
    keyless = {"extra_headers": {"Authorization": openai.omit}}
    for given in ({"image_url": data_uri(FIRST)}, {}):
        assert logprob(part(FIRST)) == first
        stored = respond(vision_engine, user([{"type": "input_image", "uuid": "sku"} | given]), **keyless)
        assert score(stored) == first
        before = score(respond(vision_engine, "More", previous_response_id=stored.id, **keyless))
        assert logprob(part(SECOND)) == second
        after = score(respond(vision_engine, "More", previous_response_id=stored.id, **keyless))
        assert (after, logprob(part())) == (pytest.approx(before, abs=1e-4), second)

"""Keys, images, overload and a shutdown, on a tiny vision model."""

import base64
import signal
from contextlib import ExitStack

import anthropic
import pytest

from support.media import saved
from support.servers import serving, user, wait_until
from support.vision import disc

pytestmark = pytest.mark.slow

ENDLESS = {"model": "long", "messages": user("Hi"), "max_tokens": 30_000, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def locked(long, tiny_vlm):
    flags = ["--api-key", "sk-one", "--api-key", "sk-two", "--max-sequences", 1, "--max-queued", 1]
    with serving(long, tiny_vlm("qwen3_vl"), *flags, "--drain-seconds", 3, "--alias", "*=long") as running:
        yield running
        assert "sk-" not in running.log and "Traceback" not in running.log


def messages(server, key="sk-one", header="api_key"):
    return anthropic.Anthropic(base_url=server.url, max_retries=0, timeout=300, **{header: key}).messages


def picture(data):
    return {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()},
    }


def test_a_wrong_key_is_refused(locked):
    with pytest.raises(anthropic.AuthenticationError, match="x-api-key") as raised:
        messages(locked, "sk-three").create(**ENDLESS)
    assert raised.value.body["error"]["type"] == "authentication_error" and raised.value.request_id


def test_a_reply_repeats_an_alias(locked):
    assert messages(locked).create(model="claude-any", messages=user("Hi"), max_tokens=1).model == "claude-any"


def test_a_key_has_one_cache_in_either_header_and_shares_it_with_no_other(locked):
    fields = {"model": "default", "messages": user("A secret."), "max_tokens": 1, "extra_body": {"cache_salt": "new"}}
    callers = (("sk-one", "api_key"), ("sk-two", "api_key"), ("sk-one", "auth_token"))
    cached = [messages(locked, *each).create(**fields).usage.cache_read_input_tokens for each in callers]
    assert cached[:2] == [0, 0] and cached[2] > 16


def test_an_image_reaches_the_model_from_a_user_or_a_tool(locked):
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]}

    def from_tool(content):
        return [*user("Look."), call, *user([{"type": "tool_result", "tool_use_id": "a", "content": content}])]

    words, image = {"type": "text", "text": "This."}, picture(saved(disc("red")))
    added = set()
    for history in (user, from_tool):
        usage = messages(locked).create(model="qwen3_vl", messages=history([words, image]), max_tokens=1).usage
        plain, seen = (
            messages(locked).count_tokens(model="qwen3_vl", messages=history(content)).input_tokens
            for content in ([words], [words, image])
        )
        assert usage.input_tokens + usage.cache_read_input_tokens == seen > plain + 2
        added.add(seen - plain)
    assert len(added) == 1
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[2\].content\[0\].content\[0\]"):
        messages(locked).create(model="qwen3_vl", messages=from_tool([picture(b"no image")]), max_tokens=1)


def test_overload_and_a_shutdown_are_told_in_anthropics_form(locked):
    """It stops the server, so it comes last."""
    with ExitStack() as stack:
        with pytest.raises(anthropic.RateLimitError) as raised:
            streams = []
            while len(streams) < 8:
                streams.append(stack.enter_context(messages(locked).create(**ENDLESS, stream=True)))
        assert raised.value.body["error"]["type"] == "rate_limit_error"
        locked.process.send_signal(signal.SIGTERM)
        wait_until(lambda: locked.status() == 503)
        refused = locked.http.post("/v1/messages", headers={"x-api-key": "sk-one"})
        assert (refused.status_code, refused.json()["error"]["type"]) == (503, "overloaded_error")
        with pytest.raises(anthropic.APIStatusError, match="shutting down") as broken:
            list(streams[-1])
        assert broken.value.body["error"]["type"] == "overloaded_error"

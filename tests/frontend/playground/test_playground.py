"""The playground in headless Chromium, before a real server."""

import base64
import json
import wave
from contextlib import contextmanager

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from support.asr import MORNING, RATE, TINY_WHISPER, recorded, silence, spoken, word_error
from support.checkpoints import SMALL
from support.media import saved
from support.programs import program
from support.servers import free_port, serving, wait_until
from support.vision import disc

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=ran=1><script>ran=1</script> [a](javascript:ran=1) ![b](http://127.0.0.1/b.png)"
MARKDOWN = f"# Title\n\n|a|b|\n|-|-:|\n|1|2|\n\n```python\nreturn '{'long ' * 20}'\n```"
ENDLESS = {"ignore_eos": True, "max_completion_tokens": 8000}
PHONE = {"width": 360, "height": 700}
WATCH_DEVICES = """
const [start, open] = [AudioBufferSourceNode.prototype.start, MediaDevices.prototype.getUserMedia];
window.played = 0;
MediaDevices.prototype.getUserMedia = async function (kind) { return (window.input = await open.call(this, kind)); };
AudioBufferSourceNode.prototype.start = function (when) { played += this.buffer.duration; start.call(this, when); };
"""
REPEATABLE_MICROPHONE = """() => {
  const [open, context] = [MediaDevices.prototype.getUserMedia, new AudioContext()];
  const output = context.createMediaStreamDestination();
  window.speakAgain = async () => {
    window.input?.getTracks().forEach((track) => track.stop());
    context.createMediaStreamSource(await open.call(navigator.mediaDevices, { audio: true })).connect(output);
  };
  MediaDevices.prototype.getUserMedia = () => speakAgain().then(() => (window.microphone = output.stream));
}"""
DROP = """async ([data, type]) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([Uint8Array.from(atob(data), (each) => each.charCodeAt(0))], "dropped", { type }));
  document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""

expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def served(tiny_vlm, sine_voice, tiny_pipeline):
    with serving(
        SMALL, tiny_vlm("qwen2_vl"), TINY_WHISPER, sine_voice, tiny_pipeline("lcm"), "--api-key", "sk-page"
    ) as running:
        running.http.headers["Authorization"] = "Bearer sk-page"
        yield running


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    speech = tmp_path_factory.mktemp("microphone") / "question.wav"
    speech.write_bytes(recorded(np.concatenate([silence(0.5), spoken(MORNING), silence(1)])))
    microphone = ["--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream"]
    flags = [*microphone, f"--use-file-for-fake-audio-capture={speech}%noloop"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=flags)


@contextmanager
def open_page(browser, url):
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page = context.new_page()
        page.set_default_timeout(120_000)
        page.requests, page.forced, faults = [], {}, []
        page.on("request", lambda request: page.requests.append(request))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
        page.route(
            "**/chat/completions", lambda route: route.continue_(post_data=route.request.post_data_json | page.forced)
        )
        page.add_init_script(WATCH_DEVICES)
        page.goto(url)
        expect(page.get_by_role("alert")).to_contain_text("needs an API key")
        enter_key(page, "sk-page")
        expect(page.get_by_role("alert")).to_be_hidden()
        page.get_by_label("Temperature").fill("0")
        page.get_by_label("Max tokens").fill("20")
        yield page
        assert not faults and all(each.url.startswith(("http://127.0.0.1:", "blob:")) for each in page.requests)


@pytest.fixture
def page(served, browser):
    with open_page(browser, served.url) as page:
        yield page


def enter_key(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def message(page):
    return page.get_by_label("Message", exact=True)


def reply(page, index):
    expect(turn := page.locator(".assistant").nth(index)).to_have_attribute("aria-busy", "false")
    return turn


def write(page, text):
    message(page).fill(text)
    page.keyboard.press("Enter")


def say(page, text):
    index = page.locator(".assistant").count()
    write(page, text)
    return reply(page, index)


def dictate(page, text):
    """The model's next replies are this text."""
    page.forced = {"structured_outputs": {"choice": [text]}, "max_completion_tokens": 300}


def stages(turn):
    return [share.get_attribute("data-stage") for share in turn.locator(".bar span").all()]


def sent(page):
    return [each for each in page.requests if each.url.endswith(("/completions", "/edits"))][-1].post_data_json


def history(page):
    return [each["content"] for each in sent(page)["messages"]]


def saved_file(page, link):
    with page.expect_download() as download:
        link.click()
    return download.value.path()


def test_a_conversation_and_its_settings_outlast_a_reload_but_the_key_only_its_tab(page):
    page.get_by_label("Chat model").select_option(SMALL)
    page.get_by_label("System message").fill("Be brief.")
    turn = say(page, "What is the capital of France?")
    assert stages(turn) == ["prompt", "generate"]
    button(turn, "Copy").click()
    answer = page.evaluate("navigator.clipboard.readText()")
    assert "Paris" in answer
    for tab in ("Images", "Chat"):
        page.get_by_role("link", name=tab, exact=True).click()
        expect(page.locator(".turn")).to_have_count(2 if tab == "Chat" else 0)
    expect(page.get_by_label("Chat model")).to_have_value(SMALL)
    message(page).fill("And of Italy?")
    page.reload()
    expect(page.locator(".turn")).to_have_count(2)
    button(page, "Send").click()
    reply(page, 1)
    assert history(page) == ["Be brief.", "What is the capital of France?", answer, "And of Italy?"]
    assert (sent(page)["model"], sent(page)["temperature"]) == (SMALL, 0)

    other = page.context.new_page()
    other.goto(page.url)
    expect(other.get_by_role("alert")).to_contain_text("needs an API key")
    expect(other.locator(".turn")).to_have_count(4)
    page.get_by_role("link", name="New conversation").click()
    expect(page.get_by_role("heading", name="Ask, show or talk")).to_be_visible()
    page.get_by_role("link", name="What is the capital").click()
    page.on("dialog", lambda dialog: dialog.accept())
    button(page, "Delete").click()
    expect(other.locator(".turn")).to_have_count(0)
    page.reload()
    expect(page.get_by_role("heading", name="Ask, show or talk")).to_be_visible()
    expect(page.locator("#conversations li")).to_have_count(0)


def test_a_reply_can_be_regenerated_and_a_message_edited(page):
    dictate(page, "One")
    say(page, "First")
    say(page, "Second")
    dictate(page, "Two")
    button(page, "Regenerate").click()
    expect(page.locator(".turn .text")).to_have_text(["First", "One", "Second", "Two"])
    reply(page, 1)
    assert history(page) == ["First", "One", "Second"]
    message(page).fill("A draft")
    button(page, "Edit").first.click()
    expect(message(page)).to_have_value("First")
    write(page, "Changed")
    expect(page.locator(".turn .text")).to_have_text(["Changed", "Two"])
    assert history(page) == ["Changed"] and message(page).input_value() == "A draft"


def test_markdown_is_rendered_its_markup_is_inert_and_it_fits_a_phone(page):
    page.set_viewport_size(PHONE)
    dictate(page, f"{MARKUP}\n\n{MARKDOWN}\n\nEnd")
    expect((turn := say(page, MARKUP)).locator("p").last).to_have_text("End")
    assert turn.locator("h1, td, pre .k").all_text_contents() == ["Title", "1", "2", "return"]
    assert page.locator("#turns :is(img, script)").count() == 0 and page.evaluate("window.ran") is None
    assert turn.get_by_role("link").all_text_contents() == ["b"]
    button(turn, "Copy the code").click()
    assert page.evaluate("navigator.clipboard.readText()") == f"return '{'long ' * 20}'\n"
    assert page.evaluate("[document.documentElement.scrollWidth, scroller.scrollWidth]") == [PHONE["width"]] * 2
    assert page.locator("#scroller").bounding_box()["height"] > PHONE["height"] * 0.7
    expect(button(page, "Send")).to_be_in_viewport(ratio=1)
    button(page, "Settings").click()
    expect(page.get_by_label("Temperature")).to_be_in_viewport(ratio=1)


def test_a_tool_call_gets_its_result_or_is_marked_as_unanswered(page):
    button(page, "Fill in an example").click()
    page.get_by_label("Require a call").check()
    page.get_by_label("Thinking").select_option("on")
    thinking = {"thinking_budget": 8, "thinking_start_token": "<think>", "thinking_end_token": "</think>"}
    page.forced = thinking | {"max_completion_tokens": 200, "parallel_tool_calls": False}
    turn = say(page, "What is the weather in Paris?")
    assert turn.locator(".reasoning div").text_content() and turn.locator(".call b").text_content() == "get_weather"
    assert "city" in json.loads(turn.locator(".call code").text_content())
    page.forced["tool_choice"] = "required"
    turn.get_by_label("The result of get_weather").fill("Sunny")
    page.keyboard.press("Enter")
    expect(reply(page, 1).get_by_label("The result of get_weather")).to_be_visible()
    page.forced = thinking | {"tool_choice": "none"}
    assert stages(say(page, "Never mind.")) == ["prompt", "generate"]
    expect(reply(page, 1)).to_contain_text("Not answered")
    _, first, result, second, no_result, _ = sent(page)["messages"]
    assert result == {"role": "tool", "tool_call_id": first["tool_calls"][0]["id"], "content": "Sunny"}
    assert (no_result["tool_call_id"], no_result["content"]) == (
        second["tool_calls"][0]["id"],
        "The user gave no result.",
    )


def test_dropped_files_are_sent_unless_removed_and_others_are_refused(page):
    page.evaluate(DROP, ["AAAA", "application/pdf"])
    expect(page.get_by_role("alert")).to_contain_text("not an image")
    for data, kind in ((saved(disc("blue")), "image/png"), (saved(disc("red")), "image/png"), ("é = 1".encode(), "")):
        count = page.locator("#attached li").count()
        page.evaluate(DROP, [base64.b64encode(data).decode(), kind])
        expect(page.locator("#attached li")).to_have_count(count + 1)
    button(page, "Remove dropped").first.click()
    assert stages(say(page, "What is this?")) == ["prompt", "see", "generate"]
    ((image, code, _),) = history(page)
    assert image["image_url"]["url"].endswith(base64.b64encode(saved(disc("red"))).decode()) and "é = 1" in code["text"]


def test_a_recording_is_cancelled_or_answered_in_speech_that_can_be_stopped_and_replayed(page):
    page.get_by_label("Speak the replies").check()
    button(page, "Record").click()
    expect(page.locator("#clock")).not_to_have_text("00:00")
    button(page, "Cancel the recording").click()
    assert not page.evaluate("input.active") and not any(each.method == "POST" for each in page.requests)

    dictate(page, "This answer takes far longer to say than to write, so it goes on after its text has ended. " * 3)
    button(page, "Record").click()
    expect(page.locator("#clock")).to_have_text(f"00:{len(spoken(MORNING)) // RATE + 2:02}")
    button(page, "Send").click()
    assert word_error(page.locator(".user .text").text_content(), MORNING) < 0.6  # The browser filters it.
    turn = reply(page, 0)
    assert stages(turn) == ["hear", "prompt", "generate", "speak"]
    with wave.open(str(saved_file(page, turn.get_by_label("Save the audio")))) as file:
        seconds = file.getnframes() / file.getframerate()
    assert seconds == pytest.approx(page.evaluate("played"))
    page.keyboard.press("Escape")
    expect(button(page, "Stop")).to_be_hidden()
    page.reload()
    button(turn, "Play").click()
    button(page, "Stop").click()
    expect(button(turn, "Play")).to_have_attribute("aria-pressed", "false")
    assert page.evaluate("played") == pytest.approx(seconds) and seconds > 5


def test_voice_mode_goes_on_from_a_chat_is_interrupted_by_speech_and_keeps_what_was_heard(page, served):
    dictate(page, "Hello.")
    say(page, "Hi.")
    page.get_by_label("Max tokens").fill("60")
    events = []

    def watch(socket):
        for kind in ("framesent", "framereceived"):
            socket.on(kind, lambda frame: events.append(json.loads(frame)))

    def of_type(kind):
        return [event for event in events if event["type"] == kind]

    page.on("websocket", watch)
    page.evaluate(REPEATABLE_MICROPHONE)
    page.get_by_label("a turn ends").select_option("server_vad")
    button(page, "Voice mode").click()
    expect(page.locator(".assistant .legend").nth(1)).to_contain_text("first sound after")
    assert word_error(page.locator(".user .text").nth(1).text_content(), MORNING) < 0.6
    assert stages(reply(page, 1)) == ["turn", "hear", "prompt", "generate", "speak"]
    assert [each["item"]["content"][0]["text"] for each in of_type("conversation.item.create")] == ["Hi.", "Hello."]

    write(page, "Tell a long story.")
    expect(page.locator(".assistant .text").nth(2)).not_to_be_empty()
    page.evaluate("speakAgain()")
    expect((story := reply(page, 2)).locator(".ending")).to_have_text("Interrupted")
    reply(page, 3)
    button(page, "End voice mode").click()
    assert not page.evaluate("microphone.active")
    wait_until(lambda: page.title() and served.metric("despina_open_sessions") == 0, 20)

    item_id = of_type("response.output_audio.delta")[-1]["item_id"]
    *_, cut = (each for each in of_type("conversation.item.truncate") if each["item_id"] != item_id)
    with wave.open(str(saved_file(page, story.get_by_label("Save the audio")))) as file:
        assert 1000 * file.getnframes() / file.getframerate() == cut["audio_end_ms"] > 0
    (heard,) = (e["item"] for e in of_type("conversation.item.retrieved") if e["item"]["id"] == cut["item_id"])
    written = [e["delta"] for e in of_type("response.output_audio_transcript.delta") if e["item_id"] == heard["id"]]
    say(page, "Thanks.")
    assert heard["content"][0]["transcript"] == history(page)[5] != "".join(written)


def test_an_image_comes_after_its_previews_and_can_be_saved_and_edited(page):
    page.get_by_role("link", name="Images").click()
    page.get_by_label("Size").fill("64x48")
    turn = say(page, "a red fox")
    assert turn.locator("img.preview").count() == 3 and stages(turn) == ["encode", "denoise", "decode"]
    expect(turn.get_by_alt_text("The generated image")).to_have_js_property("naturalWidth", 64)
    image = saved_file(page, turn.get_by_label("Save the image")).read_bytes()
    button(turn, "Edit the image").click()
    assert say(page, "a blue fox").get_by_alt_text("The generated image").count() == 1
    assert sent(page)["images"] == [{"image_url": f"data:image/png;base64,{base64.b64encode(image).decode()}"}]


def test_what_is_stopped_is_marked_and_stays_in_the_history(page, served):
    page.route("**/chat/completions", lambda route: None, times=1)  # No token comes.
    write(page, "Too soon")
    button(page, "Stop").click()
    expect(reply(page, 0).locator(".ending")).to_have_text("Stopped")

    page.forced = ENDLESS
    page.set_viewport_size({"width": 360, "height": 360})
    message(page).fill("Tell a long story.")
    button(page, "Send").dblclick(delay=60)
    to_end = "scroller.scrollHeight - scroller.clientHeight - scroller.scrollTop"
    wait_until(lambda: page.evaluate("scroller.scrollTop") > 100)
    page.evaluate("scroller.scrollTop = 0")
    gap = page.evaluate(to_end)
    wait_until(lambda: page.evaluate(to_end) > gap + 40)
    assert page.evaluate("scroller.scrollTop") == 0
    button(page, "Go to the end").click()
    button(page, "Stop").click()
    expect(reply(page, 1).locator(".ending")).to_have_text("Stopped")
    wait_until(lambda: served.metric("despina_open_calls") == 0, 20)

    page.forced = {"max_completion_tokens": 1}
    expect(say(page, "Go on.").locator(".ending")).to_contain_text("Cut off")
    assert [each["role"] for each in sent(page)["messages"]] == ["user", "user", "assistant", "user"]


def test_a_bad_key_or_setting_is_named_and_the_message_can_be_tried_again(page):
    enter_key(page, "wrong")
    expect(say(page, "Hello").locator(".error")).to_have_text("The server does not accept this API key.")
    for key, tools, cause in (("sk-…", "", "a character"), ("sk-page", '[{"type": "function"}]', "tools[0]")):
        enter_key(page, key)
        page.get_by_label("Tools").fill(tools)
        button(page.get_by_role("log"), "Try again").click()
        expect(page.locator(".error")).to_contain_text(cause)
    page.get_by_label("Tools").fill("")
    button(page, "Try again").click()
    expect(page.locator(".bar")).to_be_visible()
    assert history(page) == ["Hello"]


def test_a_server_that_dies_is_reported_and_tried_again(page, served):
    flags = ("--frontend-only", "--triton-address", served.triton, "--port", free_port())
    with serving(*flags) as frontend:
        page.goto(frontend.url)
        page.forced = ENDLESS
        write(page, "Tell a long story.")
        expect(page.locator(".markdown")).to_be_visible()
        frontend.process.kill()
        expect(page.locator(".error")).to_have_text("The connection to the server was lost.")
    button(page, "Try again").click()
    expect(page.locator(".error")).to_contain_text("The server cannot be reached")
    dictate(page, "Back")
    with serving(*flags):
        button(page, "Try again").click()
        expect(page.locator(".turn .text")).to_have_text(["Tell a long story.", "Back"])


def test_an_omni_model_hears_and_speaks_with_no_other_model(browser, tiny_omni):
    with serving(tiny_omni("qwen3_omni_moe"), "--api-key", "sk-page") as omni, open_page(browser, omni.url) as page:
        page.get_by_label("Max tokens").fill("4")
        page.get_by_label("Speak the replies").check()
        page.get_by_label("Voice", exact=True).focus()
        page.get_by_label("Voice", exact=True).fill(page.locator("#voices option").last.get_attribute("value"))
        button(page, "Record").click()
        expect(page.locator("#clock")).not_to_have_text("00:00")
        button(page, "Send").click()
        assert {"listen", "talk", "vocode"} <= set(stages(reply(page, 0))) and page.evaluate("played") > 0

        page.get_by_label("a turn ends").select_option("server_vad")
        button(page, "Voice mode").click()
        expect(reply(page, 1).locator(".legend")).to_contain_text("first sound after")
        expect(page.locator(".user audio")).to_have_count(2)
        button(page, "End voice mode").click()
        say(page, "Thanks.")
        assert [each[0]["type"] for each in history(page) if isinstance(each, list)] == ["audio_url"] * 2

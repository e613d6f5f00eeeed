"""Tiny random checkpoints of several families in one server, of which one has an encoder that is not supported."""

import openai
import pytest

from despina_backends import registry
from support.media import data_uri, saved
from support.servers import serving
from support.vision import load_vlm_reference, noise, reference_inputs, reference_reply

pytestmark = pytest.mark.slow

KINDS = ["gemma3", "qwen3_5"]
IMAGE, QUESTION = noise(150, 90), "What is this?"


@pytest.fixture(scope="module")
def ask(tiny_vlm):
    def ask(kind, *images):
        urls = [{"url": data_uri(saved(image)), "detail": "high"} for image in images]
        content = [*({"type": "image_url", "image_url": url} for url in urls), {"type": "text", "text": QUESTION}]
        options = {"temperature": 0, "max_tokens": 8, "logprobs": True}
        messages = [{"role": "user", "content": content}]
        return server.client.chat.completions.create(model=kind, messages=messages, **options)

    folders = [str(tiny_vlm(kind)) for kind in [*KINDS, "llava"]]
    for folder in folders:  # Here the builds need no new process.
        registry.kind_of(folder).prepare(folder, {"precision": "fp32"})
    with serving(*folders, "--precision", "fp32") as server:
        yield ask
        assert "llava: takes only text, since the vision encoder of its family" in server.log
        assert "Traceback" not in server.log


@pytest.mark.parametrize("kind", KINDS)
def test_an_image_gets_the_reply_of_transformers(ask, tiny_vlm, kind):
    inputs = reference_inputs(tiny_vlm(kind), [IMAGE, QUESTION])
    _, expected = reference_reply(load_vlm_reference(tiny_vlm(kind)), inputs)
    assert [token.logprob for token in ask(kind, IMAGE).choices[0].logprobs.content] == pytest.approx(
        expected, abs=5e-3
    )


def test_a_model_whose_encoder_is_not_supported_answers_text_and_refuses_an_image_by_its_family(ask):
    assert ask("llava").usage.completion_tokens == 8
    with pytest.raises(
        openai.BadRequestError, match="the vision encoder of its family, 'llava', is not supported; use"
    ):
        ask("llava", IMAGE)

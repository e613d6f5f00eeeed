"""vLLM's fields, in an encoder-decoder's sampling and in its beam search."""

from contextlib import closing

import pytest

from despina_backends.core.checkpoint import find_checkpoint
from despina_backends.llm.options import EngineOptions, PromptOptions
from despina_backends.seq2seq.engine import load_seq2seq_engine
from despina_backends.seq2seq.input_processor import Seq2SeqInputProcessor
from despina_wire.errors import RequestError
from despina_wire.requests import CompletionRequest
from support.engines import Run

TEXT = "a long road goes over the hills to the sea"


@pytest.fixture(scope="module")
def run(m2m):
    checkpoint = find_checkpoint(str(m2m.folder))
    processor = Seq2SeqInputProcessor(checkpoint, PromptOptions(checkpoint=""))
    usual = {"prompt": [TEXT], "return_token_ids": True, "max_tokens": 6}
    with closing(load_seq2seq_engine(checkpoint, EngineOptions(checkpoint="", threads=1))) as engine:
        yield lambda **fields: Run(engine, task=processor.task(CompletionRequest(**usual | fields)))


@pytest.mark.parametrize("num_beams", [1, 3])
def test_bans_and_special_tokens(run, m2m, num_beams):
    fields, allowed = {"num_beams": num_beams, "min_tokens": 6}, [20, 21, 22]
    found = run(allowed_token_ids=allowed, **fields).token_ids()
    assert len(found) == 6 and set(found) <= set(allowed)
    assert found[0] not in run(allowed_token_ids=allowed, bad_words=[m2m.decode(found[:1])], **fields).token_ids()
    assert run(tgt_lang="fr", skip_special_tokens=False, **fields).text().startswith("__fr__")


def test_a_truncated_source_keeps_its_language_and_its_end(run, m2m):
    whole = m2m.encode(TEXT, "de")
    assert run(src_lang="de", truncate_prompt_tokens=5).events[0].prompts[0].token_ids == whole[:1] + whole[-4:]
    assert run(prompt=[TEXT * 20], truncate_prompt_tokens=-1).usage.prompt_tokens == 64


@pytest.mark.parametrize(
    "fields", [{"suffix": "a"}, {"prediction": "a"}, {"allowed_token_ids": [20], "tgt_lang": "fr"}]
)
def test_what_it_cannot_do_is_named(run, fields):
    with pytest.raises(RequestError) as raised:
        run(**fields)
    assert raised.value.event.param == next(iter(fields))

"""Prompts that are shortened on request, and prompts with a suffix."""

import pytest
from tokenizers import Tokenizer, processors

from despina_backends.llm.chat.renderer import ChatRenderer
from despina_backends.llm.input_processor import InputProcessor
from despina_backends.llm.options import PromptOptions
from despina_wire.errors import RequestError
from despina_wire.requests import ChatRequest, CompletionRequest, Message, TokenizeRequest, ToolCall
from support.checkpoints import sentencepiece_tokenizer

CONTEXT = 256


@pytest.fixture(scope="module")
def processor(small):
    return InputProcessor(PromptOptions(checkpoint=str(small.folder), context_length=CONTEXT))


def altered(small, folder, *tokens, tokenizer=None):
    """With more special tokens, and a tokenizer that puts token 1 before a text and token 2 after it."""
    for name in ("config.json", "model.safetensors"):
        (folder / name).symlink_to(small.folder / name)
    tokenizer = tokenizer or Tokenizer.from_file(str(small.folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(tokens))
    tokenizer.post_processor = processors.TemplateProcessing("[ $A ]", special_tokens=[("[", 1), ("]", 2)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return InputProcessor(PromptOptions(checkpoint=str(folder), context_length=CONTEXT))


def ids(processor, request):
    return processor.task(request).prompts[0].token_ids


def said(role, content="", **fields):
    return Message(role=role, content=content, **fields)


def exchanges(count):
    return [said(role, f"{role} says {number}.") for number in range(count) for role in ("user", "assistant")]


def step(number):
    call = ToolCall(id=f"c{number}", name="look", arguments=f'{{"page": {number}}}')
    return [said("assistant", tool_calls=[call]), said("tool", f"Page {number}.", tool_call_id=call.id)]


def dropped(processor, messages, **fields):
    return ids(processor, ChatRequest(messages=messages, drop_oldest_turns=True, **fields))


@pytest.mark.parametrize(
    ("fields", "room"), [({}, 224), ({"max_tokens": 40}, 216), ({"max_tokens": 9999}, 128), ({"min_tokens": 180}, 76)]
)
@pytest.mark.parametrize("count", [0, 1, 2, 9, 10, 11, 12, 17, 40])
def test_as_few_turns_are_dropped_as_leave_room_for_a_reply(processor, count, fields, room):
    system, history = [said("system", "Be brief.")], [*exchanges(count), said("user", "And now?")]
    ends = (ids(processor, ChatRequest(messages=system + history[start:])) for start in range(0, len(history), 2))
    assert dropped(processor, system + history, **fields) == next(end for end in ends if len(end) <= room)


def test_a_history_of_thousands_of_turns_takes_few_renders_and_is_counted_alike(processor, monkeypatch):
    sizes, render = [], ChatRenderer.render
    monkeypatch.setattr(ChatRenderer, "render", lambda *args: sizes.append(len(args[1].messages)) or render(*args))
    request = ChatRequest(messages=[said("user", "x" * 2_000_000), *exchanges(2000)[:-1]], drop_oldest_turns=True)
    found = ids(processor, request)
    assert len(sizes) < 12 and max(sizes[1:]) < 40
    assert found == processor.tokenize(TokenizeRequest(prompt=request))
    assert 200 < len(found) <= 224 and "user says 1999." in processor.detokenize(found)


def test_an_agents_loop_keeps_its_task_and_its_newest_steps(processor):
    steps = [message for number in range(50) for message in step(number)]
    task = [said("system", "Be brief."), said("user", "Read the book.")]
    found = dropped(processor, [task[0], *exchanges(3), task[1], *steps])
    assert found in [ids(processor, ChatRequest(messages=task + steps[start:])) for start in range(80, 100, 2)]


def test_a_result_goes_with_its_call_even_across_a_users_message(processor):
    call, result = step(7)
    messages = [said("user", "word " * 300), call, said("user", "Hurry."), result, said("user", "Well?")]
    assert dropped(processor, messages) == ids(processor, ChatRequest(messages=messages[-1:]))


def test_the_last_question_is_never_cut(processor):
    question = [said("user", "word " * 300)]
    assert dropped(processor, exchanges(3) + question) == ids(processor, ChatRequest(messages=question))


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"truncate_prompt_tokens": 5}, slice(-5, None)),
        ({"truncate_prompt_tokens": 5, "truncation_side": "right"}, slice(5)),
        ({"truncate_prompt_tokens": -1, "max_tokens": 16}, slice(-240, None)),
        ({"truncate_prompt_tokens": 9999, "max_tokens": 0}, slice(-256, None)),
    ],
)
def test_a_prompt_is_cut_from_one_side(processor, tokenizer, fields, kept):
    text, messages = " ".join(map(str, range(200))), exchanges(30)
    whole = tokenizer.encode(text).ids
    for prompt in processor.task(CompletionRequest(prompt=[text, whole], echo=True, **fields)).prompts:
        assert (prompt.token_ids, prompt.echo) == (whole[kept], tokenizer.decode(whole[kept]))
    assert (
        ids(processor, ChatRequest(messages=messages, **fields)) == ids(processor, ChatRequest(messages=messages))[kept]
    )


def test_a_text_that_is_too_long_to_tokenize_is_cut_too(processor):
    request = CompletionRequest(prompt=["x" * (1 << 20) + " The end"], truncate_prompt_tokens=2)
    assert processor.detokenize(ids(processor, request)) == " The end"


def test_truncation_keeps_what_the_tokenizer_adds(small, tokenizer, tmp_path):
    framing = altered(small, tmp_path)
    found = ids(framing, CompletionRequest(prompt=["one two three"], truncate_prompt_tokens=3))
    assert found == [1, *tokenizer.encode(" three").ids, 2]
    with pytest.raises(RequestError, match="truncate_prompt_tokens"):
        ids(framing, CompletionRequest(prompt=["one two three"], truncate_prompt_tokens=2))


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ("<|fim_prefix|> <|fim_suffix|> <|fim_middle|>", "<|fim_prefix|>def f(<|fim_suffix|>):<|fim_middle|>"),
        ("<fim_prefix> <fim_suffix> <fim_middle>", "<fim_prefix>def f(<fim_suffix>):<fim_middle>"),
        ("[PREFIX] [SUFFIX] [MIDDLE]", "[SUFFIX]):[PREFIX]def f("),
    ],
)
def test_a_suffix_is_laid_out_as_the_models_family_was_trained(small, tmp_path, tokens, expected):
    coder = altered(small, tmp_path, *tokens.split())
    task = coder.task(CompletionRequest(prompt=["def f("], suffix="):"))
    assert coder.detokenize(task.prompts[0].token_ids) == f"<|im_start|>{expected}"
    assert "<|endoftext|>" in coder.detokenize(task.end_ids)


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ("▁<PRE> ▁<SUF> ▁<MID>", "<s> ▁<PRE> ▁h ▁<SUF> c ▁<MID>"),
        ("[PREFIX] [SUFFIX] [MIDDLE]", "<s> [SUFFIX] c [PREFIX] ▁h"),
    ],
)
def test_sentencepiece_puts_its_space_before_the_prefix_and_not_the_suffix(small, tmp_path, tokens, expected):
    pieces = sentencepiece_tokenizer()
    coder = altered(small, tmp_path, *tokens.split(), tokenizer=pieces)
    found = ids(coder, CompletionRequest(prompt=["h"], suffix="c"))
    assert " ".join(map(pieces.id_to_token, found)) == expected


def test_a_middle_ends_where_a_file_does_for_a_model_that_ends_its_turns_otherwise(small, tmp_path):
    end, *markers = (f"<\uff5c{name}\uff5c>" for name in ("end▁of▁sentence", "fim▁begin", "fim▁hole", "fim▁end"))
    coder = altered(small, tmp_path, end, *markers)
    assert end in coder.detokenize(coder.task(CompletionRequest(prompt=["a"], suffix="b")).end_ids)

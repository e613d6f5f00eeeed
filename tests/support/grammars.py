"""Drive a reply's grammar and parser token by token, with no model and no engine."""

from dataclasses import dataclass, field
from functools import cache

import numpy as np

from despina_backends.core.checkpoint import find_checkpoint
from despina_backends.llm.detokenizer import Detokenizer
from despina_backends.llm.parsers.formats import TOOL_FORMATS
from despina_backends.llm.parsers.reply_format import ReplyFormat
from despina_backends.llm.parsers.tool_format import Tags
from despina_backends.llm.structured_output import GrammarCompiler, StructuredOutput
from despina_backends.llm.tokenizer import Vocabulary, load_tokenizer
from despina_wire.events import Delta
from support.checkpoints import SMALL

EOS, VOCAB_SIZE = 2, 49152
SYNTAXES = ["hermes", "qwen-xml", "deepseek-v3.2", "lfm2", "gemma4"]
"""A tool format for each way to write arguments."""


@dataclass
class Reply:
    text: str = ""
    reasoning: str = ""
    arguments: list = field(default_factory=list)
    finish_reason: str = "length"


@cache
def vocabulary():
    return Vocabulary(load_tokenizer(find_checkpoint(SMALL)))


@cache
def compiler():
    return GrammarCompiler(vocabulary(), frozenset({EOS}), VOCAB_SIZE)


def call(tool_parser, arguments, name="f"):
    """`arguments` is a dict, or pairs, in which a key may repeat."""
    pairs = arguments.items() if isinstance(arguments, dict) else arguments
    form, syntax = TOOL_FORMATS[tool_parser], TOOL_FORMATS[tool_parser].arguments
    members = [syntax.write({key: value}) for key, value in pairs]
    if isinstance(syntax, Tags):
        body = "".join(members)
    else:
        body = syntax.comma.join(member[1:-1] for member in members).join(syntax.write({}))
    return form.write([("000000000", name, {"stand_in": 1})]).replace(syntax.write({"stand_in": 1}), body)


def generate(next_logits, max_tokens, **fields):
    """The reply of a greedy model. `next_logits` gets the tokens so far, and may give up with `None`."""
    reply_format, reply, token_ids = ReplyFormat(**fields), Reply(), []
    structured = StructuredOutput(reply_format, vocabulary(), compiler().compile(reply_format))
    detokenizer = Detokenizer(vocabulary(), starts_text=False, shown=structured.marker_ids)
    while len(token_ids) < max_tokens and reply.finish_reason == "length":
        if (logits := next_logits(token_ids)) is None:
            return None
        token_id, delta = structured.sample(logits, lambda row: int(np.argmax(row)), True), Delta(0)
        token_ids.append(token_id)
        if token_id not in (None, EOS):
            structured.add(token_id, detokenizer.add(token_id), delta)
            structured.forced_tokens()
        if token_id in (None, EOS) or structured.is_complete:
            delta.finish_reason = "stop"
            structured.finish("", delta)
            reply.finish_reason = delta.finish_reason
        reply.text += delta.text
        reply.reasoning += delta.reasoning
        for each in delta.calls:
            reply.arguments += [""] if each.name else []
            reply.arguments[-1] += each.arguments
    reply.token_ids = token_ids
    return reply


def says(text, **fields):
    """The reply if the grammar lets a model write just this text and end, or else `None`."""
    script = [*vocabulary().encode_continuation(text), EOS]

    def next_logits(token_ids):
        if token_ids != script[: len(token_ids)]:
            return None
        logits = np.zeros(VOCAB_SIZE, np.float32)
        logits[script[len(token_ids)]] = 1
        return logits

    reply = generate(next_logits, len(script), **fields)
    return reply if reply and reply.token_ids in (script, script[:-1]) and reply.finish_reason != "length" else None


def babbles(seed, likes='"]},', max_tokens=600, **fields):
    """The reply of a model that draws ASCII at random, with a liking for the signs that end things."""
    rng = np.random.default_rng(seed)
    characters = [chr(code) for code in (10, *range(32, 127))]
    token_ids = [EOS, *(vocabulary().encode_continuation(each)[0] for each in characters)]
    bonus = np.array([3, *(3 * (each in likes) for each in characters)])

    def next_logits(_):
        logits = np.full(VOCAB_SIZE, -30, np.float32)
        logits[token_ids] = bonus + rng.gumbel(size=len(token_ids))
        return logits

    return generate(next_logits, max_tokens, **fields)

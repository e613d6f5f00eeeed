"""A runner that says what it is told to, so that a test decides the model's words."""

import threading

import numpy as np

from despina_backends.llm.batching import EngineSetup
from despina_backends.llm.block_pool import BLOCK_TOKENS, PageStore
from despina_backends.llm.engine import LLMEngine
from despina_backends.llm.kv_cache import KVBudget
from despina_backends.llm.options import EngineOptions
from despina_backends.llm.speculative import PassCost

COST = PassCost(first_row=8, early_row=0.3, late_row=0.75)


class ListStore(PageStore):
    """A page is a list with any value for each token, and a token counts as a byte."""

    page_bytes = BLOCK_TOKENS

    def __init__(self, window=0, is_recurrent=False, shares_pages=True):
        self.window, self.is_recurrent, self.shares_pages = window, is_recurrent, shares_pages
        self.pages = {}
        self.num_copied = 0

    def place(self, page, slot, block):
        assert page not in self.pages
        self.pages[page] = [None] * BLOCK_TOKENS

    def copy(self, source, target, num_tokens):
        self.pages[target][:num_tokens] = self.pages[source][:num_tokens]
        self.num_copied += num_tokens

    def free(self, page):
        del self.pages[page]

    def write(self, table, start, values):
        for position, value in enumerate(values, start):
            self.pages[table[position // BLOCK_TOKENS]][position % BLOCK_TOKENS] = value

    def read(self, table, start, stop):
        return [self.pages[table[at // BLOCK_TOKENS]][at % BLOCK_TOKENS] for at in range(start, stop)]


class ScriptedRunner:
    """`next_token` maps a sequence's tokens so far to the one that follows. The KV cache holds the token ids."""

    name = "scripted"
    precision = "fp32"
    vocab_size = 49152
    embedding_width = hidden_width = 0
    samples_on_device = False

    def __init__(self, next_token, num_slots=4, context_length=512):
        self.stores, self.num_slots, self.context_length = [ListStore()], num_slots, context_length
        self.budget = KVBudget(1 << 18)
        self.next_token = next_token
        self.steps = []
        self.may_run = threading.Event()
        self.may_run.set()

    def run(self, chunks):
        self.may_run.wait()
        self.steps.append(list(chunks))
        return [self._run(chunk) for chunk in chunks]

    def _run(self, chunk):
        self.stores[0].write(chunk.pages[0], chunk.start, chunk.token_ids)
        held = self.stores[0].read(chunk.pages[0], 0, chunk.stop) if chunk.num_logits else []
        logits = np.full((chunk.num_logits, self.vocab_size), -30, np.float32)
        for row, stop in zip(logits, range(chunk.stop - chunk.num_logits + 1, chunk.stop + 1), strict=True):
            row[self.next_token(held[:stop])] = 0
        return logits


def scripted_engine(runner, model, draft_model=None, **options):
    setup = EngineSetup(COST, lambda *_: runner.budget, runner.context_length, draft_model)
    return LLMEngine(runner, model, EngineOptions(checkpoint="", **options), setup)

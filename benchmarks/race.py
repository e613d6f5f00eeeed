"""Race a Despina against llama-server, or any OpenAI-compatible peer, on the same chats.

python benchmarks/race.py MODEL [--ours URL] [--peer URL] [--rounds 3] [--only solo crowd ...]

Both must be serving MODEL, whose tokenizer counts every reply. They take turns on prompts that neither has seen, at
temperature 0. A figure is the median of the rounds, and a lead above 1 means that Despina is ahead.
`benchmarks/llama_server.sh` builds and starts the peer.
"""

import argparse
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from openai import DefaultHttpxClient, OpenAI

from despina_backends.core.checkpoint import find_checkpoint
from despina_backends.llm.tokenizer import load_tokenizer

SHIPS = ("Heron", "Marigold", "Albatross", "Juniper", "Petrel", "Lark", "Orion", "Thistle", "Swift", "Aurora")
CARGO = ("salt", "timber", "wool", "copper", "barley", "glass", "tea", "rope", "slate", "paper")
PORTS = ("Bergen", "Lisbon", "Genoa", "Dublin", "Naples", "Riga", "Boston", "Malta", "Cork", "Hamburg")

Figures = Iterator[tuple[str, float]]


class Answer(NamedTuple):
    text: str
    num_tokens: int
    wait_ms: float
    tokens_per_second: float
    """After the first."""


class Entrant:
    """Each workload is a method, which yields its figures."""

    def __init__(self, url: str, model: str, seed: int) -> None:
        self._client = OpenAI(base_url=url, api_key="none", http_client=DefaultHttpxClient(trust_env=False))
        self._served = self._client.models.list().data[0].id
        self._tokenizer = load_tokenizer(find_checkpoint(model))
        self._random = random.Random(seed)
        self._ask(4, "Good morning.")

    def solo(self) -> Figures:
        yield "solo, tokens/s", self._ask(96, self._tale()).tokens_per_second

    def crowd(self) -> Figures:
        prompts, started = [self._tale() for _ in range(8)], time.perf_counter()
        with ThreadPoolExecutor(len(prompts)) as pool:
            num_tokens = sum(pool.map(lambda prompt: self._ask(64, prompt).num_tokens, prompts))
        yield "crowd, tokens/s", num_tokens / (time.perf_counter() - started)

    def rewrite(self) -> Figures:
        yield "rewrite, tokens/s", self._ask(80, f"{self._log(6)}\n\nCopy this log exactly.").tokens_per_second

    def cold(self) -> Figures:
        yield "cold, ms", self._ask(4, f"{self._log(40)}\n\nWhat is this log about?").wait_ms

    def followup(self) -> Figures:
        prompt = f"{self._log(20)}\n\nWhat is this log about?"
        yield "followup, ms", self._next_turn(prompt, self._ask(8, prompt))

    def agent(self) -> Figures:
        prompt = f"{self._log(200)}\n\nLeave the log aside, and explain in detail why there are tides."
        answer = self._ask(48, prompt)
        yield "long, ms", answer.wait_ms
        yield "deep, tokens/s", answer.tokens_per_second
        yield "turn, ms", self._next_turn(prompt, answer)

    def _next_turn(self, prompt: str, answer: Answer) -> float:
        """Someone else's request comes in between."""
        self._ask(4, self._tale())
        return self._ask(4, prompt, answer.text, "Which ship came first?").wait_ms

    def _log(self, num_entries: int) -> str:
        """An entry is about 16 tokens."""
        pick = self._random.choice
        entries = (
            f"The {pick(SHIPS)} took {pick(range(11, 99))} crates of {pick(CARGO)} to {pick(PORTS)}."
            for _ in range(num_entries)
        )
        return " ".join(entries)

    def _tale(self) -> str:
        return f"{self._log(1)} Tell the story of that voyage at length."

    def _ask(self, max_tokens: int, *turns: str) -> Answer:
        messages = [{"role": ("user", "assistant")[index % 2], "content": turn} for index, turn in enumerate(turns)]
        pieces, times = [], [time.perf_counter()]
        for chunk in self._client.chat.completions.create(
            model=self._served, messages=messages, max_tokens=max_tokens, temperature=0, stream=True
        ):
            for choice in chunk.choices:
                if piece := choice.delta.content or getattr(choice.delta, "reasoning_content", None):
                    pieces.append(piece)
                    times.append(time.perf_counter())
        text, ended = "".join(pieces), time.perf_counter()
        num_tokens = len(self._tokenizer.encode(text, add_special_tokens=False).ids)
        return Answer(text, num_tokens, (times[1] - times[0]) * 1000, (num_tokens - 1) / (ended - times[1]))


def main() -> None:
    workloads = [name for name in vars(Entrant) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--ours", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--peer", default="http://127.0.0.1:8100/v1")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=workloads, default=workloads)
    asked, seed = parser.parse_args(), random.getrandbits(64)
    entrants = [Entrant(url, asked.model, seed) for url in (asked.ours, asked.peer)]
    print(f"{'':20}{'Despina':>10}{'peer':>10}{'lead':>8}")
    for workload in asked.only:
        figures: dict[str, list[float]] = defaultdict(list)
        for entrant in entrants * asked.rounds:
            for name, figure in getattr(entrant, workload)():
                figures[name].append(figure)
        for name, taken in figures.items():
            ours, peer = statistics.median(taken[::2]), statistics.median(taken[1::2])
            print(
                f"{name:20}{ours:10.1f}{peer:10.1f}{peer / ours if name.endswith('ms') else ours / peer:8.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()

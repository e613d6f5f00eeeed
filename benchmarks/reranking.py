"""/v1/rerank against sentence-transformers' CrossEncoder in this process, on a query and 100 passages.

despina serve MODEL &
python benchmarks/reranking.py [--url URL] [MODEL]

The two take turns. Despina's times include HTTP and Triton, and the library's include no server. The library runs with
its default batch, and with a small one, which pads less; the lead is over the faster.
"""

import argparse
import statistics
import time
from collections import defaultdict

import httpx
import numpy as np
from sentence_transformers import CrossEncoder

from embeddings import texts

CASES = {"20 to 150 words": (20, 150), "80 to 100 words": (80, 100)}
BATCH_SIZES = (32, 8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--passages", type=int, default=100)
    given = parser.parse_args()
    reference, (query,) = CrossEncoder(given.model, device="cpu"), texts(1, 8, 8)
    client = httpx.Client(base_url=given.url, timeout=300, trust_env=False)

    def served(passages: list[str]) -> np.ndarray:
        body = {"model": given.model, "query": query, "documents": passages, "use_activation": False}
        results = client.post("/rerank", json=body).raise_for_status().json()["results"]
        return np.array([each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])])

    def in_process(passages: list[str], batch_size: int) -> np.ndarray:
        pairs = [(query, passage) for passage in passages]
        return reference.predict(pairs, batch_size=batch_size, activation_fn=lambda logits: logits)

    served(["Warm up."])
    in_process(["Warm up."], 1)
    for name, words in CASES.items():
        passages, seconds, logits = texts(given.passages, *words), defaultdict(list), {}
        for _ in range(given.rounds):
            for batch_size in (0, *BATCH_SIZES):
                start = time.perf_counter()
                logits[batch_size] = in_process(passages, batch_size) if batch_size else served(passages)
                seconds[batch_size].append(time.perf_counter() - start)
        ours, *theirs = (statistics.median(each) for each in seconds.values())
        others = ", ".join(f"{each:.2f} s in batches of {size}" for size, each in zip(BATCH_SIZES, theirs, strict=True))
        difference = np.abs(logits[0] - logits[BATCH_SIZES[0]]).max()
        print(f"{name}: {ours:.2f} s against {others}; {min(theirs) / ours:.2f}x; largest difference {difference:.0e}")


if __name__ == "__main__":
    main()

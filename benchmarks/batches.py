"""What a batch costs live requests, what it gets of an idle server, and the frontend's memory over the largest file.

despina serve HuggingFaceTB/SmolLM2-135M-Instruct sentence-transformers/all-MiniLM-L6-v2 --store sqlite:///bench.db &
python benchmarks/batches.py [--url URL] [latency] [throughput] [memory]

Live requests come at random moments, far enough apart that the batch is at work again when each arrives.
"""

import argparse
import json
import random
import re
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx

WORDS = Path(__file__).with_name("prose.txt").read_text().split()
CHAT, EMBEDDINGS = "/v1/chat/completions", "/v1/embeddings"
PROMPT_WORDS = (10, 200)
CLIENTS = 40
ENDED = ("completed", "failed", "expired", "cancelled")

Body = dict[str, Any]


def chat(num_words: int, max_tokens: int) -> Body:
    """No two share more than the template's opening."""
    messages = [{"role": "user", "content": " ".join(random.choices(WORDS, k=num_words))}]
    return {"messages": messages, "max_tokens": max_tokens, "ignore_eos": True}


class Server:
    def __init__(self, url: str) -> None:
        self.http = httpx.Client(base_url=url.removesuffix("/v1"), timeout=300, trust_env=False)

    def call(self, method: str, path: str, **options: Any) -> Any:
        return self.http.request(method, path, **options).raise_for_status().json()

    def start(self, endpoint: str, bodies: Iterable[Body]) -> Body:
        with tempfile.TemporaryFile() as file:
            for index, body in enumerate(bodies):
                file.write(json.dumps({"custom_id": str(index), "url": endpoint, "body": body}).encode() + b"\n")
            file.flush()
            file_id = self.call("POST", "/v1/files", files={"file": file}, data={"purpose": "batch"})["id"]
        batch: Body = self.call("POST", "/v1/batches", json={"input_file_id": file_id, "endpoint": endpoint})
        return batch

    def wait(self, batch: Body, seconds: float) -> Body:
        """It is cancelled if it has not ended by then."""
        due, path = time.monotonic() + seconds, f"/v1/batches/{batch['id']}"
        while (batch := self.call("GET", path))["status"] not in ENDED:
            if time.monotonic() > due:
                self.http.post(f"{path}/cancel")
            time.sleep(0.1)
        return batch

    def delete_files(self, batch: Body) -> None:
        for name in batch.keys() & {"input_file_id", "output_file_id", "error_file_id"}:
            self.call("DELETE", f"/v1/files/{batch[name]}")

    def first_token_ms(self, body: Body) -> float:
        """The reply has one token, so the chunk that ends it comes with that, and no earlier one does."""
        began = time.perf_counter()
        with self.http.stream("POST", CHAT, json=body | {"stream": True}) as reply:
            times = [time.perf_counter() for line in reply.raise_for_status().iter_lines() if '"choices"' in line]
        return (times[-1] - began) * 1000

    def resident_mib(self) -> float:
        (value,) = re.findall(r"(?m)^process_resident_memory_bytes (\S+)", self.http.get("/metrics").text)
        return float(value) / 2**20


def latency(server: Server, args: argparse.Namespace) -> None:
    times: dict[tuple[bool, int], list[float]] = defaultdict(list)
    num_answered = 0

    def sample(has_batch: bool) -> None:
        for num_words in PROMPT_WORDS * 6:
            time.sleep(random.uniform(0.3, 0.5))
            times[has_batch, num_words].append(server.first_token_ms(chat(num_words, 1)))

    server.first_token_ms(chat(200, 1))
    for _ in range(args.rounds):
        sample(False)
        batch = server.start(CHAT, (chat(60, 8) for _ in range(2000)))
        time.sleep(1.5)
        sample(True)
        batch = server.wait(batch, 0)
        assert batch["status"] == "cancelled", "the batch ended before the live requests did"
        num_answered += batch["request_counts"]["completed"]
        server.delete_files(batch)
    for num_words in PROMPT_WORDS:
        for name, summary in [("median", statistics.median), ("mean", statistics.mean)]:
            alone, beside = (summary(times[has_batch, num_words]) for has_batch in (False, True))
            figures = f"{alone:.1f} ms alone, {beside:.1f} ms beside a batch: {alone / beside:.0%} of the speed"
            print(f"First token after {num_words} words, {name}: {figures}")
    print(f"The batches had {num_answered} lines answered meanwhile.")


def throughput(server: Server, args: argparse.Namespace) -> None:
    def timed(work: Callable[[list[Body]], object]) -> float:
        began = time.perf_counter()
        work([chat(20, 24) for _ in range(args.requests)])
        return args.requests / (time.perf_counter() - began)

    def as_batch(bodies: list[Body]) -> None:
        batches.append(batch := server.wait(server.start(CHAT, bodies), 300))
        assert batch["request_counts"]["completed"] == len(bodies), batch

    batches: list[Body] = []
    time.sleep(10)  # Until then a batch leaves a core to the next live request.
    batched = timed(as_batch)
    with ThreadPoolExecutor(CLIENTS) as pool:
        live = timed(lambda bodies: list(pool.map(lambda body: server.call("POST", CHAT, json=body), bodies)))
    server.delete_files(batches[0])
    print(f"Requests per second: {live:.1f} from {CLIENTS} clients, {batched:.1f} as a batch: {batched / live:.2f}x")


def memory(server: Server, args: argparse.Namespace) -> None:
    def bodies(count: int) -> Iterable[Body]:
        """Each line has 4 kB, so 50,000 are 200 MB."""
        return ({"input": random.choice(WORDS), "dimensions": 64, "user": "x" * 3890} for _ in range(count))

    def watch() -> None:
        while not has_ended.wait(0.5):
            sizes.append(server.resident_mib())

    server.delete_files(server.wait(server.start(EMBEDDINGS, bodies(500)), 30))
    sizes, has_ended, began = [server.resident_mib()], threading.Event(), time.perf_counter()
    threading.Thread(target=watch, daemon=True).start()
    batch = server.wait(server.start(EMBEDDINGS, bodies(args.lines)), args.seconds)
    num_lines = 0
    for name in batch.keys() & {"output_file_id", "error_file_id"}:
        with server.http.stream("GET", f"/v1/files/{batch[name]}/content") as reply:
            num_lines += sum(1 for _ in reply.iter_lines())
    has_ended.set()
    assert num_lines == args.lines, batch
    size = server.call("GET", f"/v1/files/{batch['input_file_id']}")["bytes"]
    print(
        f"{size / 1e6:.0f} MB, {batch['status']} with {batch['request_counts']}, in {time.perf_counter() - began:.0f} s"
    )
    print(f"The frontend: {sizes[0]:.0f} MiB before, and at most {max(sizes):.0f} MiB from upload to download")
    server.delete_files(batch)


def main() -> None:
    parts = {part.__name__: part for part in (latency, throughput, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--rounds", type=int, default=4, help="of live requests alone, and then beside a batch")
    parser.add_argument("--requests", type=int, default=160, help="for the throughput")
    parser.add_argument("--lines", type=int, default=50_000, help="for the memory")
    parser.add_argument("--seconds", type=float, default=80, help="after which the rest of those are cancelled")
    args = parser.parse_args()
    for name in args.parts:
        parts[name](Server(args.url), args)


if __name__ == "__main__":
    main()

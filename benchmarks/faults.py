"""Kill a server's processes during a stream, and time what follows.

python benchmarks/faults.py [--rounds 3]

Each kill gets a new server, so that no back-off is left from the one before.
"""

import argparse
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

MODELS = ["HuggingFaceTB/SmolLM2-360M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"]
VICTIMS = {"generate": "/generate/", "prompt": "/prompt/", "Triton": "--model-repository"}
CHAT = {"messages": [{"role": "user", "content": "Count."}]}


def seconds_until(condition: Callable[[], bool], since: float) -> float:
    while not condition():
        if time.monotonic() > since + 120:
            raise TimeoutError
        time.sleep(0.05)
    return time.monotonic() - since


def kill_once(mark: str) -> tuple[float, float, int]:
    """Seconds to the stream's error and to the next reply, and how many requests to the other model failed."""
    command = [str(Path(sys.executable).with_name("despina")), "serve", *MODELS, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            url = next(found[1] for line in server.stdout or () if (found := re.search(r"ready at (\S+)", line)))
            client, failures = httpx.Client(base_url=url, timeout=120, trust_env=False), []
            with client.stream("POST", "/chat/completions", json=CHAT | {"stream": True, "ignore_eos": True}) as stream:
                lines = stream.iter_lines()
                for _ in range(20):
                    next(lines)
                for process in psutil.Process(server.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        if mark in " ".join(process.cmdline()) and process.name().startswith("triton"):
                            process.kill()
                killed = time.monotonic()
                ended = seconds_until(lambda: any('"error"' in line for line in lines), killed)

            def serves() -> bool:
                failures.append(client.post("/embeddings", json={"input": "Hi"}).is_error)
                return client.post("/chat/completions", json=CHAT | {"max_tokens": 1}).is_success

            return ended, seconds_until(serves, killed), sum(failures)
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    for name, mark in VICTIMS.items():
        ends, returns, failures = zip(*(kill_once(mark) for _ in range(rounds)), strict=True)
        times = [f"{statistics.median(each):.1f} s (at most {max(each):.1f})" for each in (ends, returns)]
        harmed = f"the other model failed in {sum(map(bool, failures))} of {rounds}"
        print(f"{name}: error after {times[0]}, serves after {times[1]}; {harmed}", flush=True)


if __name__ == "__main__":
    main()

"""What tracing costs: the same requests through two frontends of one Triton, of which one exports every span.

despina serve --triton-only --triton-port 8001 CHAT_MODEL EMBEDDING_MODEL &
python benchmarks/traces.py [--triton 127.0.0.1:8001] [--rounds 8] [--seconds 2]

The two take turns, and spans are exported within a turn. The cost is the median of the rounds' ratios.
"""

import argparse
import asyncio
import os
import statistics
import time
from contextlib import AsyncExitStack

import aiohttp
import psutil
from aiohttp import web

from remote import despina, free_port

CHAT = {"messages": [{"role": "user", "content": "Tell a story."}], "temperature": 0, "ignore_eos": True}
CASES = {
    "a stream of 64 tokens": ("chat/completions", CHAT | {"max_tokens": 64, "stream": True}, 1),
    "8 such streams": ("chat/completions", CHAT | {"max_tokens": 64, "stream": True}, 8),
    "a chat of one token": ("chat/completions", CHAT | {"max_tokens": 1}, 1),
    "a query's embedding": ("embeddings", {"input": "Why do cats purr?", "encoding_format": "base64"}, 1),
}


async def turn(
    session: aiohttp.ClientSession, url: str, frontend: psutil.Process, case: str, seconds: float
) -> tuple[float, float]:
    """Milliseconds for a request: on the clock, and of the frontend's CPU."""
    route, body, clients = CASES[case]

    async def ask() -> None:
        async with session.post(f"{url}/v1/{route}", json=body) as response:
            await response.read()

    began, spent, count = time.perf_counter(), sum(frontend.cpu_times()[:2]), 0
    while (elapsed := time.perf_counter() - began) < seconds:
        await asyncio.gather(*(ask() for _ in range(clients)))
        count += clients
    await asyncio.sleep(0.3)
    return elapsed / count * 1000, (sum(frontend.cpu_times()[:2]) - spent) / count * 1000


async def main(given: argparse.Namespace) -> None:
    exported = []

    async def collect(request: web.Request) -> web.Response:
        exported.append(len(await request.read()))
        return web.Response()

    async with AsyncExitStack() as stack:
        collector, port = web.Application(), free_port()
        collector.router.add_post("/v1/traces", collect)
        await (runner := web.AppRunner(collector)).setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", port).start()
        session = await stack.enter_async_context(aiohttp.ClientSession(raise_for_status=True))
        flags = ("--frontend-only", "--triton-address", given.triton, "--drain-seconds", "0")
        plain = await stack.enter_async_context(despina(session, *flags))
        os.environ.update(OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{port}", OTEL_BSP_SCHEDULE_DELAY="250")
        traced = await stack.enter_async_context(despina(session, *flags))
        for case in CASES:
            rounds = []
            for number in range(given.rounds + 1):
                order = (plain, traced) if number % 2 else (traced, plain)
                times = {side: await turn(session, *side, case, given.seconds) for side in order}
                rounds.append((*times[plain], *times[traced]))
            ratios = sorted(on / off - 1 for off, _, on, _ in rounds[1:])
            took = statistics.median(off for off, *_ in rounds[1:])
            added = statistics.mean(on - off for _, off, _, on in rounds[1:])
            spread = f"{statistics.median(ratios):+.1%} ({ratios[0]:+.1%} to {ratios[-1]:+.1%})"
            print(f"{case}: {took:.1f} ms a request, {spread}; {added:+.2f} ms of the frontend's CPU", flush=True)
        print(f"The collector got {sum(exported) / 1e6:.1f} MB.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--triton", default="127.0.0.1:8001")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=2)
    asyncio.run(main(parser.parse_args()))

"""What tracing costs: the same requests through two frontends of one Triton, of which one exports every span.

despina serve --triton-only --triton-port 8001 CHAT_MODEL EMBEDDING_MODEL &
python benchmarks/traces.py [--triton 127.0.0.1:8001] [--seconds 25]

The two take turns, request by request, and the cost is the median of those pairs' ratios. Exporting runs in the
background and slows both alike, so the frontend's added CPU time, which includes it, is given too.
"""

import argparse
import asyncio
import os
import random
import statistics
import time
from contextlib import AsyncExitStack

import aiohttp
import psutil
from aiohttp import web

from remote import despina, free_port

EXPORT_SECONDS = 5
"""The SDK's default interval."""
CHAT = {"messages": [{"role": "user", "content": "Tell a story."}], "temperature": 1, "ignore_eos": True}
CASES = {
    "a stream of 64 tokens": ("chat/completions", CHAT | {"max_tokens": 64, "stream": True}, 1),
    "8 such streams": ("chat/completions", CHAT | {"max_tokens": 64, "stream": True}, 8),
    "a chat of one token": ("chat/completions", CHAT | {"max_tokens": 1}, 1),
    "a query's embedding": ("embeddings", {"input": "Why do cats purr?", "encoding_format": "base64"}, 1),
}


async def turn(session: aiohttp.ClientSession, url: str, case: str) -> float:
    route, body, clients = CASES[case]

    async def ask() -> None:
        async with session.post(f"{url}/v1/{route}", json=body) as response:
            await response.read()

    began = time.perf_counter()
    await asyncio.gather(*(ask() for _ in range(clients)))
    return time.perf_counter() - began


def cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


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
        os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{port}"
        traced = await stack.enter_async_context(despina(session, *flags))
        for case, (*_, clients) in CASES.items():
            await asyncio.gather(*(turn(session, url, case) for url, _ in (plain, traced)))
            pairs: list[tuple[float, float]] = []
            due, lead = time.monotonic() + given.seconds, cpu_seconds(traced[1]) - cpu_seconds(plain[1])
            while time.monotonic() < due:
                order = random.sample((plain, traced), 2)
                times = {side: await turn(session, side[0], case) for side in order}
                pairs.append((times[plain], times[traced]))
            await asyncio.sleep(EXPORT_SECONDS)
            added = (cpu_seconds(traced[1]) - cpu_seconds(plain[1]) - lead) / len(pairs) / clients
            took, cost = (
                statistics.median(off for off, _ in pairs),
                statistics.median(on / off for off, on in pairs) - 1,
            )
            figures = (
                f"{took * 1000:.1f} ms, {cost:+.1%} in {len(pairs)} pairs; {added * 1000:+.2f} ms of CPU a request"
            )
            print(f"{case}: {figures}", flush=True)
        print(f"The collector got {sum(exported) / 1e6:.1f} MB.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--triton", default="127.0.0.1:8001")
    parser.add_argument("--seconds", type=float, default=25, help="for each case")
    asyncio.run(main(parser.parse_args()))

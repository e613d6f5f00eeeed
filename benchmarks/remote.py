"""What `--engine-url` costs: one upstream's tokens a second, asked directly and through Despina.

python benchmarks/remote.py MODEL [--upstream URL | --step-ms 20] [--streams 1 16 64] [--tokens 256] [--rounds 3]

The upstream is a running vLLM at `--upstream`, with its key in DESPINA_ENGINE_KEY, or else a second Despina. With
`--step-ms` it is a script that gives each stream a token in every step. That takes almost no CPU, as a model on a GPU
takes none of ours. The two ways take turns, and a figure is the median of the rounds.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import random
import signal
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import aiohttp
import psutil
from aiohttp import web

from despina_backends.core.checkpoint import find_checkpoint
from despina_backends.llm.tokenizer import load_tokenizer

PROMPT_TOKENS = 64


def serve_paced(model: str, port: int, step_seconds: float) -> None:
    tokenizer = load_tokenizer(find_checkpoint(model, with_weights=False))

    async def models(_: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": model, "max_model_len": 8192}]})

    async def detokenize(request: web.Request) -> web.Response:
        return web.json_response({"prompt": tokenizer.decode((await request.json())["tokens"], False)})

    async def complete(request: web.Request) -> web.StreamResponse:
        count, response = (await request.json())["max_tokens"], web.StreamResponse()
        await response.prepare(request)
        started = time.monotonic() // step_seconds + 1
        for step in range(count):
            await asyncio.sleep((started + step) * step_seconds - time.monotonic())
            reason = '"length"' if step == count - 1 else "null"
            await response.write(
                f'data: {{"choices":[{{"token_ids":[{1000 + step}],"finish_reason":{reason}}}]}}\n\n'.encode()
            )
        await response.write(f'data: {{"usage":{{"completion_tokens":{count}}}}}\n\ndata: [DONE]\n\n'.encode())
        return response

    app = web.Application()
    app.add_routes([web.get(path, models) for path in ("/health", "/v1/models")])
    app.add_routes([web.post("/detokenize", detokenize), web.post("/v1/completions", complete)])
    web.run_app(app, host="127.0.0.1", port=port, print=None)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@asynccontextmanager
async def despina(session: aiohttp.ClientSession, *arguments: str) -> AsyncIterator[tuple[str, psutil.Process]]:
    port = free_port()
    command = [sys.executable, "-m", "despina_tools", "serve", "--port", str(port), *arguments]
    process, url = psutil.Popen(command, stdout=subprocess.DEVNULL), f"http://127.0.0.1:{port}"
    try:
        while process.poll() is None:
            with suppress(aiohttp.ClientError):
                async with session.get(f"{url}/health"):
                    break
            await asyncio.sleep(0.5)
        else:
            sys.exit("The server did not start.")
        yield url, process
    finally:
        process.send_signal(signal.SIGINT)
        process.wait()


async def tokens_per_second(session: aiohttp.ClientSession, url: str, num_streams: int, num_tokens: int) -> float:
    async with session.get(f"{url}/v1/models") as response:
        model = (await response.json())["data"][0]["id"]

    async def stream() -> int:
        body = {"model": model, "prompt": random.sample(range(1000, 20_000), PROMPT_TOKENS), "temperature": 1}
        body |= {"max_tokens": num_tokens, "ignore_eos": True, "stream": True}
        async with session.post(
            f"{url}/v1/completions", json=body | {"stream_options": {"include_usage": True}}
        ) as sse:
            *_, usage, _ = (await sse.read()).strip().split(b"\n\n")
        return json.loads(usage.removeprefix(b"data: "))["usage"]["completion_tokens"]

    started = time.perf_counter()
    return sum(await asyncio.gather(*(stream() for _ in range(num_streams)))) / (time.perf_counter() - started)


def cpu_seconds(server: psutil.Process) -> float:
    return sum(sum(each.cpu_times()[:2]) for each in (server, *server.children(recursive=True)))


async def main(options: argparse.Namespace) -> None:
    key = os.environ.get("DESPINA_ENGINE_KEY")
    async with AsyncExitStack() as stack:
        session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            timeout=aiohttp.ClientTimeout(),
            raise_for_status=True,
        )
        await stack.enter_async_context(session)
        upstream = options.upstream
        if options.step_ms:
            arguments = options.model, (port := free_port()), options.step_ms / 1000
            (paced := multiprocessing.get_context("spawn").Process(target=serve_paced, args=arguments)).start()
            stack.callback(paced.kill)
            upstream = f"http://127.0.0.1:{port}"
        elif not upstream:
            upstream, _ = await stack.enter_async_context(despina(session, options.model))
        front, server = await stack.enter_async_context(despina(session, options.model, "--engine-url", upstream))
        await tokens_per_second(session, front, 1, 4)
        print("| Streams | Direct, tokens/s | Through Despina | Cost | Our CPU for a token |\n|---|---|---|---|---|")
        for num_streams in options.streams:
            rates: dict[str, list[float]] = {upstream: [], front: []}
            spent = 0.0
            for turn in range(options.rounds):
                for url in list(rates)[:: -1 if turn % 2 else 1]:
                    before = cpu_seconds(server)
                    rates[url].append(await tokens_per_second(session, url, num_streams, options.tokens))
                    spent += (cpu_seconds(server) - before) * (url == front)
            direct, through = map(statistics.median, rates.values())
            each_ms = 1000 * spent / (options.rounds * num_streams * options.tokens)
            print(f"| {num_streams} | {direct:.0f} | {through:.0f} | {1 - through / direct:.1%} | {each_ms:.2f} ms |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--upstream", metavar="URL")
    source.add_argument("--step-ms", type=float)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 16, 64])
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    asyncio.run(main(parser.parse_args()))

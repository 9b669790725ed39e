"""Many clients on `thinbit serve`, a third of which disconnect: is every other answer complete, and memory flat?

Usage: python benchmarks/serving_clients.py [--clients 200] [--seconds 300]

It starts its own server, on the CPU with a tiny random model and a free port of 127.0.0.1, and talks to no other.
The clients draw from a pool of seeded requests, whose answers were first taken one at a time. A batch rounds otherwise
than a lone request, so a few texts may differ at a tie. The exit code is 1 if an answer is incomplete, more than
2% differ, a page stays taken, memory grows by more than 2% after the first fifth of the run, or SIGTERM fails.
"""

import argparse
import asyncio
import collections
import contextlib
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

import psutil
from serving_stream import tokenizer_of

MOST_CLIENTS, MOST_SECONDS, REQUESTS, PATIENCE = 1000, 1800, 96, 120
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


def save_model(folder):
    import torch
    import transformers as hf

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=1024, initializer_range=0.1, bos_token_id=0, eos_token_id=0, **sizes)
    hf.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer_of(config.vocab_size).save_pretrained(folder)
    Path(folder, "chat_template.jinja").write_text(TEMPLATE)


def request_of(seed):
    draw = random.Random(seed)
    text = "A shared start of some pages. " * draw.choice((0, 4)) + "".join(
        draw.choices("abc ", k=draw.randint(5, 200))
    )
    body = {"seed": seed, "max_tokens": draw.randint(8, 128), "ignore_eos": True}
    if seed % 2:
        return "/v1/completions", body | {"prompt": text, "logprobs": 2 if seed % 3 == 0 else None}
    return "/v1/chat/completions", body | {"messages": [{"role": "user", "content": text}], "presence_penalty": 0.5}


@contextlib.asynccontextmanager
async def sent(port, path, body=None):
    """In HTTP/1.0, the response is not chunked, and ends with the connection."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    data = "" if body is None else json.dumps(body)
    writer.write(f"{'POST' if data else 'GET'} {path} HTTP/1.0\r\ncontent-length: {len(data)}\r\n\r\n{data}".encode())
    try:
        async with asyncio.timeout(PATIENCE):
            yield reader
    finally:
        writer.transport.abort()


async def fetch(port, path, body=None):
    async with sent(port, path, body) as reader:
        return (await reader.read()).partition(b"\r\n\r\n")[2].decode()


async def answer(port, seed, *, stream):
    """The text, or None if it is not complete."""
    path, body = request_of(seed)
    text = await fetch(port, path, body | {"stream": stream, "stream_options": {"include_usage": True}})
    if stream and not text.endswith("data: [DONE]\n\n"):
        return None
    events = [
        json.loads(each.removeprefix("data: ")) for each in text.split("\n\n") if each not in ("", "data: [DONE]")
    ]
    choices = [choice for event in events for choice in event.get("choices", ())]
    if not choices or choices[-1]["finish_reason"] != "length":
        return None
    pieces = (each.get("text") or each.get("delta", each.get("message", {})).get("content", "") for each in choices)
    return "".join(pieces) if events[-1]["usage"]["completion_tokens"] == body["max_tokens"] else None


async def leave(port, draw):
    """Asks for a long answer, and disconnects while it waits or in the middle."""
    path, body = request_of(draw.randrange(10**9))
    stream = draw.random() < 0.75
    async with sent(port, path, body | {"max_tokens": 1500, "stream": stream}) as reader:
        await (reader.readexactly(draw.randint(1, 3000)) if stream else asyncio.sleep(2 * draw.random()))


async def load(port, server, clients, seconds):
    expected = [await answer(port, seed, stream=False) for seed in range(REQUESTS)]
    counts, memory, end = collections.Counter(), [], time.monotonic() + seconds

    async def client(number):
        draw = random.Random(number)
        while time.monotonic() < end:
            if number % 3 == 0:
                await leave(port, draw)
                counts["disconnected"] += 1
                continue
            seed = draw.randrange(REQUESTS)
            text = await answer(port, seed, stream=draw.random() < 0.75)
            counts["incomplete" if text is None else "complete"] += 1
            counts["differing"] += text != expected[seed]
            counts["tokens"] += request_of(seed)[1]["max_tokens"]

    async def watch():
        while time.monotonic() < end:
            memory.append(server.memory_info().rss / 1e6)
            await asyncio.sleep(seconds / 100)

    await asyncio.gather(watch(), *map(client, range(clients)))
    await asyncio.sleep(1)
    health = json.loads(await fetch(port, "/health"))
    fifths = [median(memory[part * len(memory) // 5 : (part + 1) * len(memory) // 5]) for part in range(5)]
    names = ("complete", "incomplete", "differing", "disconnected", "tokens")
    print(f"{clients} clients for {seconds} s:", ", ".join(f"{counts[name]:,} {name}" for name in names))
    print("The server's memory in each fifth, MB:", *(f"{each:.1f}" for each in fifths), "\nAfterwards:", health)
    complete = counts["complete"] and not counts["incomplete"] and counts["differing"] <= 0.02 * counts["complete"]
    return complete and health["free_tokens"] == health["cache_tokens"] and fifths[-1] <= 1.02 * fifths[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--seconds", type=int, default=300)
    options = parser.parse_args()
    if not (1 <= options.clients <= MOST_CLIENTS and 5 <= options.seconds <= MOST_SECONDS):
        parser.error(f"give 1 to {MOST_CLIENTS} clients, and 5 to {MOST_SECONDS} seconds")
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder)
        command = [sys.executable, "-m", "thinbit", "serve", folder, "--device", "cpu", "--json"]
        with subprocess.Popen([*command, "--host", "127.0.0.1", "--port", "0"], stdout=subprocess.PIPE) as process:
            try:
                port = urlsplit(json.loads(process.stdout.readline())["url"]).port
                passed = asyncio.run(load(port, psutil.Process(process.pid), options.clients, options.seconds))
                process.send_signal(signal.SIGTERM)
                print("Exit code after SIGTERM:", code := process.wait(PATIENCE))
            finally:
                process.kill()
    sys.exit(not passed or code != 0)


if __name__ == "__main__":
    main()

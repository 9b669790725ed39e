"""One stream through `thinbit serve`'s HTTP, beside `Generator.generate`, on one model with random weights.

Usage: python benchmarks/serving_stream.py [PRESET [SCHEME [NEW_TOKENS [CLIENTS]]]]

The server runs in this process on a free port of 127.0.0.1, and the `openai` client in another. Both speeds are wall
clock around a whole call with a new prompt, and the median of alternating calls. With CLIENTS, that many streams then
run at once, beside one batch of as many prompts.
"""

import asyncio
import contextlib
import gc
import itertools
import json
import multiprocessing
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from statistics import median
from urllib.parse import urlsplit

import openai

PROMPT_TOKENS, ROUNDS, MOST_CLIENTS = 32, 5, 512


def streamed_seconds(url, prompt, count):
    options = {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    with openai.OpenAI(base_url=url, api_key="none", timeout=60, max_retries=0) as client:
        create = client.completions.create
        start = time.perf_counter()
        *chunks, last = create(
            model="random", prompt=prompt, max_tokens=count, extra_body={"ignore_eos": True}, **options
        )
        seconds = time.perf_counter() - start
    assert last.usage.completion_tokens == count and len(chunks) > count // 2
    return seconds


def crowd_seconds(url, prompts, count):
    """It reads the events without parsing them, since one `openai` client cannot keep up with so many."""

    async def one(prompt):
        body = json.dumps({"prompt": prompt, "max_tokens": count, "temperature": 0, "stream": True, "ignore_eos": True})
        reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
        head = f"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\ncontent-length: {len(body)}"
        writer.write(f"{head}\r\n\r\n{body}".encode())
        assert b'"finish_reason":"length"' in await asyncio.wait_for(reader.read(), 120)
        writer.close()

    async def everyone():
        start = time.perf_counter()
        await asyncio.gather(*map(one, prompts))
        return time.perf_counter() - start

    return asyncio.run(everyone())


def tokenizer_of(size):
    """A byte-level vocabulary of short words."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ("Ġ" + "".join(letters) for letters in itertools.product("abcdefghijklmnopqrstuvwxyz", repeat=4))
    pieces = itertools.islice(itertools.chain(["<end>"], sorted(pre_tokenizers.ByteLevel.alphabet()), words), size)
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")


def main(preset="llama-3.1-8b", scheme="int4:g64", count=256, clients=0, timed=contextlib.nullcontext):

    import torch

    import thinbit
    from thinbit.bench.decode import random_model
    from thinbit.measure.device import device_for
    from thinbit.serve.server import Server, bound_socket
    from thinbit.serve.settings import Settings

    count, clients, device = int(count), min(int(clients), MOST_CLIENTS), device_for(None)
    model = random_model(preset, scheme, torch.bfloat16, device)
    vocabulary = model.config.get_text_config().vocab_size
    tokenizer = tokenizer_of(vocabulary)
    generator = thinbit.Generator(model, tokenizer)
    settings = Settings(port=0, cache_tokens=max(4096, clients * (count + 2 * PROMPT_TOKENS)))

    def prompts(number):
        return torch.randint(300, vocabulary, (number, PROMPT_TOKENS)).tolist()

    def generated_seconds(number):
        batch, start = prompts(number), time.perf_counter()
        generator.generate(batch, count, stop_tokens=())
        return time.perf_counter() - start

    def report(name, number, rounds, served_seconds):
        pairs = [(generated_seconds(number), served_seconds()) for _ in range(rounds)]
        own, served = (number * count / median(each) for each in zip(*pairs, strict=True))
        print(f"{name}: Generator {own:,.1f} tokens/s, HTTP {served:,.1f}, ratio {served / own:.3f}", flush=True)

    with bound_socket(settings) as listener, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        server = Server("random", generator, tokenizer, listener, settings)
        gc.freeze()  # as `thinbit serve` does
        (thread := threading.Thread(target=server.run)).start()

        def one_stream():
            return pool.submit(streamed_seconds, server.url, prompts(1)[0], count).result()

        def crowd():
            return pool.submit(crowd_seconds, server.url, prompts(clients), count).result()

        try:
            print(preset, scheme, server.loop, *server.notes, flush=True)
            report("warming up", 1, 1, one_stream)
            if clients:
                report("warming up", clients, 1, crowd)
            with timed():
                report("one stream", 1, ROUNDS, one_stream)
                if clients:
                    report(f"{clients} streams", clients, 3, crowd)
        finally:
            server.drain()
            thread.join()


if __name__ == "__main__":
    main(*sys.argv[1:])

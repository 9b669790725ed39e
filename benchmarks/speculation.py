"""Speculative decoding: what verifying and drafting cost, and what drafts gain on real weights.

Usage: python benchmarks/speculation.py CASE [SCHEME]

    verify   H100, Llama-3.1-8B with random weights: a step with drafts, over a plain one
    mtp      H100, Qwen3.5-9B and an MTP head with random weights: a drafting pass, over a plain step
    sampler  H100: 256 rows of 128,256 logits, each with its own settings
    ngram    SmolLM2-360M-Instruct with n-gram drafts, on the GPU if there is one
    record   Writes the answers of `ngram` to the file that is given in the place of SCHEME
    replay   H100: `ngram` where the weights are not at hand. Random ones take the steps, and that file gives the tokens
    model    SmolLM2-1.7B-Instruct drafted by SmolLM2-135M-Instruct, on the CPU

A case prepares everything and returns a function that times it. The plain loop is that of a Generator without `draft`.
"""

import functools
import itertools
import json
import statistics
import sys
import time
from array import array
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import transformers

import thinbit
from thinbit.bench.decode import random_model
from thinbit.kernels.sampling.rows import CudaRows, Positions
from thinbit.llm.batch_sampler import BatchSampler, Query, SamplingState
from thinbit.llm.pages import PAGE, Piece
from thinbit.llm.rows import OnStep
from thinbit.llm.sampling import Sampling
from thinbit.llm.speculation.acceptance import Guess
from thinbit.llm.speculation.ngram import NgramSource
from thinbit.models.mtp import MTPHead
from thinbit.recipes import drafting

CUDA = torch.device("cuda", 0)
CONTEXT, STEPS = 512, 24
DEPTHS = (0, 1, 2, 4, 8, 15)
SMOLLM2 = "HuggingFaceTB/SmolLM2-{}-Instruct"
Timing = Callable[[], None]
say = functools.partial(print, flush=True)


def device_seconds(call: Callable[[], object], rounds: int = 20) -> float:
    """With the calls queued one behind the other."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(rounds + 1)]
    for event in events:
        call()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(events)) / 1e3


def plain_step(generator: thinbit.Generator) -> float:
    times: list[float] = []
    clock = OnStep(lambda _: times.append(time.perf_counter()))
    generator.generate(list(range(CONTEXT)), 2 * STEPS, stop_tokens=(), streamer=clock)
    return (times[-1] - times[-1 - STEPS]) / STEPS


def drafted_step(generator: Any, scheduler: Any, depth: int, batch: int = 1) -> float:
    """Wall clock, with drafting and the host's work between two steps."""
    scheduler._drafter.depth = depth
    for row in range(batch):
        scheduler.add(generator.request(list(range(row, row + CONTEXT)), 2 * STEPS * (depth + 1), stop_tokens=()))
    times = []
    with scheduler.context():
        for _ in range(STEPS + batch + 2):
            scheduler.step()
            times.append(time.perf_counter())
    scheduler.close()
    return statistics.median(end - start for start, end in itertools.pairwise(times[-STEPS:]))


class AlwaysGuesses(NgramSource):
    """It searches as usual, but random weights give it little to find."""

    def guess(self, sequences: list[Any], prices: Any) -> list[Guess]:
        super().guess(sequences, prices)
        return [Guess(0, [1] * 2 * prices.depth, [0] * prices.depth, [0.5] * prices.depth) for _ in sequences]


def verify(scheme: str = "int4:g128") -> Timing:
    model = random_model("llama-3.1-8b", scheme, torch.bfloat16, CUDA)
    plain, generator = thinbit.Generator(model), thinbit.Generator(model, draft="ngram")
    scheduler: Any = generator.scheduler(max_running=16, cache_tokens=4096)
    scheduler._drafter.source = AlwaysGuesses()
    sampler, state = BatchSampler(), SamplingState(Sampling(), [0], 1)
    pages = array("i", range(1, CONTEXT // PAGE + 2))

    def step(depth: int) -> None:
        piece = Piece([1] * (depth + 1), CONTEXT, pages, logits=depth + 1)
        sampler(scheduler.runner.run([piece]), [Query(state, CONTEXT, piece.tokens[1:])])

    @torch.no_grad()
    def timing(show: Callable[..., None] = say) -> None:
        base = plain_step(plain)
        show(f"Llama 8B {scheme} after {CONTEXT} tokens. A plain step takes {base * 1e3:.3f} ms.", *scheduler.notes)
        for depth in DEPTHS:
            wall = drafted_step(generator, scheduler, depth)
            own = device_seconds(functools.partial(step, depth))
            show(f"{depth:2} drafts: {own / base:.3f}x on the device, {wall / base:.3f}x with the host's work")

    timing(lambda *_: None)
    return timing


def mtp(scheme: str = "int4:g128") -> Timing:
    model = random_model("qwen3.5-9b", scheme, torch.bfloat16, CUDA)
    head = MTPHead(model).to(torch.bfloat16).to_empty(device=CUDA).eval().requires_grad_(False)
    for parameter in head.parameters():
        parameter.normal_(0, 0.02)
    plain, generator = thinbit.Generator(model), thinbit.Generator(model, draft=head)
    scheduler: Any = generator.scheduler(max_running=1, cache_tokens=4096)

    def timing(show: Callable[..., None] = say) -> None:
        base = plain_step(plain)
        show(f"Qwen3.5-9B {scheme}, MTP head in bf16. A plain step takes {base * 1e3:.3f} ms.", *scheduler.notes)
        for depth in (0, 1, 2, 4):
            show(f"{depth} drafts, made and verified: {drafted_step(generator, scheduler, depth) / base:.3f}x")
        of_pass = scheduler._drafter.source._seconds[1].value
        show(f"One drafting pass: {of_pass * 1e3:.3f} ms, {of_pass / base:.3f}x")

    timing(lambda *_: None)
    return timing


def sampler() -> Timing:
    logits, sample = torch.randn(256, 128_256, device=CUDA, dtype=torch.bfloat16) * 3, BatchSampler()
    cases: dict[str, dict[str, Any]] = {
        "greedy": {},
        "temperature": {"temperature": 0.8},
        "top-k, top-p and min-p": {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "min_p": 0.05},
        "temperature and penalties": {"temperature": 0.8, "repetition_penalty": 1.001, "presence_penalty": 0.001},
        "temperature and 5 log-probabilities": {"temperature": 0.8, "logprobs": 5},
    }

    def timing(show: Callable[..., None] = say) -> None:
        for name, settings in cases.items():
            states = [SamplingState(Sampling(seed=row, **settings), range(1000), 9) for row in range(len(logits))]
            queries = [Query(state, 999) for state in states]
            show(f"{name}: {device_seconds(functools.partial(sample, logits, queries)) * 1e6:.0f} us")

    timing(lambda *_: None)
    return timing


def real_model(size: str, scheme: str, device: torch.device) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2.format(size), dtype=torch.bfloat16).to(device)
    if scheme != "bf16":
        thinbit.quantize(model, scheme)
    return model


def on_real_weights(name: str, model: Any, draft: Any, new_tokens: int, tasks: tuple[str, ...]) -> Timing:
    """Each task's first prompt warms up, and the others are timed."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
    plain, generator = thinbit.Generator(model, tokenizer), thinbit.Generator(model, tokenizer, draft=draft)
    batches = {task: [[prompt] for prompt in drafting.prompts_for(task, tokenizer)] for task in tasks}
    for task in tasks:
        drafting.compare(
            task,
            plain,
            generator,
            generator._draft.counts,
            batches[task][:1],
            new_tokens if model.device == CUDA else 32,
        )
    if model.device == CUDA:  # a graph for each count of rows, and for each prompt's length
        for task in tasks:
            drafting.compare(task, plain, generator, generator._draft.counts, batches[task], 2)

    def timing() -> None:
        for task in tasks:
            say(name, drafting.compare(task, plain, generator, generator._draft.counts, batches[task][1:], new_tokens))

    return timing


def ngram(scheme: str = "bf16") -> Timing:
    device = CUDA if torch.cuda.is_available() else torch.device("cpu")
    model, tasks = real_model("360M", scheme, device), (drafting.CHAT, drafting.REWRITING)
    return on_real_weights(f"360M {scheme} on {device},", model, "ngram", 256 if device == CUDA else 128, tasks)


def record(file: str) -> Timing:
    model = real_model("360M", "bf16", torch.device("cpu"))
    tokenizer, found = transformers.AutoTokenizer.from_pretrained(model.name_or_path), {}
    for task in (drafting.CHAT, drafting.REWRITING):
        prompts = drafting.prompts_for(task, tokenizer)
        rows = thinbit.Generator(model, tokenizer).generate(prompts, 256)
        found[task] = [{"prompt": len(prompt), "tokens": row} for prompt, row in zip(prompts, rows, strict=True)]
    Path(file).write_text(json.dumps({"config": model.config.to_dict(), "answers": found}))
    return lambda: None


def replay(file: str, scheme: str = "bf16") -> Timing:
    """The sampler runs, and its tokens are then swapped for the recorded ones, which costs the device nothing."""
    recorded, draw = json.loads(Path(file).read_text()), CudaRows.draw
    model = random_model(transformers.LlamaConfig(**recorded["config"]), scheme, torch.bfloat16, CUDA)
    plain, generator = thinbit.Generator(model), thinbit.Generator(model, draft="ngram")

    def seconds(own: thinbit.Generator, prompt: int, tokens: list[int]) -> float:
        times: list[float] = []
        padded, last = [*tokens, 0], []
        ids = torch.tensor(padded, device=CUDA)

        def draw_recorded(self: Any, logits: Any, settings: Any, positions: Positions) -> Any:
            drawn = draw(self, logits, settings, positions)
            first = positions.values[0] + 1 + sum(each.on.accepted(last) for each in positions.dependents)
            last[:] = found = padded[first : first + len(settings)]
            return SimpleNamespace(tokens=ids[first:], read=lambda: drawn.read() and found)

        with mock.patch.object(CudaRows, "draw", draw_recorded):
            clock = OnStep(lambda _: times.append(time.perf_counter()))
            answer = own.generate(tokens[:prompt], len(tokens) - prompt, stop_tokens=(), streamer=clock)
        assert own is plain or answer == tokens
        return times[-1] - times[0]

    def timing(show: Callable[..., None] = say) -> None:
        for task, answers in recorded["answers"].items():
            counts = generator._draft.counts
            counts.clear()
            base, own = (sum(seconds(each, **answer) for answer in answers) for each in (plain, generator))
            tokens = sum(len(answer["tokens"]) - answer["prompt"] - 1 for answer in answers)
            show(f"360M {scheme}, {task}: {base / own:.2f}x of {tokens / base:.0f} tokens/s.", counts)

    for _ in range(2):
        timing(lambda *_: None)
    return timing


def model(scheme: str = "int8", draft_scheme: str = "int8") -> Timing:
    cpu = torch.device("cpu")
    target, draft = real_model("1.7B", scheme, cpu), real_model("135M", draft_scheme, cpu)
    name = f"1.7B {scheme} by 135M {draft_scheme}, {torch.get_num_threads()} threads,"
    return on_real_weights(name, target, draft, 96, (drafting.CHAT,))


CASES: dict[str, Any] = {each.__name__: each for each in (verify, mtp, sampler, ngram, record, replay, model)}

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in CASES:
        sys.exit(__doc__)
    CASES[sys.argv[1]](*sys.argv[2:])()

"""Encoders after `thinbit.optimize`, over the fastest bf16 under torch.compile. Random weights.

That is compiled whole or block by block, and called plainly or as one bare CUDA graph.

python benchmarks/h100_optimize.py [bert vit whisper dinov2 modernbert] [--scheme fp8+fp8] [--profile]
python benchmarks/h100_optimize.py host    # the host's time for one layer in eager mode
"""

import argparse
import copy
import statistics
import time
from functools import partial

import torch
import transformers as hf
from torch import nn
from transformers.models.whisper.modeling_whisper import WhisperEncoder

import thinbit
from thinbit.compat.capturing import told_of_capture
from thinbit.compilation import attention
from thinbit.compilation.attach import graph_count
from thinbit.compilation.blocks import find_blocks
from thinbit.measure.graphs import run_and_capture
from thinbit.measure.timing import interleave, seconds

CUDA = torch.device("cuda", 0)
LARGE = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096}
WHISPER = {"d_model": 1280, "encoder_layers": 32, "encoder_attention_heads": 20, "encoder_ffn_dim": 5120}
MODERNBERT = {"hidden_size": 1024, "num_hidden_layers": 28, "num_attention_heads": 16, "intermediate_size": 2624}


def text(batch):
    return torch.randint(1000, 30000, (batch, 512 if batch > 1 else 128), device=CUDA)


def floats(*size):
    return lambda batch: torch.randn(batch, *size, device=CUDA, dtype=torch.bfloat16)


MODELS = {
    "bert": (lambda: hf.BertModel(hf.BertConfig(**LARGE)), text, 64),
    "vit": (lambda: hf.ViTModel(hf.ViTConfig(**LARGE)), floats(3, 224, 224), 64),
    "whisper": (lambda: WhisperEncoder(hf.WhisperConfig(**WHISPER, num_mel_bins=128)), floats(128, 3000), 16),
    "dinov2": (lambda: hf.Dinov2Model(hf.Dinov2Config(**LARGE)), floats(3, 224, 224), 64),
    "modernbert": (lambda: hf.ModernBertModel(hf.ModernBertConfig(**MODERNBERT)), text, 64),
}
"""Each model, its input for a batch size, and its full batch."""


class Case:
    """Building it compiles everything, and measures nothing."""

    def __init__(self, name, batch, plain, scheme):
        self.title, self.x = f"{name} at batch {batch}", MODELS[name][1](batch)
        self.plain, self.ours, self.peers = plain, copy.deepcopy(plain), {}
        start = time.perf_counter()
        thinbit.optimize(self.ours, scheme)
        y = self.ours(self.x)[0].float()
        torch.cuda.synchronize()
        first = time.perf_counter() - start
        unoptimized, exact = copy.deepcopy(self.ours)(self.x)[0].float(), plain(self.x)[0].float()
        errors = [float((each - exact).norm() / exact.norm()) for each in (y, unoptimized)]
        print(f"{self.title}: first result in {first:.0f} s; error {errors[0]:.4f}, unoptimized {errors[1]:.4f}")
        self.ours(self.x)  # captures its graph

    def add_peer(self, *, whole):
        model = copy.deepcopy(self.plain, {id(each): each for each in self.plain.parameters()})
        for part in [model] if whole else find_blocks(model):
            part.compile(dynamic=False)
        name, call = "whole" if whole else "blocks", partial(model, self.x)
        call()
        with told_of_capture(capturing=False):  # or else transformers would slow the peer down with a mask
            graph = run_and_capture(call, CUDA)
        self.peers |= {name: call, f"{name} as a graph": graph.replay}

    def measure(self):
        calls = self.peers | {"thinbit": partial(self.ours, self.x)}
        once = min(seconds(calls["thinbit"], CUDA) for _ in range(3))
        repeats = max(2, min(20, int(0.04 / once)))

        def timer(call):
            return seconds(lambda: [call() and None for _ in range(repeats)], CUDA) * 1e3 / repeats

        samples = interleave({name: partial(timer, call) for name, call in calls.items()}, rounds=4)
        ms = {name: statistics.median(each) for name, each in samples.items()}
        ours, graphs = ms.pop("thinbit"), graph_count(self.ours)
        print(
            f"{self.title}: {min(ms.values()) / ours:.2f}x. thinbit {ours:.2f} ms with {graphs} graphs;",
            "bf16 " + ", ".join(f"{name} {each:.2f}" for name, each in ms.items()),
            flush=True,
        )

    def explain(self):
        print(*thinbit.Plan.of(self.ours).notes[2:], *attention.TIMINGS.values(), sep="\n")
        print_kernels(partial(self.ours, self.x))


def print_kernels(call, count=14):
    """Those of one block in the middle of the model, in order."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    events = [each for each in profile.events() if each.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda each: each.time_range.start)
    print(f"  {len(events)} kernels. Microseconds since the end of the one before:")
    middle = len(events) // 2
    for before, event in zip(events[middle - 1 :], events[middle : middle + count], strict=False):
        print(f"  {event.time_range.end - before.time_range.end:8.1f}  {event.name[:90]}")


def prepare(name, scheme="fp8+fp8", *, whole=True):
    build, _, batch = MODELS[name]
    with CUDA:
        plain = build().bfloat16().eval()
    cases = [Case(name, size, plain, scheme) for size in (batch, 1)]
    for case in cases:
        case.add_peer(whole=False)
        if whole:
            case.add_peer(whole=True)
    return cases


def prepare_host():
    layers = {"float": nn.Linear(1024, 1024, device=CUDA, dtype=torch.bfloat16)}
    for scheme in ("fp8+fp8", "int8+int8", "fp8", "int4", "fp8:block+fp8:block", "fp8:tensor+fp8:tensor"):
        layers[scheme] = copy.deepcopy(layers["float"])
        thinbit.quantize(layers[scheme], scheme)
    x = floats(128, 1024)(1)
    for layer in layers.values():
        layer(x)
    return {name: partial(layer, x) for name, layer in layers.items()}


def measure_host(calls):
    def timer(call):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(200):  # they fit in the launch queue, so the host never waits
            call()
        return (time.perf_counter() - start) / 200 * 1e6

    samples = interleave({name: partial(timer, call) for name, call in calls.items()}, rounds=7)
    times = {name: statistics.median(each) for name, each in samples.items()}
    for name, own in times.items():
        print(f"{name}: {own:.1f} us of the host's time a call, {own / times['float']:.2f}x nn.Linear's")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*MODELS, "host"])
    parser.add_argument("--scheme", default="fp8+fp8")
    parser.add_argument("--blocks", action="store_true", help="compile the peer only by blocks, which is quicker")
    parser.add_argument("--profile", action="store_true")
    options = parser.parse_args()
    with torch.no_grad():
        for name in options.models:
            if name == "host":
                measure_host(prepare_host())
                continue
            torch.compiler.reset()
            for case in prepare(name, options.scheme, whole=not options.blocks):
                case.measure()
                if options.profile:
                    case.explain()


if __name__ == "__main__":
    main()

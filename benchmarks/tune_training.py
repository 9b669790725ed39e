"""Times the training kernels' tiles at llama-500m's sizes, for `TILES` in kernels/*/training.py. Needs an H100.

Usage: python benchmarks/tune_training.py RESULTS.json

It then times attention beside PyTorch's, forward and backward, for the limits in train/attention.py.
"""

import json
import multiprocessing
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from thinbit.kernels.attention import training as attention
from thinbit.kernels.attention.training_reference import Heads
from thinbit.kernels.elementwise import training as elementwise
from thinbit.kernels.gemm.triton.common import Launcher
from thinbit.kernels.quantize import training as quantizer
from thinbit.kernels.quantize.training_operands import AmaxHistory, allocate, format_of

BATCH, LENGTH, WIDTH, INNER, SIZE = 48, 1024, 1280, 3584, 64
FORMATS = {
    "quantize_per_tensor": "fp8:tensor",
    "find_amax": "fp8",
    "quantize_per_row": "fp8",
    "quantize_mx": "mxfp8:ceil",
}
FP8_TILES = [(64, 64, 4), (64, 64, 8), (64, 128, 8), (128, 64, 8), (32, 128, 4), (128, 128, 8)]
MX_TILES = [(32, 128, 4), (32, 64, 2), (32, 32, 1)]
SQUARE = [(64, 64, 4, 3, 168), (64, 64, 4, 2, 168)]
QUANTIZERS = [(kernel, prologue) for kernel, tiles in quantizer.TILES.items() for prologue in tiles]
CANDIDATES = {key: MX_TILES if key[0] == "quantize_mx" else FP8_TILES for key in QUANTIZERS} | {
    "attend": [(64, 64, 4, 3, 128), (64, 64, 4, 2, 128), (128, 64, 8, 3, 128), (128, 128, 8, 3, 255)],
    "query_gradient": [*SQUARE, (128, 32, 8, 4, 128), (64, 32, 4, 4, 128), (128, 64, 8, 3, 255), (128, 128, 8, 3, 255)],
    "key_gradient": [(64, 64, 4, 3, 255), (64, 64, 4, 4, 255), (64, 128, 8, 3, 255), (32, 64, 4, 4, 168)],
}
SHAPES = [(48, 1024, 20, 4), (8, 1024, 20, 4), (4, 1024, 20, 4), (24, 2048, 20, 4), (4, 2048, 20, 4), (12, 4096, 20, 4)]
SHAPES += [(16, 1024, 16, 16)]
Call = Callable[[], list[Tensor]]


def random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def quantize_call(kernel: str, prologue: str, tokens: int) -> Call:
    format, amax, save = format_of(FORMATS[kernel]), AmaxHistory(), kernel != "quantize_mx"

    def quantize(prologue: str, inputs: list[Tensor], amax: AmaxHistory) -> list[Tensor]:
        to = allocate(prologue, inputs, format, rowwise=True, columnwise=True, save=save and prologue == "swiglu")
        quantizer.quantize(prologue, inputs, format, to, None, amax)
        return to.flat()

    inputs = [random(tokens, WIDTH if prologue == "none" else 2 * INNER)]
    if prologue == "swiglu_backward":
        saved = [inputs[0].to(torch.float8_e4m3fn), random(tokens, 2 * INNER // 32)]
        inputs = [random(tokens, INNER), *(saved if save else inputs)]
    return partial(quantize, prologue, inputs, amax)


def attention_calls(batch: int, length: int, count: int, kv_count: int) -> tuple[Call, Call]:
    """thinbit's, and PyTorch's between thinbit's RoPE kernels."""
    qkv, grad = random(batch * length, (count + 2 * kv_count) * SIZE), random(batch * length, count * SIZE)
    angles = torch.rand(length, SIZE, device="cuda") * 6
    cos, sin, heads = angles.cos(), angles.sin(), Heads(count, kv_count, length, SIZE**-0.5)

    def ours() -> list[Tensor]:
        results = (torch.empty_like(grad), cos.new_empty(batch * length * count))
        attention.attention(qkv, cos, sin, heads, *results)
        return [results[0], attention.attention_backward(qkv, cos, sin, heads, *results, grad)]

    def by_head(matrix: Tensor) -> Tensor:
        return matrix.view(batch, length, -1, SIZE).transpose(1, 2)

    def stock() -> list[Tensor]:
        parts = [qkv.new_empty(len(qkv), each * SIZE, requires_grad=True) for each in (count, kv_count, kv_count)]
        elementwise.rope(qkv, parts, cos, sin, backward=False)
        result = scaled_dot_product_attention(*map(by_head, parts), is_causal=True, enable_gqa=True)
        grads, grad_qkv = torch.autograd.grad(result, parts, by_head(grad)), torch.empty_like(qkv)
        elementwise.rope(grad_qkv, [each.contiguous() for each in grads], cos, sin, backward=True)
        return [result, grad_qkv]

    return ours, stock


def call_for(key: str | tuple[str, str], batch: int) -> Call:
    torch.manual_seed(0)
    return attention_calls(batch, LENGTH, 20, 4)[0] if key in attention.TILES else quantize_call(*key, batch * LENGTH)


def set_tile(key: str | tuple[str, str], tile: tuple[int, ...]) -> None:
    if key in attention.TILES:
        attention.TILES[key] = tile
    else:
        quantizer.TILES[key[0]][key[1]] = tile


def compile_ahead(key: str | tuple[str, str], tile: tuple[int, ...]) -> None:
    """In a process of its own, which launches only the kernel that it is to compile."""
    name, launch = key if key in attention.TILES else key[0], Launcher.__call__
    Launcher.__call__ = lambda self, *given: launch(self, *given) if self.kernel.__name__ == name else None
    set_tile(key, tile)
    call_for(key, 2)()
    Launcher.__call__ = launch


def microseconds(call: Call, repeats: int = 7) -> dict[str, float]:
    """Of each kernel that it launches, and of the whole as "all". The host is saved ahead of the GPU."""
    marks, launch = defaultdict(list), Launcher.__call__

    def timed(name: str, run: Callable[[], object]) -> None:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        run()
        end.record()
        marks[name].append((start, end))

    def spy(self: Launcher, *given: object) -> None:
        timed(self.kernel.__name__ + "'" * bool(self.constants.get("SECOND_PASS")), partial(launch, self, *given))

    call()
    torch.cuda._sleep(20_000_000)
    for _ in range(repeats):
        timed("all", call)
    Launcher.__call__ = spy
    for _ in range(repeats):
        call()
    Launcher.__call__ = launch
    torch.cuda.synchronize()
    return {name: min(start.elapsed_time(end) for start, end in pairs) * 1e3 for name, pairs in marks.items()}


def agree(found: list[Tensor], expected: list[Tensor]) -> bool:
    pairs = ((ours[-4096:].float(), theirs[-4096:].float()) for ours, theirs in zip(found, expected, strict=True))
    return all((ours - theirs).norm() <= 0.01 * theirs.norm() for ours, theirs in pairs)


def main(results: Path) -> None:
    with multiprocessing.get_context("fork").Pool(min(12, multiprocessing.cpu_count())) as pool:
        pool.starmap(compile_ahead, [(key, tile) for key, tiles in CANDIDATES.items() for tile in tiles], 1)
    best = []
    for key, tiles in CANDIDATES.items():
        call, times, expected = call_for(key, BATCH), {}, None
        for tile in tiles:
            set_tile(key, tile)
            found = call()
            if agree(found, expected := expected or found):
                times[tile] = microseconds(call)[key if key in attention.TILES else key[0]]
            else:
                print(key, tile, "gives other values", flush=True)
        set_tile(key, winner := min(times, key=times.__getitem__))
        best.append((key, winner))
        print(key, winner, *(f"{time:.0f}" for time in times.values()), flush=True)
        results.write_text(json.dumps(best))
    for shape in SHAPES:
        ours, stock = (microseconds(call)["all"] for call in attention_calls(*shape))
        print(f"batch, length, heads, key heads {shape}: {ours:.0f} µs, PyTorch {stock:.0f}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

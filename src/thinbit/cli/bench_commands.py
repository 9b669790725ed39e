"""The commands under `thinbit bench`, and their options."""

import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from thinbit.cli.options import (
    MAX_BATCH,
    MAX_PIXELS,
    MAX_SIDE,
    Batch,
    Cache,
    Device,
    Dtype,
    Floats,
    Json,
    KvCache,
    Results,
    Skip,
    Text,
    not_negative,
)
from thinbit.errors import ThinbitError

app = typer.Typer(
    help="Time single layers, casts, decoding and denoising.\n\nExample: thinbit bench linear --rows 1",
    rich_markup_mode=None,
)


class Attention(StrEnum):
    auto = "auto"
    torch = "torch"
    thinbit = "thinbit"
    eight_bit = "8bit"


@app.command("linear")
def linear(
    preset: Annotated[
        str | None, typer.Option(metavar="NAME", help="llama-3.1-8b (the default), qwen2.5-7b or accumulation.")
    ] = None,
    shape: Annotated[list[str] | None, typer.Option(metavar="INxOUT", help="Such as 4096x6144. Repeatable.")] = None,
    rows: Annotated[list[int] | None, typer.Option(min=1, max=MAX_SIDE, help="Rows of the input. Repeatable.")] = None,
    scheme: Annotated[list[str] | None, typer.Option(help="Repeatable. The default is the fast ones.")] = None,
    out: Results = Path("bench"),
    device: Device = None,
    dtype: Floats = Dtype.bfloat16,
    json: Json = False,
) -> None:
    """Time and error of a linear layer in each scheme, beside the float layer.

    Example: thinbit bench linear --shape 4096x14336 --rows 1 --rows 128 --scheme int8 --scheme int4
    """
    shapes = _shapes(shape)
    from thinbit.cli import bench

    bench.linear(preset, shapes, rows or [], scheme or [], out, device, dtype.value).show(json)


@app.command("cast")
def cast(
    shape: Annotated[
        list[str] | None, typer.Option(metavar="ROWSxCOLUMNS", help="The default is 4096x11008. Repeatable.")
    ] = None,
    format: Annotated[list[str] | None, typer.Option(help="Such as mxfp4. Repeatable.")] = None,
    out: Results = Path("bench"),
    device: Device = None,
    dtype: Floats = Dtype.bfloat16,
    json: Json = False,
) -> None:
    """Bandwidth of encoding and decoding each format, beside a plain copy.

    Example: thinbit bench cast --format mxfp4
    """
    shapes = _shapes(shape)
    from thinbit.cli import bench

    bench.cast(shapes, format or [], out, device, dtype.value).show(json)


@app.command("decode")
def decode(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A hub name or a folder. For random weights: llama-3.1-8b, llama-2-7b or a config.json.",
            show_default=False,
        ),
    ],
    scheme: Annotated[
        list[str] | None, typer.Option(help="Repeatable. bf16 or float is the float model. The default is 11 rows.")
    ] = None,
    skip: Skip = None,
    batch: Batch = None,
    prompt_tokens: Annotated[int | None, typer.Option(min=1, max=MAX_SIDE, help="The default is 32.")] = None,
    new_tokens: Annotated[int | None, typer.Option(min=1, max=MAX_SIDE, help="The default is 200.")] = None,
    kv_cache: Cache = KvCache.float,
    text: Text = None,
    tokens: Annotated[
        int | None, typer.Option(min=64, help="About how many tokens of --text to judge on. The default is 4096.")
    ] = None,
    out: Results = Path("bench"),
    device: Device = None,
    dtype: Floats = Dtype.bfloat16,
    json: Json = False,
) -> None:
    """Speed and memory of a language model in each scheme. With real weights and --text, also perplexity and KL.

    Example: thinbit bench decode llama-3.1-8b --scheme bf16 --scheme int4wo-64
    """
    if tokens and not text:
        raise ThinbitError("--tokens: counts the tokens of --text. Give --text FILE, or use --new-tokens.")
    from thinbit.cli import bench_decode
    from thinbit.cli.workload import Wanted

    wanted = Wanted(batch, prompt_tokens, new_tokens, kv_cache.value)
    bench_decode.decode(model, scheme or [], skip or [], wanted, text, tokens, out, device, dtype.value).show(json)


@app.command("diffusion")
def diffusion(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A pipeline's hub name or folder. For random weights: pixart-sigma or flux-dev.",
            show_default=False,
        ),
    ],
    scheme: Annotated[
        list[str] | None, typer.Option(help="Repeatable. The default is float, the 8-bit ones and auto.")
    ] = None,
    batch: Annotated[
        list[int] | None, typer.Option(min=1, max=MAX_BATCH, help="Images at once. Repeatable. The default is 1.")
    ] = None,
    fuse: Annotated[bool | None, typer.Option("--fuse/--no-fuse", help="The default is both.")] = None,
    compile: Annotated[
        bool | None, typer.Option("--compile/--no-compile", help="The default is both on a GPU, and off on a CPU.")
    ] = None,
    sparsify: Annotated[
        bool | None, typer.Option("--sparsify/--no-sparsify", help="The default is both on a GPU, and off on a CPU.")
    ] = None,
    attention: Annotated[Attention, typer.Option(help="thinbit and 8bit apply to the fused rows.")] = Attention.auto,
    budget: Annotated[
        float | None, typer.Option(callback=not_negative, help="Relative error, for auto. The default is 0.05.")
    ] = None,
    size: Annotated[
        int | None, typer.Option(min=16, max=MAX_PIXELS, help="Height and width. The default is the model's.")
    ] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Denoising steps. The default is the pipeline's.")] = None,
    prompt: Annotated[
        list[str] | None, typer.Option(help="Repeatable. The last is timed and compared. The default is built in.")
    ] = None,
    call_option: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Another argument of the pipeline. Repeatable.")
    ] = None,
    images: Annotated[bool, typer.Option("--images", help="Write each row's image beside the untouched one.")] = False,
    out: Results = Path("bench"),
    device: Device = None,
    dtype: Floats = Dtype.bfloat16,
    json: Json = False,
) -> None:
    """Time, memory and error of a denoising step for each scheme and switch. With real weights, also PSNR.

    Example: thinbit bench diffusion pixart-sigma --scheme float --scheme fp8+fp8 --batch 1 --batch 4
    """
    if attention in (Attention.thinbit, Attention.eight_bit) and fuse is False:
        raise ThinbitError(f"--attention: {attention.value} is part of the fused step. Leave out --no-fuse.")
    from thinbit.cli import bench_diffusion

    request = bench_diffusion.Request(
        schemes=scheme or [],
        batch_sizes=batch or [],
        fuse=fuse,
        compile=compile,
        sparsify=sparsify,
        attention=attention.value,
        budget=budget,
        size=size,
        steps=steps,
        prompts=prompt or None,
        options=call_option or [],
        images=images,
    )
    bench_diffusion.diffusion(model, request, out, device, dtype.value).show(json)


def _shapes(texts: list[str] | None) -> list[tuple[int, int]]:
    shapes = []
    for text in texts or ():
        match = re.fullmatch(r"([0-9]{1,9}) *[x,] *([0-9]{1,9})", text.strip().lower())
        if not match or not all(0 < int(side) <= MAX_SIDE for side in match.groups()):
            raise ThinbitError(f"--shape: '{text}' is not two sizes from 1 to {MAX_SIDE}, such as 4096x6144.")
        shapes.append((int(match[1]), int(match[2])))
    return shapes

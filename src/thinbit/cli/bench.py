"""The commands under `thinbit bench`, and their options."""

import importlib
import re
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Context, Option

from thinbit.cli import options
from thinbit.cli.options import MAX_BATCH, MAX_PIXELS, MAX_SIDE, Device, Dtype, Json, given, not_negative
from thinbit.cli.output import with_flags
from thinbit.errors import ThinbitError

app = typer.Typer(
    help="Time single layers, quantization, decoding and denoising.\n\nExample: thinbit bench linear --rows 1",
    rich_markup_mode=None,
)
Floats = Annotated[Dtype, Option(help="Of the floats.")]
Out = Annotated[Path, Option(metavar="DIR", help="Gets the results as JSON, CSV and a plot.")]
OUT = Path("bench")


class Attention(StrEnum):
    auto = "auto"
    torch = "torch"
    thinbit = "thinbit"
    eight_bit = "8bit"
    fp8 = "fp8"


def _shape(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,9}) *[x,] *([0-9]{1,9})", text.strip().lower())
    if not match or not all(0 < int(side) <= MAX_SIDE for side in match.groups()):
        raise ThinbitError(f"--shape: '{text}' is not two sizes from 1 to {MAX_SIDE}, such as 4096x6144.")
    return int(match[1]), int(match[2])


@app.command()
def linear(
    context: Context,
    preset: Annotated[
        str | None, Option(metavar="NAME", help="llama-3.1-8b (the default), qwen2.5-7b or accumulation.")
    ] = None,
    shapes: Annotated[
        list[str] | None, Option("--shape", parser=_shape, metavar="INxOUT", help="Such as 4096x6144. Repeatable.")
    ] = None,
    rows: Annotated[list[int] | None, Option(min=1, max=MAX_SIDE, help="Rows of the input. Repeatable.")] = None,
    schemes: Annotated[list[str] | None, Option("--scheme", help="Repeatable. The default is the fast ones.")] = None,
    out: Out = OUT,
    device: Device = None,
    dtype: Floats = Dtype.bfloat16,
    json: Json = False,
) -> None:
    """Time and error of a linear layer in each scheme, beside the float layer.

    Example: thinbit bench linear --shape 4096x14336 --rows 1 --rows 128 --scheme int8 --scheme int4
    """
    _run(context, given(locals()), as_json=json)


@app.command()
def cast(
    context: Context,
    shapes: Annotated[
        list[str] | None,
        Option("--shape", parser=_shape, metavar="ROWSxCOLUMNS", help="The default is 4096x11008. Repeatable."),
    ] = None,
    formats: Annotated[list[str] | None, Option("--format", help="Such as mxfp4. Repeatable.")] = None,
    out: Out = OUT,
    device: Device = None,
    dtype: Floats = Dtype.bfloat16,
    json: Json = False,
) -> None:
    """Bandwidth of quantizing and dequantizing each format, beside a plain copy.

    Example: thinbit bench cast --format mxfp4
    """
    _run(context, given(locals()), as_json=json)


@app.command()
def decode(
    context: Context,
    model: options.Model,
    schemes: Annotated[
        list[str] | None, Option("--scheme", help="Repeatable. bf16 is the float model. The default is 11 rows.")
    ] = None,
    skip: options.Skip = None,
    batch: options.Batch = None,
    prompt_tokens: Annotated[int | None, Option(min=1, max=MAX_SIDE, help="The default is 32.")] = None,
    new_tokens: Annotated[int | None, Option(min=1, max=MAX_SIDE, help="The default is 200.")] = None,
    kv_cache: options.Cache = options.KvCache.float,
    text: options.Text = None,
    dataset: options.Dataset = None,
    fields: options.Fields = None,
    tokens: options.Tokens = None,
    out: Out = OUT,
    device: Device = None,
    dtype: Floats = Dtype.bfloat16,
    json: Json = False,
) -> None:
    """Speed and memory of a language model in each scheme. With real weights and --text, also perplexity and KL.

    For random weights, MODEL is a config.json, or a built-in name such as llama-3.1-8b or qwen3-30b-a3b.

    Example: thinbit bench decode llama-3.1-8b --scheme bf16 --scheme int4wo-64
    """
    _run(context, given(locals()), as_json=json)


@app.command()
def diffusion(
    context: Context,
    model: options.Model,
    schemes: Annotated[
        list[str] | None, Option("--scheme", help="Repeatable. The default is float, the 8-bit ones and auto.")
    ] = None,
    batch_sizes: Annotated[
        list[int] | None, Option("--batch", min=1, max=MAX_BATCH, help="Images at once. Repeatable. The default is 1.")
    ] = None,
    fuse: Annotated[bool | None, Option(help="The default is both.")] = None,
    compile: Annotated[bool | None, Option(help="The default is both on a GPU, and off on a CPU.")] = None,
    sparsify: Annotated[bool | None, Option(help="The default is both on a GPU, and off on a CPU.")] = None,
    attention: Annotated[Attention, Option(help="thinbit, 8bit and fp8 apply to the fused rows.")] = Attention.auto,
    budget: Annotated[
        float | None, Option(callback=not_negative, help="Relative error, for auto. The default is 0.05.")
    ] = None,
    size: Annotated[
        int | None, Option(min=16, max=MAX_PIXELS, help="Height and width. The default is the model's.")
    ] = None,
    steps: options.Steps = None,
    prompts: options.ImagePrompts = None,
    call_options: options.CallOptions = None,
    images: Annotated[bool, Option("--images", help="Write each row's image beside the untouched one.")] = False,
    out: Out = OUT,
    device: Device = None,
    dtype: Floats = Dtype.bfloat16,
    json: Json = False,
) -> None:
    """Time, memory and error of a denoising step for each scheme and switch. With real weights, also PSNR.

    For random weights, MODEL is pixart-sigma, flux-dev, flux2-klein, qwen-image, z-image, sd3.5-large, wan,
    hunyuan-video or ltx-video.

    Example: thinbit bench diffusion pixart-sigma --scheme float --scheme fp8+fp8 --batch 1 --batch 4
    """
    _run(context, given(locals()), as_json=json)


def _run(context: Context, arguments: dict[str, Any], *, as_json: bool) -> None:
    """A command has a module in bench/ and a function in bench_summaries.py, both of its name."""
    from thinbit.bench.common import Results
    from thinbit.cli import bench_summaries

    name = str(context.command.name)
    device, dtype = arguments.pop("device", None), arguments.pop("dtype").value
    results = Results(arguments.pop("out") / name, device, dtype, reword=partial(with_flags, command=context.command))
    importlib.import_module(f"thinbit.bench.{name}").run(results, **arguments)
    getattr(bench_summaries, name)(results).show(as_json)

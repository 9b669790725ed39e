"""The commands and their options. The work, and torch with it, is imported once the arguments have parsed."""

import math
import os
import re
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import thinbit
from thinbit.cli.output import failed, interrupted
from thinbit.errors import ThinbitError, first_line, is_out_of_memory

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
bench = typer.Typer(
    help="Time single layers and casts.\n\nExample: thinbit bench linear --rows 1", rich_markup_mode=None
)
app.add_typer(bench, name="bench")
MAX_SIDE = 1 << 24
OUT_OF_MEMORY = "out of memory. Free some, or try a smaller --dtype or another --device."
FLAGS = {"max_bytes": "--max-size", "time_limit": "--time-limit", "skip": "--skip"}
SIZE_UNITS = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


class Dtype(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *((?:[kmg]i?)?)b?", text.strip().lower())
    if not match:
        raise typer.BadParameter(f"'{text}' is not a size such as 150MB or 4.5GB.")
    return int(float(match[1]) * SIZE_UNITS[match[2]])


def _shapes(texts: list[str] | None) -> list[tuple[int, int]]:
    shapes = []
    for text in texts or ():
        match = re.fullmatch(r"([0-9]{1,9}) *[x,] *([0-9]{1,9})", text.strip().lower())
        if not match or not all(0 < int(side) <= MAX_SIDE for side in match.groups()):
            raise ThinbitError(f"--shape: '{text}' is not two sizes from 1 to {MAX_SIDE}, such as 4096x6144.")
        shapes.append((int(match[1]), int(match[2])))
    return shapes


def _not_negative(value: float | None) -> float | None:
    if value is not None and (math.isnan(value) or value < 0):
        raise typer.BadParameter("must be zero or more.")
    return value


Model = Annotated[str, typer.Argument(metavar="MODEL", help="A hub name or a folder.", show_default=False)]
Out = Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder, or an earlier checkpoint to replace.")]
Text = Annotated[Path | None, typer.Option(metavar="FILE", help="Plain text, or JSON Lines with a 'text' field.")]
Skip = Annotated[list[str] | None, typer.Option(metavar="NAME", help="A layer or glob to leave in float. Repeatable.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda, cuda:1, ... The default is the GPU if there is one.")]
Precision = Annotated[
    Dtype | None, typer.Option("--dtype", help="The default is the stored one, if the device has it.")
]
Floats = Annotated[Dtype, typer.Option("--dtype", help="Of the floats.")]
Results = Annotated[Path, typer.Option(metavar="DIR", help="Gets the results as JSON, CSV and a plot.")]
Json = Annotated[bool, typer.Option("--json", help="Print the results as JSON.")]


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print it.")] = False
) -> None:
    """Makes a PyTorch model as fast as it can be on this hardware, inside an accuracy budget.

    Example: thinbit tune HuggingFaceTB/SmolLM2-135M-Instruct --out smol
    """
    if version or context.invoked_subcommand is None:
        print(thinbit.__version__ if version else context.get_help())
        raise typer.Exit


@app.command()
def tune(
    model: Model,
    out: Out,
    budget: Annotated[
        float,
        typer.Option(
            callback=_not_negative,
            help="KL in nats per token, or relative error if there are no logits. 'inf' lifts it.",
        ),
    ] = 0.02,
    max_size: Annotated[int | None, typer.Option(parser=_size, metavar="SIZE", help="A cap, such as 150MB.")] = None,
    time_limit: Annotated[
        float | None, typer.Option(callback=_not_negative, metavar="SECONDS", help="When to stop widening the search.")
    ] = None,
    text: Text = None,
    scheme: Annotated[list[str] | None, typer.Option(help="Choose only among these schemes. Repeatable.")] = None,
    skip: Skip = None,
    device: Device = None,
    dtype: Precision = None,
    json: Json = False,
) -> None:
    """Measure, quantize, verify and save the fastest model inside the budget.

    Without --text, a language model is calibrated on text that it writes itself, and an encoder on a built-in sample.

    Example: thinbit tune HuggingFaceTB/SmolLM2-135M-Instruct --out smol
    """
    from thinbit.cli import convert

    convert.tune(model, out, budget, max_size, time_limit, text, scheme, skip or [], device, dtype).show(json)


@app.command()
def quantize(
    model: Model,
    out: Out,
    scheme: Annotated[str | None, typer.Option(help="One scheme for every layer: int8, int4:g64, fp8+fp8, ...")] = None,
    plan: Annotated[Path | None, typer.Option(metavar="FILE", help="A plan.json, instead of --scheme.")] = None,
    skip: Skip = None,
    device: Device = None,
    dtype: Precision = None,
    json: Json = False,
) -> None:
    """Apply one scheme or a saved plan, without measuring, and save the result.

    Example: thinbit quantize openai-community/gpt2 --scheme int8 --skip lm_head --out gpt2-int8
    """
    if (scheme is None) == (plan is None):
        raise ThinbitError("give either --scheme, such as --scheme int8, or --plan FILE.")
    from thinbit.cli import convert

    convert.quantize(model, out, scheme, plan, skip or [], device, dtype).show(json)


@app.command("eval")
def evaluate(
    model: Model,
    reference: Annotated[
        str | None, typer.Option(metavar="MODEL", help="What to compare with. The default is the model's original.")
    ] = None,
    text: Text = None,
    tokens: Annotated[int, typer.Option(min=64, help="About how many tokens to judge on.")] = 4096,
    device: Device = None,
    dtype: Precision = None,
    json: Json = False,
) -> None:
    """Perplexity, and KL and top-1 agreement against the float model.

    Example: thinbit eval smol --text wiki.txt
    """
    from thinbit.cli import use

    use.evaluate(model, reference, text, tokens, device, dtype).show(json)


@app.command()
def generate(
    model: Model,
    prompt: Annotated[str, typer.Option(help="The text to answer or continue.")],
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, help="The default is 128, or what the model's context has room for.")
    ] = None,
    temperature: Annotated[float, typer.Option(callback=_not_negative, help="0 takes the likeliest token.")] = 0.0,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="For sampling.")] = 0,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt, without the model's chat template.")] = False,
    device: Device = None,
    dtype: Precision = None,
    json: Json = False,
) -> None:
    """Generate text with a tuned or a float model.

    Example: thinbit generate smol --prompt "Why is the sky blue?"
    """
    from thinbit.cli import use

    use.generate(model, prompt, max_new_tokens, temperature, seed, device, dtype, raw=raw, stream=not json).show(json)


@app.command()
def cache(
    clear: Annotated[
        bool, typer.Option("--clear", help="Delete the timings, so that they are measured again.")
    ] = False,
    json: Json = False,
) -> None:
    """Show each shape's candidates: their times, the winner, and why any could not run.

    Example: thinbit cache --json
    """
    from thinbit.cli import timings

    (timings.clear() if clear else timings.show()).show(json)


@bench.command("linear")
def bench_linear(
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


@bench.command("cast")
def bench_cast(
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


def run(arguments: list[str]) -> int:
    """The exit code. A refusal, a wrong argument and Ctrl-C are each one line on stderr."""
    for name, value in (("TRANSFORMERS_VERBOSITY", "critical"), ("HF_HUB_VERBOSITY", "error")):
        os.environ.setdefault(name, value)
    try:
        code = typer.main.get_command(app).main(arguments, "thinbit", standalone_mode=False)
        if code == 130:
            raise KeyboardInterrupt
        sys.stdout.flush()
    except (KeyboardInterrupt, typer.Abort):
        return interrupted()
    except ThinbitError as error:
        if is_out_of_memory(error.__cause__):
            return failed(OUT_OF_MEMORY, 1)
        return failed(_with_flags(str(error)), 1)
    except OSError as error:
        sys.stdout = Path(os.devnull).open("w")  # noqa: SIM115  (Python flushes it again on exit)
        return failed(f"{error.filename or 'output'}: {first_line(error)}.", 1)
    except Exception as error:
        if hasattr(error, "format_message"):  # typer's usage errors, whose base class is not public in every version
            return failed(f"{error.format_message()} See --help.", 2)
        if is_out_of_memory(error):
            return failed(OUT_OF_MEMORY, 1)
        raise
    return code or 0


def _with_flags(message: str) -> str:
    """The library names its own arguments."""
    argument, colon, rest = message.partition(":")
    return (FLAGS.get(argument, argument) + colon + rest).replace("skip=[...]", "--skip NAME")

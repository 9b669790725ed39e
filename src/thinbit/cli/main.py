"""The commands and their options. The work, and torch with it, is imported once the arguments have parsed."""

import os
import sys
import time
from pathlib import Path
from typing import Annotated

import typer
from typer import Context, Option

from thinbit.cli import bench, generation, options
from thinbit.cli.options import MAX_SIDE, Device, Json, Model, Precision, given, not_negative
from thinbit.cli.output import failed, interrupted, with_flags
from thinbit.cli.train_tune import train_tune
from thinbit.errors import ThinbitError, first_line, is_out_of_memory
from thinbit.progress import logging_stages
from thinbit.recipes.effort import Effort
from thinbit.version import __version__

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
app.add_typer(bench.app, name="bench")
OUT_OF_MEMORY = "out of memory. Free some, or try a smaller --dtype or another --device."
QUIET = {"TRANSFORMERS_VERBOSITY": "critical", "DIFFUSERS_VERBOSITY": "critical", "HF_HUB_VERBOSITY": "error"}


@app.callback(invoke_without_command=True)
def _root(context: Context, version: Annotated[bool, Option("--version", help="Print it.")] = False) -> None:
    """Makes a PyTorch model as fast as it can be on this hardware, inside an accuracy budget.

    Example: thinbit tune HuggingFaceTB/SmolLM2-135M-Instruct --out smol
    """
    if version or context.invoked_subcommand is None:
        print(__version__ if version else context.get_help())
        raise typer.Exit


@app.command()
def tune(
    model: Model,
    out: options.Out,
    budget: Annotated[
        float | None,
        Option(
            callback=not_negative,
            help="The most error, by --metric. 'inf' lifts it. "
            "The default is 0.02, 0.002 for cosine, and 0.05 for a pipeline.",
        ),
    ] = None,
    metric: Annotated[
        options.Metric | None,
        Option(
            help="The default is KL in nats per token, 1 - cosine for an embedding model, and relative error for any "
            "other model without logits."
        ),
    ] = None,
    max_bytes: Annotated[
        int | None, Option("--max-size", parser=options.size, metavar="SIZE", help="A cap, such as 150MB.")
    ] = None,
    bits: Annotated[
        float | None, Option(callback=not_negative, help="A cap on the mean bits a weight, scales included.")
    ] = None,
    effort: Annotated[
        Effort | None, Option(help="fast does not calibrate, and best also distils. The default is normal.")
    ] = None,
    no_fold: options.NoFold = False,
    report: Annotated[
        Path | None, Option(metavar="FILE.html", help="Measures other plans too, and plots them on one page.")
    ] = None,
    time_limit: Annotated[
        float | None,
        Option(
            callback=not_negative,
            metavar="SECONDS",
            help="For the whole command. Less time means less text and fewer candidates.",
        ),
    ] = None,
    text: options.Text = None,
    dataset: options.Dataset = None,
    fields: options.Fields = None,
    schemes: Annotated[list[str] | None, Option("--scheme", help="Choose only among these. Repeatable.")] = None,
    skip: options.Skip = None,
    server: options.For = None,
    format: options.Saved = None,
    push_to_hub: options.PushToHub = None,
    private: options.Private = False,
    batch: options.Batch = None,
    prompt_tokens: Annotated[
        int | None, Option(min=1, max=MAX_SIDE, help="The default is 16, or 256 for an encoder.")
    ] = None,
    new_tokens: Annotated[
        int | None, Option(min=1, max=MAX_SIDE, help="The default is 32 on a CPU and 128 on a GPU.")
    ] = None,
    draft: Annotated[
        str | None, Option(metavar="ngram|mtp|MODEL", help="Also measure what speculative decoding gains with this.")
    ] = None,
    prompts: options.ImagePrompts = None,
    steps: options.Steps = None,
    height: options.Pixels = None,
    width: options.Pixels = None,
    call_options: options.CallOptions = None,
    text_encoder: options.TextEncoder = None,
    images: Annotated[
        Path | None, Option(metavar="FILE", help="Gets a pipeline's float and tuned image, side by side.")
    ] = None,
    device: Device = None,
    dtype: Precision = None,
    json: Json = False,
) -> None:
    """Measure, quantize, verify and save the fastest model inside the budget.

    Without --text, a language model is calibrated on text that it writes itself, and an encoder on a built-in sample.
    --bits without --budget gives the most accurate plan of that size. So does --max-size, if 0.02 is out of reach.
    --batch, --prompt-tokens and --new-tokens describe the generation that a language model should be fast at. The
    first two also size an encoder's batch.

    A diffusers pipeline is evaluated on the steps that it takes for --prompt, --steps, --height and --width. Its
    --dtype defaults to bfloat16 on a GPU.

    Example: thinbit tune HuggingFaceTB/SmolLM2-135M-Instruct --out smol

    Example: thinbit tune PixArt-alpha/PixArt-Sigma-XL-2-1024-MS --out pixart --images compared.png
    """
    arguments, start = given(locals()), time.monotonic()
    from thinbit.cli import summaries
    from thinbit.cli.allocator import keep_freed_memory
    from thinbit.recipes.tune import TuneJob, tune

    keep_freed_memory()
    job = TuneJob(**arguments)
    with logging_stages(start):
        tuned = tune(job, start)
    summaries.tuned(job, tuned).show(json)


@app.command()
def quantize(
    model: Model,
    out: options.Out,
    scheme: Annotated[str | None, Option(help="One scheme for every layer: int8, int4:g64, fp8+fp8, ...")] = None,
    plan: Annotated[Path | None, Option(metavar="FILE", help="A plan.json, instead of --scheme.")] = None,
    embeddings: Annotated[
        bool, Option("--embeddings", help="Also quantize embedding tables that no linear layer shares.")
    ] = False,
    skip: options.Skip = None,
    text: options.Text = None,
    dataset: options.Dataset = None,
    fields: options.Fields = None,
    effort: Annotated[
        Effort | None,
        Option(help="fast does not calibrate; best distils. The default is normal with --text or a calibrated plan."),
    ] = None,
    no_fold: options.NoFold = False,
    server: options.For = None,
    format: options.Saved = None,
    push_to_hub: options.PushToHub = None,
    private: options.Private = False,
    text_encoder: options.TextEncoder = None,
    device: Device = None,
    dtype: Precision = None,
    json: Json = False,
) -> None:
    """Apply one scheme or a saved plan, without measuring, and save the result.

    MODEL is any model of transformers, for text, images or speech, or a diffusers pipeline.

    --text calibrates the weights (GPTQ). Without it, --effort normal or best does so on the model's own text.
    Without calibration, the model is read one weight at a time and need not fit in memory.

    Of a diffusers pipeline, the scheme goes to the transformer's blocks, and --dtype defaults to bfloat16 on a GPU.

    Example: thinbit quantize openai-community/gpt2 --scheme int8 --skip lm_head --out gpt2-int8
    """
    arguments = given(locals())
    from thinbit.cli import summaries
    from thinbit.recipes.quantize import QuantizeJob, quantize

    job = QuantizeJob(**arguments)
    summaries.quantized(job, quantize(job)).show(json)


@app.command("eval")
def evaluate(
    context: Context,
    model: Model,
    reference: Annotated[
        str | None, Option(metavar="MODEL", help="What to compare with. The default is the model's original.")
    ] = None,
    text: options.Text = None,
    dataset: options.Dataset = None,
    fields: options.Fields = None,
    tokens: options.Tokens = None,
    device: Device = None,
    dtype: Precision = None,
    json: Json = False,
) -> None:
    """Perplexity, and KL and top-1 agreement against the float model. For an embedding model, the cosine.

    Example: thinbit eval smol --text wiki.txt
    """
    arguments = given(locals())
    from thinbit.cli import summaries
    from thinbit.recipes.evaluate import evaluate

    result = evaluate(**arguments)
    notes = [with_flags(note, context.command) for note in result.notes]
    summaries.evaluated(model, result, notes).show(json)


app.command()(generation.generate)
app.command()(generation.chat)
app.command()(generation.serve)
app.command()(train_tune)


@app.command()
def cache(
    clear: Annotated[bool, Option("--clear", help="Delete the timings and calibrations.")] = False,
    json: Json = False,
) -> None:
    """Show each shape's candidates: their times, the winner, and why any could not run.

    Example: thinbit cache --json
    """
    from thinbit.cli import timings

    (timings.clear() if clear else timings.show()).show(json)


def run(arguments: list[str]) -> int:
    """The exit code. A refusal, a wrong argument and Ctrl-C are each one line on stderr."""
    for name, value in QUIET.items():
        os.environ.setdefault(name, value)
    command = typer.main.get_command(app)
    try:
        code = command.main(arguments, "thinbit", standalone_mode=False)
        if code == 130:
            raise KeyboardInterrupt
        sys.stdout.flush()
    except (KeyboardInterrupt, typer.Abort):
        return interrupted()
    except ThinbitError as error:
        if is_out_of_memory(error.__cause__):
            return failed(OUT_OF_MEMORY, 1)
        for word in arguments[:2]:
            command = getattr(command, "commands", {}).get(word, command)
        return failed(with_flags(str(error), command), 1)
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

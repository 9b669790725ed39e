"""The commands and their options. The work, and torch with it, is imported once the arguments have parsed."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from thinbit.cli import bench_commands
from thinbit.cli.flags import with_flags
from thinbit.cli.options import (
    MAX_SIDE,
    Batch,
    Cache,
    Device,
    Effort,
    Format,
    Json,
    KvCache,
    Model,
    NoFold,
    Out,
    Pixels,
    Precision,
    Saved,
    Server,
    Skip,
    Text,
    TextEncoder,
    not_negative,
    size,
)
from thinbit.cli.output import failed, interrupted
from thinbit.cli.train_tune import train_tune
from thinbit.errors import ThinbitError, first_line, is_out_of_memory
from thinbit.version import __version__

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
app.add_typer(bench_commands.app, name="bench")
OUT_OF_MEMORY = "out of memory. Free some, or try a smaller --dtype or another --device."
QUIET = {"TRANSFORMERS_VERBOSITY": "critical", "DIFFUSERS_VERBOSITY": "critical", "HF_HUB_VERBOSITY": "error"}


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print it.")] = False
) -> None:
    """Makes a PyTorch model as fast as it can be on this hardware, inside an accuracy budget.

    Example: thinbit tune HuggingFaceTB/SmolLM2-135M-Instruct --out smol
    """
    if version or context.invoked_subcommand is None:
        print(__version__ if version else context.get_help())
        raise typer.Exit


@app.command()
def tune(
    model: Model,
    out: Out,
    budget: Annotated[
        float | None,
        typer.Option(
            callback=not_negative,
            help="KL in nats per token, or relative error if there are no logits. 'inf' lifts it. "
            "The default is 0.02, and 0.05 for a pipeline.",
        ),
    ] = None,
    max_size: Annotated[int | None, typer.Option(parser=size, metavar="SIZE", help="A cap, such as 150MB.")] = None,
    bits: Annotated[
        float | None, typer.Option(callback=not_negative, help="A cap on the mean bits a weight, scales included.")
    ] = None,
    effort: Annotated[
        Effort | None, typer.Option(help="fast rounds without data, and best takes the most. The default is normal.")
    ] = None,
    no_fold: NoFold = False,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Measures other plans too, and draws them on one page.")
    ] = None,
    time_limit: Annotated[
        float | None, typer.Option(callback=not_negative, metavar="SECONDS", help="When to stop widening the search.")
    ] = None,
    text: Text = None,
    scheme: Annotated[list[str] | None, typer.Option(help="Choose only among these schemes. Repeatable.")] = None,
    skip: Skip = None,
    server: Annotated[
        Server | None, typer.Option("--for", help="Choose only what this server runs, and save compressed-tensors.")
    ] = None,
    format: Saved = None,
    batch: Batch = None,
    prompt_tokens: Annotated[int | None, typer.Option(min=1, max=MAX_SIDE, help="The default is 16.")] = None,
    new_tokens: Annotated[
        int | None, typer.Option(min=1, max=MAX_SIDE, help="The default is 32 on a CPU and 128 on a GPU.")
    ] = None,
    prompt: Annotated[
        list[str] | None, typer.Option(help="What a pipeline draws. Repeatable. The default is four built-in ones.")
    ] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Denoising steps. The default is the pipeline's.")] = None,
    height: Pixels = None,
    width: Pixels = None,
    call_option: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Another argument of the pipeline. Repeatable.")
    ] = None,
    text_encoder: TextEncoder = None,
    images: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Gets a pipeline's float and tuned image, side by side.")
    ] = None,
    device: Device = None,
    dtype: Precision = None,
    json: Json = False,
) -> None:
    """Measure, quantize, verify and save the fastest model inside the budget.

    Without --text, a language model is calibrated on text that it writes itself, and an encoder on a built-in sample.
    --bits without --budget gives the most accurate plan of that size. So does --max-size, if 0.02 is out of reach.
    --batch, --prompt-tokens and --new-tokens describe the generation that a language model should be fast at.

    A diffusers pipeline is judged on the steps that it takes for --prompt, --steps, --height and --width. Its --dtype
    defaults to bfloat16 on a GPU.

    Example: thinbit tune HuggingFaceTB/SmolLM2-135M-Instruct --out smol

    Example: thinbit tune PixArt-alpha/PixArt-Sigma-XL-2-1024-MS --out pixart --images compared.png
    """
    for_text: dict[str, object] = {"--max-size": max_size, "--text": text, "--batch": batch}
    for_text |= {"--prompt-tokens": prompt_tokens, "--new-tokens": new_tokens}
    for_text |= {"--bits": bits, "--effort": effort, "--no-fold": no_fold or None, "--report": report}
    for_text |= {"--for": server, "--format": None if format is Format.thinbit else format}
    for_pipelines: dict[str, object] = {"--prompt": prompt, "--steps": steps, "--height": height, "--width": width}
    for_pipelines |= {"--call-option": call_option, "--text-encoder": text_encoder, "--images": images}
    if _is_pipeline(model, for_text, for_pipelines):
        from thinbit.cli import convert_pipeline

        drawing = convert_pipeline.Drawing(
            prompts=prompt, steps=steps, height=height, width=width, options=call_option or [], images=images
        )
        convert_pipeline.tune(
            model, out, budget, time_limit, scheme, skip or [], text_encoder, drawing, device, dtype
        ).show(json)
        return
    from thinbit.cli import convert
    from thinbit.cli.workload import Wanted

    limits = convert.Limits(budget=budget, max_size=max_size, bits=bits, seconds=time_limit)
    rounding = convert.Rounding(effort=effort, text=text, fold=not no_fold)
    wanted = Wanted(batch, prompt_tokens, new_tokens)
    saved = format or (Format.compressed if server else Format.thinbit)
    target = convert.Target(out=out, format=saved.value, served=server is not None)
    convert.tune(model, target, limits, rounding, scheme, skip or [], wanted, report, device, dtype).show(json)


@app.command()
def quantize(
    model: Model,
    out: Out,
    scheme: Annotated[str | None, typer.Option(help="One scheme for every layer: int8, int4:g64, fp8+fp8, ...")] = None,
    plan: Annotated[Path | None, typer.Option(metavar="FILE", help="A plan.json, instead of --scheme.")] = None,
    skip: Skip = None,
    text: Text = None,
    effort: Annotated[
        Effort | None,
        typer.Option(help="fast rounds without data. The default is normal with --text or a calibrated plan."),
    ] = None,
    no_fold: NoFold = False,
    format: Saved = None,
    text_encoder: TextEncoder = None,
    device: Device = None,
    dtype: Precision = None,
    json: Json = False,
) -> None:
    """Apply one scheme or a saved plan, without measuring, and save the result.

    --text calibrates the rounding. Without it, --effort normal or best does so on the model's own text.
    Without calibration, the model is read one weight at a time and need not fit in memory.

    Of a diffusers pipeline, the scheme goes to the transformer's blocks, and --dtype defaults to bfloat16 on a GPU.

    Example: thinbit quantize openai-community/gpt2 --scheme int8 --skip lm_head --out gpt2-int8
    """
    if (scheme is None) == (plan is None):
        raise ThinbitError("give either --scheme, such as --scheme int8, or --plan FILE.")
    if text and effort is Effort.fast:
        raise ThinbitError("--effort: fast rounds without data, so it has no use for --text. Leave out one of them.")
    for_text: dict[str, object] = {"--text": text, "--effort": effort, "--no-fold": no_fold or None}
    for_text["--format"] = None if format is Format.thinbit else format
    if _is_pipeline(model, for_text, {"--text-encoder": text_encoder}):
        from thinbit.cli import convert_pipeline

        convert_pipeline.quantize(model, out, scheme, plan, skip or [], text_encoder, device, dtype).show(json)
        return
    from thinbit.cli import convert

    rounding = convert.Rounding(effort=effort, text=text, fold=not no_fold)
    target = convert.Target(out=out, format=(format or Format.thinbit).value)
    convert.quantize(model, target, scheme, plan, rounding, skip or [], device, dtype).show(json)


def _is_pipeline(model: str, for_text: Mapping[str, object], for_pipelines: Mapping[str, object]) -> bool:
    """Refuses any flag of the other kind that was given."""
    from thinbit.io.pipeline_source import names_pipeline

    found = names_pipeline(model)
    for flag, value in (for_text if found else for_pipelines).items():
        if value is not None and found:
            advice = "Give --prompt instead." if flag == "--text" and "--prompt" in for_pipelines else "Leave it out."
            raise ThinbitError(f"{flag}: is for text models, and {model} is a diffusers pipeline. {advice}")
        if value is not None:
            raise ThinbitError(
                f"{flag}: is for diffusers pipelines, and no model_index.json was found at '{model}'. Leave it out, "
                "or check the name and your login."
            )
    return found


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
    from thinbit.cli.evaluate import evaluate

    evaluate(model, reference, text, tokens, device, dtype).show(json)


@app.command()
def generate(
    model: Model,
    prompt: Annotated[list[str], typer.Option(help="The text to answer or continue. Repeat it for a batch.")],
    system: Annotated[str | None, typer.Option(help="A system message for the chat template.")] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, help="The default is 128, or what the model's context has room for.")
    ] = None,
    temperature: Annotated[float, typer.Option(callback=not_negative, help="0 takes the likeliest token.")] = 0.0,
    top_k: Annotated[int | None, typer.Option(min=1, help="Sample among this many of the likeliest tokens.")] = None,
    top_p: Annotated[float, typer.Option(help="Sample among the likeliest tokens that reach this probability.")] = 1.0,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="For sampling.")] = 0,
    stop_token: Annotated[
        list[int] | None, typer.Option(min=0, metavar="ID", help="Ends an answer, as the model's own do. Repeatable.")
    ] = None,
    kv_cache: Cache = KvCache.float,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt, without the model's chat template.")] = False,
    device: Device = None,
    dtype: Precision = None,
    json: Json = False,
) -> None:
    """Generate text with a tuned or a float model.

    Example: thinbit generate smol --prompt "Why is the sky blue?"
    """
    from thinbit.cli.generate import Settings, generate

    settings = Settings(
        system=system,
        raw=raw,
        new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        stop_tokens=stop_token or [],
        kv_cache=kv_cache.value,
    )
    generate(model, prompt, settings, device, dtype, stream=not json).show(json)


app.command()(train_tune)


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


def run(arguments: list[str]) -> int:
    """The exit code. A refusal, a wrong argument and Ctrl-C are each one line on stderr."""
    for name, value in QUIET.items():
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
        return failed(with_flags(str(error), arguments[0]), 1)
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

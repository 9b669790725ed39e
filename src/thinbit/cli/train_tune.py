"""`thinbit train-tune`, and its options."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from thinbit.cli.options import Device, Json, given, size
from thinbit.cli.output import Output
from thinbit.errors import ThinbitError

MODEL = "A hub name, a config.json or llama-500m. Weights are random."


def train_tune(
    model: Annotated[str, Argument(metavar="MODEL", help=MODEL, show_default=False)],
    micro_batches: Annotated[
        list[str] | None,
        Option("--micro-batch", metavar="N,...", help="The default is 8,16,24,32,48,64 on a GPU and 1,2,4 on a CPU."),
    ] = None,
    contexts: Annotated[
        list[str] | None,
        Option("--context", metavar="N,...", help="The default is 1024,2048 on a GPU and 128,256 on a CPU."),
    ] = None,
    precisions: Annotated[
        list[str] | None,
        Option(
            "--precision",
            metavar="NAME,...",
            help="Of bf16, fp8, fp8:row, mxfp8, mxfp6, mxfp4. The default is bf16,fp8.",
        ),
    ] = None,
    methods: Annotated[
        list[str] | None, Option("--method", metavar="NAME,...", help="Of full and lora. The default is full.")
    ] = None,
    optimizer_states: Annotated[
        list[str] | None,
        Option("--optimizer-state", metavar="TYPE,...", help="Of float32 and bf16. The default is float32."),
    ] = None,
    tokens: Annotated[
        list[str] | None, Option(metavar="N,...", help="Lengths of runs to price, such as 20B,50B.")
    ] = None,
    price: Annotated[float | None, Option(metavar="DOLLARS", help="Of one GPU for one hour.")] = None,
    time_limit: Annotated[float | None, Option(metavar="SECONDS", help="For all the trials together.")] = None,
    trial_timeout: Annotated[float, Option(metavar="SECONDS", help="When a trial counts as hung.")] = 300,
    max_memory: Annotated[
        int | None, Option(parser=size, metavar="SIZE", help="A cap on a trial's memory, such as 40GB.")
    ] = None,
    peak_tflops: Annotated[
        float | None, Option(help="What MFU is a share of. The default is the rated or the measured peak.")
    ] = None,
    compile: Annotated[
        bool | None, Option(help="The default is to compile on a GPU, and not on a CPU.", show_default=False)
    ] = None,
    max_autotune: Annotated[bool, Option(help="Try it on the winner, if compiling is on.")] = True,
    products: Annotated[bool, Option(help="Time each GEMM shape on each backend.")] = True,
    out: Annotated[
        Path, Option(metavar="DIR", help="Gets tune_results.json and a plot. A later run resumes from it.")
    ] = Path("train-tune"),
    fresh: Annotated[bool, Option("--fresh", help="Replace the results in --out, and reuse none.")] = False,
    repo: Annotated[
        str | None,
        Option("--push-to-hub", metavar="REPO", help="Upload the results there. A new repository is private."),
    ] = None,
    device: Device = None,
    json: Json = False,
) -> None:
    """Find the fastest micro-batch, context and precision to train a model with, and price the run.

    For several GPUs: torchrun --nproc-per-node 8 -m thinbit train-tune MODEL

    Example: thinbit train-tune llama-500m --tokens 20B,50B --price 2.99
    """
    options = {name: value for name, value in given(locals()).items() if name != "repo"}
    from thinbit.train.sweep import api, ranks, settings, store, summary

    if repo is not None:
        settings.repository(repo)
    try:
        sweep = api.tune(**options)
    except ranks.LeaderError:
        return  # torchrun would end rank 0 at this rank's failure, before it has said why
    if ranks.rank_and_size()[0]:
        return
    data, failure = sweep.to_dict(), None
    written = f"Took {data['seconds']:,.0f} s. Written: {out / store.RESULTS} and {out / store.PLOT}"
    if sweep.best is None:
        failure = f"no trial ran to its end ({summary.why(sweep.trials[0])}). See {out / store.RESULTS}."
    Output([str(sweep), "", written], data, failure).show(json)
    if repo is not None:
        try:
            typer.echo(f"Uploaded: {sweep.push_to_hub(repo)}", err=json)
        except ThinbitError as error:
            again = "The same command without --fresh" if fresh else "The same command"
            raise ThinbitError(f"{error} {again} reuses the trials in {out}, and uploads.") from error

"""The options that several commands share, and the parsers of their values."""

import math
import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

MAX_SIDE = 1 << 24
MAX_BATCH = 4096
MAX_PIXELS = 1 << 14
SIZE_UNITS = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


class Dtype(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


class KvCache(StrEnum):
    float = "float"
    fp8 = "fp8"


class Effort(StrEnum):
    fast = "fast"
    normal = "normal"
    best = "best"


class Format(StrEnum):
    thinbit = "thinbit"
    compressed = "compressed-tensors"


class Server(StrEnum):
    vllm = "vllm"


def size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *((?:[kmg]i?)?)b?", text.strip().lower())
    if not match:
        raise typer.BadParameter(f"'{text}' is not a size such as 150MB or 4.5GB.")
    return int(float(match[1]) * SIZE_UNITS[match[2]])


def not_negative(value: float | None) -> float | None:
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
TextEncoder = Annotated[str | None, typer.Option(metavar="SCHEME", help="For a pipeline's text encoders: int8, ...")]
Pixels = Annotated[int | None, typer.Option(min=1, max=MAX_PIXELS, help="In pixels. The default is the pipeline's.")]
Floats = Annotated[Dtype, typer.Option("--dtype", help="Of the floats.")]
Results = Annotated[Path, typer.Option(metavar="DIR", help="Gets the results as JSON, CSV and a plot.")]
NoFold = Annotated[
    bool, typer.Option("--no-fold", help="Calibrate without rescaling channels, so that float adapters still fit.")
]
Saved = Annotated[Format | None, typer.Option("--format", help="vLLM and SGLang open compressed-tensors.")]
Json = Annotated[bool, typer.Option("--json", help="Print the results as JSON.")]
Cache = Annotated[KvCache, typer.Option("--kv-cache", help="fp8 rounds keys and values, to save memory.")]
Batch = Annotated[int | None, typer.Option(min=1, max=MAX_BATCH, help="Prompts at once. The default is 1.")]

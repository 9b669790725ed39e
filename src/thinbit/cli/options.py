"""The options that several commands share, and the parsers of their values."""

import json
import math
import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from thinbit.errors import ThinbitError
from thinbit.files import json_safe

MAX_SIDE = 1 << 24
MAX_BATCH = 4096
MAX_PIXELS = 1 << 14
SIZE_UNITS = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
ASSIGNMENTS = {
    "call_options": ("--call-option", "guidance_scale=3.5"),
    "template_arguments": ("--template-arg", "enable_thinking=false"),
}


class Dtype(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


class KvCache(StrEnum):
    float = "float"
    fp8 = "fp8"


class Format(StrEnum):
    thinbit = "thinbit"
    compressed = "compressed-tensors"
    gguf = "gguf"


class Metric(StrEnum):
    kl = "kl"
    relative = "relative"
    cosine = "cosine"


class Server(StrEnum):
    vllm = "vllm"
    llama_cpp = "llama.cpp"


def size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *((?:[kmg]i?)?)b?", text.strip().lower())
    if not match:
        raise typer.BadParameter(f"'{text}' is not a size such as 150MB or 4.5GB.")
    return int(float(match[1]) * SIZE_UNITS[match[2]])


def not_negative(value: float | None) -> float | None:
    if value is not None and (math.isnan(value) or value < 0):
        raise typer.BadParameter("must be zero or more.")
    return value


def given(parameters: dict[str, Any]) -> dict[str, Any]:
    """A command's `locals()` as its recipe's arguments, which have the same names. None keeps the recipe's default."""
    arguments = {name: value for name, value in parameters.items() if value is not None}
    for name, (flag, example) in ASSIGNMENTS.items():
        if name in arguments:
            arguments[name] = _assignments(arguments[name], flag, example)
    if arguments.pop("no_fold", False):
        arguments["fold"] = False
    return {name: value for name, value in arguments.items() if name not in ("json", "context")}


def _assignments(texts: list[str], flag: str, example: str) -> dict[str, Any]:
    """Parses each NAME=VALUE. A value is JSON, one of Python's three constants, or else text."""
    options: dict[str, Any] = {}
    for text in texts:
        name, equals, value = text.partition("=")
        if not name or not equals:
            raise ThinbitError(f"{flag}: '{text}' is not NAME=VALUE, such as {example}.")
        if name in options:
            raise ThinbitError(f"{flag}: {name} is given twice. Keep one.")
        try:
            options[name] = json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
        except ValueError:
            options[name] = value
        if json_safe(options[name]) != options[name]:
            raise ThinbitError(f"{flag}: {value} is not a finite number. Give one.")
    return options


Model = Annotated[str, typer.Argument(metavar="MODEL", help="A hub name or a folder.", show_default=False)]
Out = Annotated[Path, Option(metavar="DIR", help="A new or empty folder, or an earlier checkpoint to replace.")]
Text = Annotated[
    list[Path] | None,
    Option(metavar="PATH", help="Plain text, JSON, CSV or Parquet, or a folder of those. Repeatable."),
]
Dataset = Annotated[str | None, Option(metavar="NAME[:CONFIG[:SPLIT]]", help="A data set on the hub, to use as text.")]
Fields = Annotated[
    list[str] | None, Option("--field", metavar="NAME", help="A field or column that holds text. Repeatable.")
]
Skip = Annotated[list[str] | None, Option(metavar="NAME", help="A layer or glob to leave in float. Repeatable.")]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:1, ... The default is the GPU if there is one.")]
Precision = Annotated[Dtype | None, Option(help="The default is the stored one, if the device has it.")]
TextEncoder = Annotated[str | None, Option(metavar="SCHEME", help="For a pipeline's text encoders: int8, ...")]
Pixels = Annotated[int | None, Option(min=1, max=MAX_PIXELS, help="In pixels. The default is the pipeline's.")]
NoFold = Annotated[
    bool, Option("--no-fold", help="Calibrate without AWQ or SmoothQuant scaling, so float adapters still fit.")
]
Saved = Annotated[Format | None, Option(help="vLLM and SGLang open compressed-tensors, and llama.cpp gguf.")]
For = Annotated[Server | None, Option("--for", help="Use only what this program runs, and save in its format.")]
PushToHub = Annotated[str | None, Option(metavar="REPO", help="Upload the result to this repository of the hub.")]
Private = Annotated[bool, Option("--private", help="With --push-to-hub: make a new repository private.")]
Json = Annotated[bool, Option("--json", help="Print the results as JSON.")]
Cache = Annotated[KvCache, Option(help="fp8 quantizes keys and values, to save memory.")]
Batch = Annotated[int | None, Option(min=1, max=MAX_BATCH, help="Prompts at once. The default is 1.")]
Steps = Annotated[int | None, Option(min=1, help="Denoising steps. The default is the pipeline's.")]
CallOptions = Annotated[
    list[str] | None, Option("--call-option", metavar="NAME=VALUE", help="An argument of the pipeline. Repeatable.")
]
ImagePrompts = Annotated[
    list[str] | None, Option("--prompt", help="For a pipeline. Repeatable; the last is compared. Four are built in.")
]
Tokens = Annotated[int | None, Option(min=64, help="About how many tokens to evaluate on. The default is 4096.")]

"""The commands that run a language model: `generate`, `chat` and `serve`."""

import contextlib
import dataclasses
import json as json_text
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from thinbit.cli import options
from thinbit.cli.options import Cache, Device, Json, KvCache, Model, Precision, given, not_negative
from thinbit.cli.output import Output
from thinbit.errors import ThinbitError, explained
from thinbit.serve.settings import Settings

System = Annotated[str | None, Option(help="A system message for the chat template.")]
TemplateArguments = Annotated[
    list[str] | None,
    Option("--template-arg", metavar="NAME=VALUE", help="For the chat template: enable_thinking=false. Repeatable."),
]
Base = Annotated[
    str | None, Option(metavar="MODEL", help="For an adapter: its base model. The default is the one it names.")
]
Draft = Annotated[
    str | None, Option(metavar="ngram|mtp|MODEL", help="Speculative decoding: what guesses the next tokens.")
]
Temperature = Annotated[float, Option(callback=not_negative, help="0 takes the likeliest token.")]
TopK = Annotated[int | None, Option(min=1, help="Sample among this many of the likeliest tokens.")]
TopP = Annotated[float, Option(help="Sample among the likeliest tokens that reach this probability.")]
MinP = Annotated[float | None, Option(help="Sample among the tokens with this share of the likeliest's probability.")]
Repetition = Annotated[float | None, Option(help="Above 1, a token that has occurred is less likely.")]
Stop = Annotated[list[str] | None, Option(metavar="TEXT", help="An answer ends before this text. Repeatable.")]
MOST_SEED = 2**63 - 1
UNREAD_INPUT = "Standard input was not read. To answer it, leave out --prompt and --prompts. --system can instruct."


def generate(
    model: Model,
    prompts: Annotated[
        list[str] | None, Option("--prompt", help="The text to answer or continue. Repeat it for a batch.")
    ] = None,
    prompt_file: Annotated[
        Path | None,
        Option(
            "--prompts", metavar="FILE", help="One prompt a line, or JSON, CSV or Parquet. - reads piped lines or JSON."
        ),
    ] = None,
    fields: options.Fields = None,
    system: System = None,
    template_arguments: TemplateArguments = None,
    images: Annotated[
        list[Path] | None, Option("--image", metavar="FILE", help="For a vision-language model. Repeatable.")
    ] = None,
    base: Base = None,
    draft: Draft = None,
    max_new_tokens: Annotated[
        int | None, Option(min=1, help="The default is 128, or what the model's context has room for.")
    ] = None,
    temperature: Temperature = 0.0,
    top_k: TopK = None,
    top_p: TopP = 1.0,
    min_p: MinP = None,
    repetition_penalty: Repetition = None,
    seed: Annotated[int, Option(min=0, max=MOST_SEED, help="For sampling.")] = 0,
    stop: Stop = None,
    stop_tokens: Annotated[
        list[int] | None, Option("--stop-token", min=0, metavar="ID", help="Also ends an answer. Repeatable.")
    ] = None,
    json_schema: Annotated[Path | None, Option(metavar="FILE", help="Every answer is JSON of this schema.")] = None,
    kv_cache: Cache = KvCache.float,
    raw: Annotated[bool, Option("--raw", help="Continue the prompt, without the model's chat template.")] = False,
    device: Device = None,
    dtype: Precision = None,
    json: Json = False,
) -> None:
    """Generate text with a tuned or a float model, or with a peft adapter's folder.

    Without --prompt or --prompts, all of standard input is one prompt.

    Example: thinbit generate smol --prompt "Why is the sky blue?"
    """
    arguments = given(locals())
    if not prompts and prompt_file is None:
        arguments["prompts"] = [_piped_prompt()]
    from thinbit.cli import summaries
    from thinbit.recipes.generate import generate

    result = generate(**arguments, stream=not json)
    if str(prompt_file) not in ("-", "/dev/stdin") and _has_unread_input():
        result = dataclasses.replace(result, notes=(*result.notes, UNREAD_INPUT))
    summaries.generated(result, from_file=prompt_file is not None).show(json)


def chat(
    model: Model,
    system: System = None,
    template_arguments: TemplateArguments = None,
    base: Base = None,
    draft: Draft = None,
    max_new_tokens: Annotated[
        int | None, Option(min=1, help="Of each answer. The default is what the model's context has room for.")
    ] = None,
    temperature: Temperature = 0.0,
    top_k: TopK = None,
    top_p: TopP = 1.0,
    min_p: MinP = None,
    repetition_penalty: Repetition = None,
    seed: Annotated[int | None, Option(min=0, max=MOST_SEED, help="For sampling. The default is a new one.")] = None,
    stop: Stop = None,
    kv_cache: Cache = KvCache.float,
    device: Device = None,
    dtype: Precision = None,
    json: Annotated[bool, Option("--json", help="Print only the whole conversation, as JSON, at its end.")] = False,
) -> None:
    """Talk with a model in the terminal. Each line of standard input is a message.

    Example: thinbit chat smol --system "Answer in one sentence."
    """
    arguments = given(locals())
    from thinbit.cli.terminal import converse
    from thinbit.recipes.chat import Conversation

    conversation = Conversation(**arguments)
    converse(conversation, quiet=json)
    Output([], {"messages": conversation.messages}).show(json)


def serve(
    model: Model,
    host: Annotated[str, Option(help="0.0.0.0 lets other machines in.")] = Settings.host,
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = Settings.port,
    api_key: Annotated[
        str | None, Option(envvar="THINBIT_API_KEY", metavar="KEY", help="Every request must bear it.")
    ] = None,
    name: Annotated[
        str | None, Option("--served-model-name", help="The model's name in the API. The default is MODEL.")
    ] = None,
    max_body: Annotated[
        int | None, Option(parser=options.size, metavar="SIZE", help="Of a request. The default is 8MB.")
    ] = None,
    max_prompt_tokens: Annotated[int | None, Option(min=1, help="The default is the model's context.")] = None,
    max_queue: Annotated[
        int, Option(min=1, help="Sequences that run or wait. A further request gets status 429.")
    ] = Settings.max_queue,
    max_running: Annotated[
        int | None, Option(min=1, help="Sequences in one step. The default is 512 on a GPU and 64 on a CPU.")
    ] = None,
    cache_tokens: Annotated[
        int | None, Option(min=1, help="The KV cache's size. On a GPU, the default is what memory is left.")
    ] = None,
    drain_seconds: Annotated[
        float, Option(callback=not_negative, help="After SIGTERM or Ctrl-C, how long requests may still run.")
    ] = Settings.drain_seconds,
    base: Base = None,
    draft: Draft = None,
    kv_cache: Cache = KvCache.float,
    device: Device = None,
    dtype: Precision = None,
    json: Annotated[bool, Option("--json", help="Once it is ready, print its address as one line of JSON.")] = False,
) -> None:
    """Serve a model on one device, with OpenAI's API: chat completions, completions and models.

    Example: thinbit serve smol --port 8000
    """
    arguments = given(locals())
    names = (each.name for each in dataclasses.fields(Settings))
    settings = Settings(**{name: arguments.pop(name) for name in names if name in arguments})
    with explained("serving needs more packages", "Run: pip install 'thinbit[serve]'", ModuleNotFoundError):
        from thinbit.serve.server import serve

    def on_ready(server: Any) -> None:
        ready = {"url": server.url, "model": server.name, "loop": server.loop, "notes": server.notes}
        line = json_text.dumps(ready) if json else f"Serving {server.name} at {server.url}"
        Output([line], {}, remarks=() if json else [f"{server.loop} loop", *server.notes]).show(as_json=False)

    serve(settings=settings, on_ready=on_ready, **arguments)


def _has_unread_input() -> bool:
    """Takes none of it, and never waits: it may belong to a shell's loop, or be a pipe that nobody closes."""
    with contextlib.suppress(ImportError, OSError, ValueError):
        import fcntl
        import termios

        if sys.stdin is not None and not sys.stdin.isatty():
            return any(fcntl.ioctl(sys.stdin, termios.FIONREAD, bytes(4)))
    return False


def _piped_prompt() -> str:
    text = ""
    if sys.stdin is not None and not sys.stdin.isatty():
        with explained("standard input: cannot be read as UTF-8 text", "Convert it.", UnicodeError, OSError):
            text = sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n")
    if not text.strip():
        raise ThinbitError("no prompt: give --prompt TEXT or --prompts FILE, or pipe the text in.")
    return text

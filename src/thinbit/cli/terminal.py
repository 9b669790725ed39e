"""`thinbit chat`'s loop: reading a message, and printing the answer as it comes."""

import contextlib
import importlib
import io
import signal
import sys
import threading
from collections.abc import Iterator

from thinbit.cli.output import failed
from thinbit.errors import ThinbitError
from thinbit.recipes.chat import Conversation

HELP = "/clear forgets the conversation, and /exit or Ctrl-D leaves. Ctrl-C stops an answer. End a line in \\ for more."


def converse(conversation: Conversation, *, quiet: bool) -> None:
    """Answers go to stdout unless `quiet`, and all else to stderr. Without a terminal, a refusal ends it."""
    interactive = sys.stdin.isatty()
    _remark(*conversation.remarks, *[HELP] * interactive)
    for message in _messages(interactive):
        if message in ("/exit", "/quit"):
            return
        if message == "/clear":
            conversation.clear()
        elif message == "/help":
            _remark(HELP)
        elif message:
            try:
                _answer(conversation, message, quiet=quiet)
            except ThinbitError as error:
                if not interactive:
                    raise
                failed(str(error), 1)


def _answer(conversation: Conversation, message: str, *, quiet: bool) -> None:
    reasoning = False
    with _interruption() as interrupted:
        for reply in conversation.answer(message, interrupted.is_set):
            if reply.reasoning:
                print(reply.reasoning if reasoning else f"[{reply.reasoning}", end="", file=sys.stderr, flush=True)
                reasoning = True
            if reply.content and reasoning:
                print("]", file=sys.stderr)
                reasoning = False
            if not quiet:
                print(reply.content, end="", flush=True)
    if reasoning:
        print("]", file=sys.stderr)
    if not quiet:
        print(flush=True)
    _remark(*conversation.remarks)


def _messages(interactive: bool) -> Iterator[str]:
    if interactive:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives `input` its line editing and history
    elif isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", newline=None)
    lines: list[str] = []
    while True:
        try:
            # `input` edits lines only on the process's own stdout, which `thinbit` has pointed at stderr.
            with contextlib.redirect_stdout(sys.__stdout__):
                line = input(("... " if lines else "> ") if interactive else "")
        except EOFError:
            yield "\n".join(lines).strip()
            return
        except UnicodeError:
            raise ThinbitError("standard input: cannot be read as UTF-8 text. Convert it.") from None
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            yield "\n".join(lines).strip()
            lines = []


@contextlib.contextmanager
def _interruption() -> Iterator[threading.Event]:
    """The first Ctrl-C only sets the event, so that it cannot cut a step in two."""
    event, before = threading.Event(), signal.getsignal(signal.SIGINT)

    def interrupt(*_: object) -> None:
        event.set()
        signal.signal(signal.SIGINT, before)

    signal.signal(signal.SIGINT, interrupt)
    try:
        yield event
    finally:
        signal.signal(signal.SIGINT, before)


def _remark(*remarks: str) -> None:
    for remark in remarks:
        print(f"[{remark}]", file=sys.stderr)

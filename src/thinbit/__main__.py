"""The `thinbit` program."""

import contextlib
import io
import os
import sys

from thinbit.cli import signals
from thinbit.cli.output import interrupted


def main() -> None:
    signals.install()
    _reserve_stdout()
    try:
        from thinbit.cli.main import run

        code = run(sys.argv[1:])
    except KeyboardInterrupt:
        code = interrupted()
    sys.exit(code)


def _reserve_stdout() -> None:
    """What C libraries print goes to stderr, and so cannot break --json."""
    if not isinstance(stock := sys.stdout, io.TextIOWrapper):
        return
    stock.reconfigure(errors="replace")  # a model writes characters that the locale may lack
    with contextlib.suppress(OSError):  # a stream is closed, or is no file
        os.fstat(2)
        buffering = 1 if stock.line_buffering or stock.write_through else -1
        sys.stdout = os.fdopen(os.dup(stock.fileno()), "w", buffering, stock.encoding, stock.errors)
        os.dup2(2, stock.fileno())


if __name__ == "__main__":
    main()

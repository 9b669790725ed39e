"""The `thinbit` program."""

import io
import sys

from thinbit.cli import signals
from thinbit.cli.output import interrupted


def main() -> None:
    signals.install()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model writes characters that the locale may lack
    try:
        from thinbit.cli.main import run

        code = run(sys.argv[1:])
    except KeyboardInterrupt:
        code = interrupted()
    sys.exit(code)


if __name__ == "__main__":
    main()

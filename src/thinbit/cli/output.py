"""Prints a command's results, as lines or as JSON, or the one line that says why there are none."""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from thinbit.errors import ThinbitError
from thinbit.files import json_safe


@dataclass(frozen=True)
class Output:
    lines: list[str]
    data: dict[str, Any]
    failure: str | None = None
    """Why some results are missing. The others are still shown."""
    remarks: Sequence[str] = ()
    """Follow the lines, on stderr."""

    def show(self, as_json: bool) -> None:
        if as_json:
            print(json.dumps(json_safe(self.data), indent=1), flush=True)
        else:
            for line in self.lines:
                print(line, flush=True)
            for remark in self.remarks:
                print(f"[{remark}]", file=sys.stderr)
        if self.failure:
            raise ThinbitError(self.failure)


def failed(message: str, code: int) -> int:
    print("thinbit:", " ".join(message.splitlines()), file=sys.stderr)
    return code


def interrupted() -> int:
    return failed("interrupted. Nothing was half-written, and timings measured so far are kept.", 130)

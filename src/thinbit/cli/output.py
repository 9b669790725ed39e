"""A command's results, for people and as JSON, or the one line that says why there are none."""

import json
import math
import sys
from dataclasses import dataclass
from typing import Any

from thinbit.errors import ThinbitError


@dataclass(frozen=True)
class Output:
    lines: list[str]
    data: dict[str, Any]
    failure: str | None = None
    """Why some results are missing. The others are still shown."""

    def show(self, as_json: bool) -> None:
        if as_json:  # JSON has no inf or NaN
            data = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in self.data.items()}
            print(json.dumps(data, indent=1))
        elif self.lines:
            print("\n".join(self.lines))
        if self.failure:
            sys.stdout.flush()
            raise ThinbitError(self.failure)


def failed(message: str, code: int) -> int:
    print("thinbit:", " ".join(message.splitlines()), file=sys.stderr)
    return code


def interrupted() -> int:
    return failed("interrupted. Nothing was half-written, and timings measured so far are kept.", 130)

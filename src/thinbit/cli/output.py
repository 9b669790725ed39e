"""Prints a command's results, as lines or as JSON, or the one line that says why there are none."""

import json
import re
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


RENAMED = {"max_new_tokens": "--new-tokens", "fold": "--no-fold", "chat_template_kwargs": "--template-arg"}
"""For a command that has no parameter or flag of the argument's name."""
SUBJECTS = "ids|bits|skip|temperature|prompts|images|contexts|precisions|tokens|price|device|repo|stop|draft"
"""Any other plain word before a colon may be the name of a folder or a layer."""
NAME = re.compile(rf"`(\w+)`|^({SUBJECTS}|\w+_\w+)(?=:)|(?<= )(\w+_\w+)(?=[.,]?(?: |$))")
KEYWORD = re.compile(r"(, or pass )?\b(\w+)=(?:True|'([\w-]+)'|([\[{]?\.\.\.[\]}]?))(?: to the [A-Z]\w+)?")


def with_flags(message: str, command: Any) -> str:
    """`command` is typer's. An alternative that it has no flag for, ", or pass name=value", is left out."""
    options = {key: each for each in command.params for key in (each.name, *each.opts)}

    def flag_of(name: str) -> str | None:
        if name == "ids":
            return "--prompt" if command.name == "generate" else "MODEL"
        keys = (name, f"--{name.replace('_', '-')}", RENAMED.get(name))
        return next((options[key].opts[0] for key in keys if key in options), None)

    def keyword(match: re.Match[str]) -> str:
        alternative, name, value, placeholder = match.groups(default="")
        flag = flag_of(name)
        if flag is None:
            return "" if alternative else match[0]
        if placeholder:
            value = options[flag].metavar or ""
        return f"{alternative}{flag} {value}".rstrip()

    message = KEYWORD.sub(keyword, message)
    return NAME.sub(lambda match: flag_of(match[1] or match[2] or match[3]) or match[0], message)

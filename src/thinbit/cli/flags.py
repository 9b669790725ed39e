"""Respells the Python arguments in a message as the flags of the command that is running.

Only identifiers are matched, never the wording around them. A message can name an argument in four ways:
in backticks, as a `snake_case` word, as the subject before its first colon, or as `name=value`.
"""

import re
from typing import Any

RENAMED = {"max_new_tokens": "--new-tokens", "fold": "--no-fold"}
"""For a command that has no parameter or flag of the argument's name."""
SUBJECTS = "ids|bits|skip|temperature|prompts|images|contexts|precisions|tokens|price|device|repo"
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

"""Runs a page of the manual as it is written."""

import re
import shlex
from pathlib import Path

from thinbit.cli.main import run

ROOT = Path(__file__).parents[2]


def follow(page, replacements, other_command=None):
    """Runs its `thinbit` commands and Python blocks in order. Returns the commands, and the names that the code set.

    `replacements` puts small models in the place of hub names. Other programs' commands go to `other_command`.
    """
    text, commands, names = (ROOT / page).read_text(), [], {}
    for old, new in replacements.items():
        text = text.replace(old, str(new))
    for language, block in re.findall(r"```(sh|python)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(block, names)
            continue
        for line in block.replace("\\\n", " ").splitlines():
            words = shlex.split(line, comments=True)
            if words[:1] == ["thinbit"]:
                assert run(words[1:]) == 0, line
                commands.append(words)
            elif words and other_command:
                other_command(words)
    return commands, names

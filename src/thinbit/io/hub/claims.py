"""Refusing a config that claims far more than its files hold, before anything of that size is built."""

import math
import re
from pathlib import Path

from torch import nn

from thinbit.errors import ThinbitError
from thinbit.files import read_json
from thinbit.io.folder import has_safetensors, weight_files
from thinbit.io.shards import Shards

COUNTS = {
    re.compile(r"(n|num)_\w*(layers?|blocks?)|(en|de)coder_layers|depth"): 1024,
    re.compile(r"(n|num)_\w*experts"): 4096,
    re.compile(r"num_labels"): 1 << 20,
}
"""Each of these makes that many Python objects. A config may ask for this many, or for one for each tensor."""
SPARE_BYTES = 1 << 30
ADVICE = "Check that the config and the weights belong together."


def check_counts(config: Path) -> None:
    tensors = len(_stored(config.parent) or ())
    pending = [read_json(config)]
    while pending:
        content = pending.pop()
        for key, value in content.items() if isinstance(content, dict) else ():
            pending.append(value)
            limit = next((limit for pattern, limit in COUNTS.items() if pattern.fullmatch(key)), math.inf)
            if isinstance(value, int | float) and value > max(limit, tensors):
                raise ThinbitError(f"{config}: its {key} is {value:,}, far more than the files hold. {ADVICE}")


def check_sizes(folder: Path, outline: nn.Module) -> None:
    """`outline` is on the meta device. Every stored value takes two bits or more."""
    if (shards := _stored(folder)) is not None:
        stored = sum(entry.nbytes for entry in shards.entries.values())
    else:
        stored = sum(file.stat().st_size for file in folder.glob("*.bin")) or 1 << 40
    for tensors, allowed in (
        ({name: each.numel() for name, each in outline.named_parameters()}, 4 * stored + SPARE_BYTES // 4),
        ({name: each.nbytes for name, each in outline.named_buffers()}, max(stored, SPARE_BYTES)),
    ):
        if sum(tensors.values()) > allowed:
            name = max(tensors, key=tensors.__getitem__)
            raise ThinbitError(f"{folder}: its config makes {name} far larger than the files hold. {ADVICE}")


def _stored(folder: Path) -> Shards | None:
    return Shards(weight_files(folder)) if has_safetensors(folder) else None

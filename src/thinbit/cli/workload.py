"""From --batch, --prompt-tokens and --new-tokens to a workload that fits the model and the device."""

import os
from typing import Any, NamedTuple

import torch

from thinbit.bench.decode import Workload, kv_cache_bytes
from thinbit.errors import ThinbitError
from thinbit.llm.prompts import context_length
from thinbit.report.tables import size


class Wanted(NamedTuple):
    """None where the user left it to the command."""

    batch: int | None
    prompt_tokens: int | None
    new_tokens: int | None
    kv_cache: str = "float"

    def flags(self) -> list[str]:
        """The sizes that the user gave."""
        given = {"--batch": self.batch, "--prompt-tokens": self.prompt_tokens, "--new-tokens": self.new_tokens}
        return [flag for flag, value in given.items() if value]


def fitted(wanted: Wanted, default: Workload, model: Any, device: torch.device) -> Workload:
    """Defaults shrink to fit the context. What the user gave is kept, or refused."""
    context = context_length(model) or 1 << 30
    room = context - (wanted.new_tokens or context - context // 2)
    prompt = wanted.prompt_tokens or max(1, min(default.prompt_tokens, room))
    new = wanted.new_tokens or max(1, min(default.new_tokens, context - prompt))
    if prompt + new > context:
        flags = " or ".join(flag for flag in wanted.flags() if flag != "--batch")
        advice = f"Lower {flags}." if flags else "Check its config."
        raise ThinbitError(f"{prompt} prompt and {new} new tokens exceed the model's context of {context}. {advice}")
    batch = wanted.batch or default.batch
    workload = Workload(batch=batch, prompt_tokens=prompt, new_tokens=new, kv_cache=wanted.kv_cache)
    advice = "Lower --batch, --prompt-tokens or --new-tokens."
    check_fits("the KV cache", kv_cache_bytes(model, workload) or 0, device, advice)
    return workload


def check_fits(what: str, nbytes: int, device: torch.device, advice: str) -> None:
    """A system may grant more memory than it has, and then end the process without a word."""
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    elif device.type == "cpu" and hasattr(os, "sysconf"):
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    else:
        return
    if nbytes > memory:
        raise ThinbitError(f"{what} takes {size(nbytes)}, and {device} has {size(memory)} of memory. {advice}")


def describe(workload: Workload) -> str:
    cache = ", fp8 KV cache" if workload.kv_cache == "fp8" else ""
    return f"batch {workload.batch}, {workload.prompt_tokens} prompt and {workload.new_tokens} new tokens{cache}"

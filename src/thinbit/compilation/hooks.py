"""Which of a module's hooks stand in the way of compiled code or a CUDA graph, neither of which calls any."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from thinbit.compat.capturing import is_recording, recorded_output
from thinbit.compat.modules import Hooks, forward_hooks, has_global_forward_hooks
from thinbit.nn.convert import is_own_hook
from thinbit.nn.patch import Alteration, has_instance_forward


@dataclass
class Hooked:
    obstacle: str | None = None
    own_recorders: list[Callable[..., Any]] = field(default_factory=list)
    """transformers' hooks on the module itself. They do nothing unless a call asks for their output."""
    inner_recorders: list[Hooks] = field(default_factory=list)
    """The tables of those further in."""
    inner_outputs: set[str] = field(default_factory=set)

    def is_recording(self) -> bool:
        return bool(self.inner_outputs) and is_recording(self.inner_outputs)


def read_hooks(root: nn.Module, *, wrapped: bool = False) -> Hooked:
    """If it is `wrapped`, the caller runs what has replaced the root's own forward."""
    if has_global_forward_hooks():
        return Hooked(f"it {Alteration.GLOBAL_HOOK}")
    found = Hooked()
    for name, module in root.named_modules():
        before, after = forward_hooks(module)
        outputs = [recorded_output(hook) for hook in after.values()]
        if has_instance_forward(module) and not (wrapped and module is root):
            return Hooked(f"{name or 'it'} {Alteration.FORWARD}")
        if None in outputs or not all(map(is_own_hook, before.values())):
            return Hooked(f"{name or 'it'} {Alteration.HOOK}")
        if module is root:
            found.own_recorders = list(after.values())
        elif after:
            found.inner_recorders.append(after)
            found.inner_outputs.update(filter(None, outputs))
    return found

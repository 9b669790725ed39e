"""Whether a module still does what its class says, so that other code may compute its result without calling it."""

import enum

from torch import nn

from thinbit.compat import modules

STOCK_CLASS = "_thinbit_stock_class"
"""On the classes that `patch` gives to modules: the class that they had before."""


def stock_class(module: nn.Module) -> type[nn.Module]:
    kind: type[nn.Module] = getattr(type(module), STOCK_CLASS, type(module))
    return kind


def is_converted(module: nn.Module) -> bool:
    return hasattr(type(module), STOCK_CLASS)


class Alteration(enum.StrEnum):
    """Each value completes a sentence about the module."""

    FORWARD = "has its forward replaced"
    HOOK = "has a hook"
    GLOBAL_HOOK = "is watched by a global module hook"


def alteration(module: nn.Module, *, backward: bool = True) -> Alteration | None:
    """What would be missed by code that computes the module's result without calling it. Its own changes come first.

    `backward` counts hooks on its gradients too.
    """
    if has_replaced_forward(module):
        return Alteration.FORWARD
    for hooks in (*modules.forward_hooks(module), *(modules.backward_hooks(module) if backward else ())):
        for hook in hooks.values():
            # transformers leaves hooks behind once it was asked for hidden states. They change nothing.
            if getattr(hook, "__module__", None) != "transformers.utils.output_capturing":
                return Alteration.HOOK
    if modules.has_global_forward_hooks() or (backward and modules.has_global_backward_hooks()):
        return Alteration.GLOBAL_HOOK
    return None


def has_replaced_forward(module: nn.Module) -> bool:
    """On the module itself, or on its class."""
    kind = stock_class(module)
    home = getattr(kind.forward, "__module__", None)
    if home not in (kind.__module__, nn.Module.__module__) and home not in [base.__module__ for base in kind.__mro__]:
        return True
    return has_instance_forward(module)


def has_instance_forward(module: nn.Module) -> bool:
    """When accelerate removes its hooks, it leaves the class's own forward on the instance. That does not count."""
    if "forward" not in module.__dict__:
        return False
    bound = module.__dict__["forward"]
    return (
        getattr(bound, "__self__", None) is not module or getattr(bound, "__func__", None) is not type(module).forward
    )

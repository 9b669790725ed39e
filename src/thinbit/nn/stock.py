"""Whether a module still does what its class says, so that other code may compute its result without calling it."""

import enum

from torch import nn

from thinbit.compat import modules

FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")
"""The models of transformers whose blocks differ only in biases, windows and head norms."""
LANGUAGE_MODELS = tuple(f"{family}ForCausalLM" for family in FAMILIES)
STOCK_CLASS = "_thinbit_stock_class"
"""On the classes that patch.py gives to modules: the class that they had before."""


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
    """What would be missed by code that computes the module's result without calling it.

    `backward` counts hooks on its gradients too.
    """
    if has_replaced_forward(module):
        return Alteration.FORWARD
    if modules.has_global_forward_hooks() or (backward and modules.has_global_backward_hooks()):
        return Alteration.GLOBAL_HOOK
    for hooks in (*modules.forward_hooks(module), *(modules.backward_hooks(module) if backward else ())):
        for hook in hooks.values():
            # transformers leaves hooks behind once it was asked for hidden states. They change nothing.
            if getattr(hook, "__module__", None) != "transformers.utils.output_capturing":
                return Alteration.HOOK
    return None


def has_replaced_forward(module: nn.Module) -> bool:
    kind = stock_class(module)
    if getattr(kind.forward, "__module__", None) not in (kind.__module__, nn.Module.__module__):
        return True
    if "forward" not in module.__dict__:
        return False
    # When accelerate removes its hooks, it leaves the class's own forward on the instance, as a bound method.
    bound = module.__dict__["forward"]
    return (
        getattr(bound, "__self__", None) is not module or getattr(bound, "__func__", None) is not type(module).forward
    )

"""Whether a module still does what its class says, so that other code may compute its result without calling it."""

from torch import nn

FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")
"""The models of transformers whose blocks differ only in biases, windows and head norms."""
LANGUAGE_MODELS = tuple(f"{family}ForCausalLM" for family in FAMILIES)
STOCK_CLASS = "_thinbit_stock_class"
"""On the classes that classes.py gives to modules: the class that they had before."""


def stock_class(module: nn.Module) -> type[nn.Module]:
    kind: type[nn.Module] = getattr(type(module), STOCK_CLASS, type(module))
    return kind


def is_converted(module: nn.Module) -> bool:
    return hasattr(type(module), STOCK_CLASS)


def alteration(module: nn.Module, *, backward: bool = True) -> str | None:
    """As the rest of a sentence about it. `backward` counts hooks on its gradients too."""
    kind = stock_class(module)
    home = getattr(kind.forward, "__module__", None)
    if "forward" in module.__dict__ or home not in (kind.__module__, nn.Module.__module__):
        return "has its forward replaced"
    on_gradients = (module._backward_hooks, module._backward_pre_hooks) if backward else ()
    # transformers leaves hooks behind once it was asked for hidden states. They change nothing.
    for hooks in (module._forward_hooks, module._forward_pre_hooks, *on_gradients):
        for hook in hooks.values():
            if getattr(hook, "__module__", None) != "transformers.utils.output_capturing":
                return "has a hook"
    return None

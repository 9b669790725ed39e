"""Private state of diffusers' models and pipelines, and of the hooks that accelerate puts on them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

WRAPPED_FORWARD = "_old_forward"
"""The attribute in which accelerate's offloading keeps a model's bound forward."""
CHUNK_SIZE = "_chunk_size"
"""The attribute of a block that is set when its feed-forward runs in chunks."""
CLASS_NAME, SOURCE = "_class_name", "_name_or_path"
"""Keys of a config."""


def components_of(kind: Any) -> list[str]:
    """A pipeline class's arguments without a default, and its `optional_components`."""
    return list(kind._get_signature_keys(kind)[0])


def optional_components(kind: Any) -> list[str]:
    return list(kind._optional_components)


def hook_names(module: nn.Module) -> set[str]:
    """The hooks of diffusers that are on this module, such as "group_offloading"."""
    return set(getattr(vars(module).get("_diffusers_hook"), "hooks", ()))


def _innermost_call(module: nn.Module) -> tuple[Any, str] | None:
    """The object and attribute through which the hooks of diffusers call the module's own forward."""
    first = next(iter(getattr(vars(module).get("_diffusers_hook"), "_fn_refs", ())), None)
    name = "forward" if getattr(first, "original_forward", None) is None else "original_forward"
    is_own = getattr(getattr(first, name, None), "__func__", None) is type(module).forward
    return (first, name) if is_own and "forward" in vars(module) else None


def is_wrapped_by_hooks(module: nn.Module) -> bool:
    """As a block is by a cache, or by group offloading."""
    return _innermost_call(module) is not None


@contextmanager
def inside_hooks(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """For a module that `is_wrapped_by_hooks`: they call `forward`, which sees the module without them."""
    place = _innermost_call(module)
    assert place
    state, name = vars(place[0]), place[1]
    own = state[name]

    def bare(*arguments: Any, **options: Any) -> Any:
        wrapped = vars(module).pop("forward")
        try:
            return forward(*arguments, **options)
        finally:
            vars(module)["forward"] = wrapped

    state[name] = bare
    try:
        yield
    finally:
        state[name] = own


def has_cpu_offload(model: nn.Module) -> bool:
    return type(getattr(model, "_hf_hook", None)).__name__ == "CpuOffload"


def processor_settings(processor: object) -> tuple[object, object]:
    """An attention processor's backend and its parallelism. Both are None by default."""
    return getattr(processor, "_attention_backend", None), getattr(processor, "_parallel_config", None)


def float32_modules(model: Any) -> list[str]:
    """`from_pretrained` keeps a tensor in float32 if a part of its dotted name is one of these."""
    return list(model._keep_in_fp32_modules or ())


def supports_checkpointing(model: Any) -> bool:
    return bool(model._supports_gradient_checkpointing)


@contextmanager
def without_progress_bar(pipeline: Any) -> Iterator[None]:
    config = getattr(pipeline, "_progress_bar_config", {})
    pipeline.set_progress_bar_config(disable=True)
    try:
        yield
    finally:
        pipeline.set_progress_bar_config(**config)

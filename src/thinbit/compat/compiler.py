"""The private state of torch.compile: Dynamo's and Inductor's."""

import re
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

COMPILED_CALL = "_compiled_call_impl"
DYNAMO_MODULE = "torch._dynamo"
RECOMPILE_LIMIT = "torch._dynamo.config.recompile_limit"
INDUCTOR_PRELOADS = (
    "torch._inductor.codecache:torch_key",
    "torch._inductor.runtime.triton_compat:triton_key",
    "torch._inductor.compile_fx",
)
"""What takes seconds before a process's first compilation. The two keys are digests of whole libraries."""
dict_version: Callable[[dict[Any, Any]], int] = torch._C._dynamo.guards.dict_version
"""Changes with every write to the dictionary. Dynamo's own guards rely on it."""


def highest_recompile_limit() -> AbstractContextManager[None]:
    """Lets one function be compiled as often as dynamo allows for a whole process."""
    config = torch._dynamo.config
    context: AbstractContextManager[None] = config.patch(recompile_limit=config.accumulated_recompile_limit)
    return context


def is_forced_eager() -> bool:
    """By `torch.compiler.set_stance`. Dynamo must have been imported."""
    return bool(torch._dynamo.eval_frame._stance.stance == "force_eager")


def compiled_call(module: nn.Module) -> Any:
    """What a call of the module goes to, hooks and all, if not to torch. Copies and pickles leave it behind."""
    return module._compiled_call_impl


def set_compiled_call(module: nn.Module, call: Callable[..., Any] | None) -> None:
    module._compiled_call_impl = call


def called_module(default: nn.Module) -> nn.Module:
    """For a compiled call to ask. It is another module if that got the call in a copy of its attributes, as
    DataParallel's replicas do."""
    caller = sys._getframe(2).f_locals.get("self")
    return caller if isinstance(caller, nn.Module) else default


def call_uncompiled(module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return module._call_impl(*args, **kwargs)


def uncompiled(model: nn.Module) -> nn.Module:
    """The model inside a `torch.compile` wrapper, or else the model itself."""
    inner = model._modules.get("_orig_mod")
    return model if inner is None else inner


def passed_recompile_limit() -> bool:
    """Whether Dynamo has given up compiling some code in this process, and runs it eagerly."""
    from torch._dynamo.utils import counters

    reasons = [*counters["unimplemented"], *counters["graph_break"]]
    return any(re.search("recompile.limit", reason) for reason in reasons)


def set_compile_threads(count: int) -> None:
    from torch._inductor import config

    config.compile_threads = count

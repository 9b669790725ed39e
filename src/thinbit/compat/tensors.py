"""Below the public face of a tensor: pytrees, subclasses without storage, operators' schemas, and tracing."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

__all__ = ["TreeSpec", "tree_flatten", "tree_leaves", "tree_map", "tree_map_only", "tree_unflatten"]


make_wrapper_subclass = Tensor._make_wrapper_subclass
IS_PARAMETER = "_is_param"
"""A tensor subclass with this attribute is an instance of nn.Parameter, which `tie_weights` asks for."""


class WrapperTensor(Tensor):
    """Every operation on it goes to `__torch_dispatch__`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _is_hf_initialized = True
    """transformers draws random values for every weight that does not say so."""


def written_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    arguments = operator._schema.arguments
    given = dict(zip((each.name for each in arguments), args, strict=False)) | kwargs
    return tree_leaves([given.get(each.name) for each in arguments if each.alias_info and each.alias_info.is_write])


def always_gives_view(operator: Any) -> bool:
    """In inference mode, operators that only sometimes give a view, such as `to`, are dispatched undecomposed."""
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    return bool(operator.is_view) and not operator.has_kernel_for_dispatch_key(composite)


def local_shard(dtensor: Any) -> Tensor:
    """The tensor object that FSDP2 looks for its all-gather extensions on. `to_local` may return a new view."""
    shard: Tensor = dtensor._local_tensor
    return shard


def storage_handle(tensor: Tensor) -> int:
    """It is valid for as long as the storage lives."""
    return int(tensor.untyped_storage()._cdata)


storage_users = torch._C._storage_Use_Count
"""From a handle: how many tensors and storage objects refer to the storage."""


def layout_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Given the same tensors, it tells quickly that their dtypes, devices, shapes and strides are what they are now.

    It also says no for other reasons, such as a change of torch's modes. No tensor may be given twice.
    """
    guards: Any = torch._C._dynamo.guards.TensorGuards
    check: Callable[..., bool] = guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    return check


def is_traced(x: Tensor, *, parameters: bool = False) -> bool:
    """Whether something records or transforms operators, and so has to see thinbit's own ones whole.

    A subclass counts as that, but with `parameters`, nn.Parameter does not.
    """
    plain = type(x) is Tensor or (parameters and type(x) is torch.nn.Parameter)
    return not plain or x.is_meta or is_tracing()


def is_tracing() -> bool:
    """Whether a dispatch mode, the JIT's tracer or a transform such as `vmap` is at work."""
    state = torch._C
    return state._len_torch_dispatch_stack() > 0 or state._is_tracing() or state._are_functorch_transforms_active()

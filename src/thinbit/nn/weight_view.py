"""What `.weight` gives on a quantized layer: a tensor with no storage, which decodes when its values are read."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from thinbit.compat.pytree import tree_leaves, tree_map_only
from thinbit.errors import ThinbitError


def refuse_write(*_: object) -> NoReturn:
    raise ThinbitError(
        "weight: a quantized layer's weight is read-only, except for +=, -= and copy_ on the whole of a linear "
        "layer's. Change the float model, then quantize it."
    )


ATEN = torch.ops.aten
WRITES = (ATEN.add_.Tensor, ATEN.sub_.Tensor, ATEN.copy_.default)
"""What peft merges an adapter with."""


class WeightView(Tensor):
    """Much code reads `layer.weight.dtype`, `.device` or `.shape`. That must not cost a decoding.

    Views of it, such as `.data`, `.T` and `[0]`, are of this class too: a write to a decoded copy would be lost.
    """

    compute: Callable[[], Tensor]
    write: Callable[[Tensor], None] | None = None
    """Only a view of the whole weight has it."""

    _is_hf_initialized = True
    """transformers draws random values for every weight that does not say so."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    __setitem__ = refuse_write

    def __new__(
        cls,
        compute: Callable[[], Tensor],
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        strides: Sequence[int] | None = None,
    ) -> Self:
        view = Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)
        view.compute = compute
        return view

    def __init__(self, *_: object) -> None:
        pass

    def __setattr__(self, name: str, value: object) -> None:
        if name != "data":
            super().__setattr__(name, value)
        elif self.write is None or not isinstance(value, Tensor):
            refuse_write()
        elif getattr(value, "write", None) != self.write:  # `data += x` has written by the time that it assigns
            self.write(value.compute() if isinstance(value, WeightView) else value)

    def numpy(self, *, force: bool = False) -> Any:
        return self.compute().numpy(force=force)

    def tolist(self) -> list[Any]:
        return self.compute().tolist()

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.compute()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.compute().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"read-only {self.compute()!r}"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in WRITES and isinstance(args[0], cls) and args[0].write is not None:
            values, *others = tree_map_only(cls, lambda view: view.compute(), args)
            args[0].write(func(values.float(), *others, **kwargs))
            return args[0]
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        for argument in func._schema.arguments:
            written = argument.alias_info is not None and argument.alias_info.is_write
            if written and any(isinstance(leaf, cls) for leaf in tree_leaves(given.get(argument.name))):
                refuse_write()

        def run() -> Any:
            decoded_args, decoded_kwargs = tree_map_only(cls, lambda view: view.compute(), (args, kwargs))
            return func(*decoded_args, **decoded_kwargs)

        # In inference mode, operators that only sometimes give a view, such as `to`, arrive here undecomposed.
        if not func.is_view or func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            return run()
        # Collectives read a tensor's memory without coming here. With true strides, torch copies a slice first.
        whole = torch.empty_strided(args[0].shape, args[0].stride(), dtype=args[0].dtype, device="meta")
        like = func(whole, *args[1:], **kwargs)
        if not isinstance(like, Tensor) and whole.shape[:-1] == (1,):  # the slices of one row need no copy
            return run()

        def view(index: int, like: Tensor) -> Tensor:
            return cls(
                lambda: tree_leaves(run())[index].contiguous(), like.shape, like.dtype, args[0].device, like.stride()
            )

        if not isinstance(like, Tensor):
            return [view(*each) for each in enumerate(like)]
        result = view(0, like)
        if func in (ATEN.detach.default, ATEN.alias.default):
            vars(result)["write"] = args[0].write
        return result

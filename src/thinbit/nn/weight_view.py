"""What `.weight` gives on a quantized layer: a tensor with no storage, which decodes when its values are read."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from thinbit.errors import ThinbitError


def refuse_write(*_: object) -> NoReturn:
    raise ThinbitError("weight: a quantized layer's weight is read-only. Change the float model, then quantize it.")


class WeightView(Tensor):
    """Much code reads `layer.weight.dtype`, `.device` or `.shape`. That must not cost a decoding.

    Views of it, such as `.data`, `.T` and `[0]`, are of this class too: a write to a decoded copy would be lost.
    """

    compute: Callable[[], Tensor]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    __setitem__ = refuse_write

    def __new__(
        cls, compute: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Self:
        view = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        view.compute = compute
        return view

    def __init__(self, *_: object) -> None:
        pass

    def __setattr__(self, name: str, value: object) -> None:
        if name == "data":
            refuse_write()
        super().__setattr__(name, value)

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
        like = func(torch.empty(args[0].shape, dtype=args[0].dtype, device="meta"), *args[1:], **kwargs)

        def view(index: int, like: Tensor) -> Tensor:
            return cls(lambda: tree_leaves(run())[index].contiguous(), like.shape, like.dtype, args[0].device)

        return view(0, like) if isinstance(like, Tensor) else [view(*each) for each in enumerate(like)]

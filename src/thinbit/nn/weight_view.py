"""What `.weight` gives on a quantized layer: a tensor with no storage, which dequantizes when its values are read."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from thinbit.compat.pytree import tree_leaves, tree_map_only
from thinbit.compat.tensors import WrapperTensor, always_gives_view, make_wrapper_subclass, written_arguments
from thinbit.errors import ThinbitError


def refuse_write(*_: object) -> NoReturn:
    raise ThinbitError(
        "weight: a quantized layer's weight is read-only, except for +=, -= and copy_ on the whole of a linear "
        "layer's. Change the float model, then quantize it."
    )


ATEN = torch.ops.aten
WRITES = (ATEN.add_.Tensor, ATEN.sub_.Tensor, ATEN.copy_.default)
"""What peft merges an adapter with."""


class WeightView(WrapperTensor):
    """Much code reads `layer.weight.dtype`, `.device` or `.shape`. That must not dequantize anything.

    Views of it, such as `.data`, `.T` and `[0]`, are of this class too: a write to a dequantized copy would be lost.
    """

    compute: Callable[[], Tensor]
    write: Callable[[Tensor], None] | None = None
    """Only a view of the whole weight has it."""

    __setitem__ = refuse_write

    def __new__(
        cls,
        compute: Callable[[], Tensor],
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        strides: Sequence[int] | None = None,
    ) -> Self:
        view = make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)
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
        if any(isinstance(each, cls) for each in written_arguments(func, args, kwargs)):
            refuse_write()

        def run() -> Any:
            plain_args, plain_kwargs = tree_map_only(cls, lambda view: view.compute(), (args, kwargs))
            return func(*plain_args, **plain_kwargs)

        if not always_gives_view(func):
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

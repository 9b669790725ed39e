"""What `.weight` gives on a quantized layer: a tensor with no storage, which dequantizes when its values are read."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from thinbit.compat.tensors import (
    IS_PARAMETER,
    WrapperTensor,
    always_gives_view,
    make_wrapper_subclass,
    tree_leaves,
    tree_map_only,
    written_arguments,
)
from thinbit.errors import ThinbitError
from thinbit.formats.cutting import under_scales_of
from thinbit.formats.encoded import Encoded
from thinbit.formats.encoding import encode_weight, unfit
from thinbit.formats.stacked import Stacked


def refuse_write(*_: object) -> NoReturn:
    raise ThinbitError(
        "weight: a quantized layer's weight is read-only, except for +=, -= and copy_ on the whole of it. "
        "Change the float model, then quantize it."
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
            layout = like.shape, like.dtype, args[0].device, like.stride()
            return cls(lambda: tree_leaves(run())[index].contiguous(), *layout)

        if not isinstance(like, Tensor):
            return [view(*each) for each in enumerate(like)]
        result = view(0, like)
        if func in (ATEN.detach.default, ATEN.alias.default):
            vars(result)["write"] = args[0].write
        return result


def transposed(weight: Tensor) -> Tensor:
    """Its `.mT`, which can be written as a whole if `weight` can."""
    result = weight.mT
    if write := getattr(weight, "write", None):
        vars(result).update({"write": lambda values: write(values.mT), IS_PARAMETER: True})
    return result


LOST = (
    "thinbit: a change to a quantized weight is smaller than its quantization error, so much of it is lost. Keep the "
    "adapter unmerged, or merge it into the float model and quantize that."
)


def requantize(old: Encoded, values: Tensor) -> Encoded:
    """On the old scales or on new ones, whichever loses less. A small change then leaves most codes as they are."""
    if values.shape != old.shape:
        raise ThinbitError(f"weight: has shape {old.shape}, so it cannot take values of shape {tuple(values.shape)}.")
    if fault := unfit(values):
        raise ThinbitError(f"weight: its new value {fault}. The layer is unchanged.")
    values = values.detach()
    if isinstance(old, Stacked):
        return Stacked.of(len(values), (requantize(old[index], each) for index, each in enumerate(values)))
    if old.spec.format.element is None:
        values = values.to(old.parts["codes"].dtype)
    candidates = (under_scales_of(old, values, sparse=old.spec.sparse), encode_weight(values, old.spec, search=True))
    errors = [float(candidate.decode().sub_(values).norm()) for candidate in candidates]
    if min(errors) > float(old.decode(values.dtype).float().sub_(values).norm()) / 2 > 0:
        warnings.warn(LOST, stacklevel=1)
    return candidates[errors[1] < errors[0]]

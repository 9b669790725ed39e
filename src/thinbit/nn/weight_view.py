"""What `.weight` gives on a quantized layer: a tensor with no storage, which decodes when its values are read."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from thinbit.errors import ThinbitError
from thinbit.nn import ops


def refuse_write(*_: object) -> NoReturn:
    raise ThinbitError("weight: a quantized layer's weight is read-only. Change the float model, then quantize it.")


class WeightView(Tensor):
    """Much code reads `layer.weight.dtype`, `.device` or `.shape`. That must not cost a decoding."""

    parts: Sequence[Tensor]
    key: str

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    __setitem__ = refuse_write

    def __new__(cls, parts: Sequence[Tensor], key: str, dtype: torch.dtype) -> Self:
        view = Tensor._make_wrapper_subclass(cls, ops.header_of(key).shape, dtype=dtype, device=parts[0].device)
        view.parts, view.key = parts, key
        return view

    def __init__(self, parts: Sequence[Tensor], key: str, dtype: torch.dtype) -> None:
        pass

    def __setattr__(self, name: str, value: object) -> None:
        if name == "data":
            refuse_write()
        super().__setattr__(name, value)

    def _decoded(self) -> Tensor:
        values: Tensor = ops.decode(self.parts, None, self.key, self.dtype)
        return values

    def numpy(self, *, force: bool = False) -> Any:
        return self._decoded().numpy(force=force)

    def tolist(self) -> list[Any]:
        return self._decoded().tolist()

    def __repr__(self, *, tensor_contents: object = None) -> str:
        return f"{ops.header_of(self.key).scheme.weights} weight: {self._decoded()}"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):  # `.data` stays read-only too
            return cls(args[0].parts, args[0].key, args[0].dtype)
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | (kwargs or {})
        for argument in func._schema.arguments:
            written = argument.alias_info is not None and argument.alias_info.is_write
            if written and any(isinstance(leaf, cls) for leaf in tree_leaves(given.get(argument.name))):
                refuse_write()
        decoded: Callable[[WeightView], Tensor] = cls._decoded
        return func(*tree_map_only(cls, decoded, args), **tree_map_only(cls, decoded, kwargs or {}))

"""What accelerate's hooks need from a quantized layer.

accelerate keeps a `state_dict()` and assigns its tensors to the parameters before each call. But a `state_dict` has
the canonical layout and a tied weight once, while parameters have their kernel's layout on the device that runs them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

HOOK = "_hf_hook"
BEFORE_HOOK = "_old_forward"
"""accelerate sets this on a module before it moves any tensor, and HOOK afterwards."""


def aligning_hooks(hook: Any) -> list[Any]:
    return [each for each in getattr(hook, "hooks", [hook]) if hasattr(each, "weights_map")]


def device_of(hook: Any) -> torch.device | None:
    return None if hook.execution_device is None else torch.device(hook.execution_device)


class LaidOut(Mapping[str, Tensor]):
    """A hook's weights. `lay_out` takes those of `names` from the canonical layout to the layer's."""

    def __init__(
        self, source: Mapping[str, Tensor], names: Sequence[str], lay_out: Callable[[dict[str, Tensor]], list[Tensor]]
    ) -> None:
        self.source, self.names, self.lay_out = source, names, lay_out
        self.ready: dict[str, Tensor] = {}

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.names:
            return self.source[name]
        if name not in self.ready:  # the parts are asked for one after another, and each is let go at once
            parts = self.lay_out({part: self.source[part] for part in self.names})
            self.ready = dict(zip(self.names, parts, strict=True))
        return self.ready.pop(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.source)

    def __len__(self) -> int:
        return len(self.source)

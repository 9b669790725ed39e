"""Random weights that are drawn one at a time, for a model that only fits its device once it is quantized."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

DEFERRED_VALUES = 1 << 20


class DeferredWeights:
    """Matrices that are made inside `deferring` stay on the meta device until they are drawn."""

    def __init__(self, config: Any, device: torch.device) -> None:
        self.deviation = getattr(config.get_text_config(), "initializer_range", None) or 0.02
        self.device, self.generator = device, torch.Generator(device).manual_seed(0)

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        def defer(module: nn.Module, name: str, parameter: nn.Parameter | None) -> Any:
            if parameter is None or parameter.is_meta or parameter.dim() < 2:
                return None
            # Layers that are fused or tied must be on one device, whatever their sizes.
            deferred = parameter.numel() >= DEFERRED_VALUES or isinstance(module, nn.Linear | nn.Embedding)
            return nn.Parameter(parameter.data.to("meta")) if deferred else None

        with register_module_parameter_registration_hook(defer):
            yield

    def draw(self, parameters: Iterable[nn.Parameter]) -> None:
        """In place, so that tied layers stay tied."""
        for parameter in parameters:
            if parameter.is_meta:
                values = torch.empty_like(parameter, device=self.device).normal_(
                    0, self.deviation, generator=self.generator
                )
                torch.utils.swap_tensors(parameter, nn.Parameter(values, requires_grad=False))

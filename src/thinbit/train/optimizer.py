"""AdamW with its two moments in bfloat16."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from thinbit.errors import ThinbitError
from thinbit.kernels.elementwise import training_reference as reference
from thinbit.kernels.training_backend import has_fp8
from thinbit.train.linear import is_whole

MOMENTS = ("exp_avg", "exp_avg_sq")


class AdamW(torch.optim.Optimizer):
    """`torch.optim.AdamW` with half its state: 4 bytes for each weight.

    The moments are rounded stochastically. Rounding to nearest would drop every change to the second one at a beta of
    0.999. The random bits follow from the step's number, so a resumed run and every rank of DDP get the same ones.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        if not (min(lr, eps, weight_decay) >= 0 and len(betas) == 2 and all(0 <= beta < 1 for beta in betas)):
            raise ThinbitError("AdamW: lr, eps and weight_decay must be 0 or more, and both betas from 0 to under 1.")
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            alike = defaultdict(list)
            for index, weight in enumerate(group["params"]):
                if weight.grad is not None and weight.numel():
                    count, moments = self._advance(weight, index)
                    alike[count, weight.device].append(moments)
            for (count, device), tensors in alike.items():
                _update(tensors, _numbers(group, count), device)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch gives the moments their weight's dtype, and float16 would lose the small ones."""
        given: list[dict[str, Any]] = []

        def restore(_: object) -> None:
            keys = [key for group in given[0]["param_groups"] for key in group["params"]]
            weights = [weight for group in self.param_groups for weight in group["params"]]
            for key, weight in zip(keys, weights, strict=True):
                for name in self.state.get(weight, {}).keys() & MOMENTS:
                    self.state[weight][name] = given[0]["state"][key][name].to(weight.device, torch.bfloat16)

        with (  # after the user's pre-hooks, and before their post-hooks
            self.register_load_state_dict_pre_hook(lambda _, state: given.append(state)),
            self.register_load_state_dict_post_hook(restore, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _advance(self, weight: Any, index: int) -> tuple[int, reference.Moments]:
        if weight.grad.is_sparse or weight.is_complex():
            raise ThinbitError("AdamW: takes neither sparse gradients nor complex weights. Use torch's for those.")
        state = self.state[weight]
        count = state["step"] = int(state.get("step", 0)) + 1
        for name in MOMENTS:  # a wrapper such as ZeroRedundancyOptimizer loads them in any dtype
            state[name] = state[name].bfloat16() if name in state else torch.zeros_like(weight, dtype=torch.bfloat16)
        tensors: list[Any] = [weight, weight.grad, *(state[name] for name in MOMENTS)]
        local: list[Tensor] = tensors if is_whole(weight) else [each.to_local() for each in tensors]
        return count, reference.Moments(*local, hash((count, index)) & 0x7FFFFFFF)  # type: ignore[call-arg,arg-type]


def _numbers(group: dict[str, Any], count: int) -> reference.AdamWStep:
    (first, second), rate = group["betas"], float(group["lr"])
    corrected = ((1 - second**count) ** -0.5, group["eps"], rate / (1 - first**count))
    return reference.AdamWStep(1 - first, 1 - second, *corrected, 1 - rate * group["weight_decay"])


def _update(tensors: list[reference.Moments], step: reference.AdamWStep, device: torch.device) -> None:
    if has_fp8(device):
        from thinbit.kernels.elementwise import training_adamw as kernel

        taken = [kernel.takes(each) for each in tensors]
        if any(taken):
            kernel.adamw([each for each, is_taken in zip(tensors, taken, strict=True) if is_taken], step)
        tensors = [each for each, is_taken in zip(tensors, taken, strict=True) if not is_taken]
    reference.adamw(tensors, step)

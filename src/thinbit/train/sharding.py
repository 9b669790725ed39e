"""FSDP2, with the weights of FP8 layers all-gathered in 8 bits.

A rank quantizes its own rows, each with its own scale, so no amax is all-reduced first. The gathered weight is
dequantized, and its layer quantizes it as usual, which changes it no further: the scales are powers of two.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from thinbit.compat.tensors import local_shard
from thinbit.errors import ThinbitError
from thinbit.nn.frozen import thaw
from thinbit.nn.patch import warn
from thinbit.nn.sites import check_model
from thinbit.train import ops
from thinbit.train.linear import is_whole, recipe_of


def shard(model: nn.Module, **options: Any) -> None:
    """Applies `fully_shard(..., **options)` to each block and then to the model, in place. Convert the model first.

    The blocks are the members of the outermost `nn.ModuleList`s, or of an `nn.Sequential` of one class.
    """
    from torch.distributed.fsdp import FSDPModule, fully_shard

    check_model(model)
    if not torch.distributed.is_initialized():
        raise ThinbitError("shard: there is no process group. Start with torchrun, and call init_process_group first.")
    if any(isinstance(module, FSDPModule) for module in model.modules()):
        raise ThinbitError("model: is already sharded. Pass it as it was before fully_shard.")
    thaw(model.modules())
    for module in (*dict.fromkeys(block for stack in stacks(model).values() for block in stack), model):
        fully_shard(module, **options)

    faults = {layer: _obstacle(layer, options) for layer in model.modules() if (r := recipe_of(layer)) and r.is_fp8}
    for fault in filter(None, dict.fromkeys(faults.values())):
        warn(f"some FP8 layers are gathered in float, because {fault}.")
    # Loading, or leaving the meta device, gives a parameter a new local tensor, so they are marked before every call.
    layers = [layer for layer, fault in faults.items() if fault is None and _ranks(layer.weight) > 1]
    model.register_forward_pre_hook(torch.compiler.disable(lambda *_: _mark(layers)), prepend=True)


def stacks(model: nn.Module) -> dict[str, Any]:
    """The outermost lists of repeated blocks, by name."""
    found: dict[str, Any] = {}
    for name, module in model.named_modules():
        if any(not outer or name.startswith(f"{outer}.") for outer in found):
            continue
        if isinstance(module, nn.ModuleList | nn.Sequential) and len(module):
            repeated = isinstance(module, nn.ModuleList) or len({type(block) for block in module}) == 1
            if repeated and all(_is_block(block) for block in module):
                found[name] = module
    return found


def _is_block(module: nn.Module) -> bool:
    has_parts = next(module.children(), None) is not None and next(module.parameters(), None) is not None
    return has_parts and type(module).forward is not nn.Module.forward


def _ranks(weight: Any) -> int:
    return 1 if is_whole(weight) else int(weight.device_mesh.size(-1))


def _obstacle(layer: Any, options: dict[str, Any]) -> str | None:
    if type(options.get("reshard_after_forward")) is int:
        return "reshard_after_forward is a number"
    if type(options.get("offload_policy")).__name__ == "CPUOffloadPolicy":
        return "they are offloaded"
    weight, ranks = layer.weight, _ranks(layer.weight)
    if ranks > 1 and (not weight.placements[-1].is_shard(0) or len(weight) % ranks):
        return "their rows are not split evenly among the ranks"
    return None


def _mark(layers: Sequence[Any]) -> None:
    for weight in (layer.weight for layer in layers if not is_whole(layer.weight)):
        vars(local_shard(weight)).update(fsdp_pre_all_gather=_quantize, fsdp_post_all_gather=_dequantize)


@torch.no_grad()
def _quantize(mesh: object, size: object, stride: object, layer: Any, policy: object) -> tuple[list[Tensor], None]:
    local = local_shard(layer.weight)
    codes, scales, *_ = ops.quantize([local], "none", False, *ops.Wanted("fp8", rowwise=True))
    return [codes.view(torch.uint8)[: len(local), : local.shape[1]].contiguous(), scales[: len(local)]], None


@torch.no_grad()
def _dequantize(gathered: Sequence[Tensor], _: None, dtype: torch.dtype, *, out: Tensor | None = None) -> Any:
    """bfloat16 holds each code times its scale exactly."""
    codes, scales = gathered
    weight = codes.new_empty(codes.shape, dtype=dtype) if out is None else out.data
    torch.mul(codes.view(torch.float8_e4m3fn).bfloat16(), scales.bfloat16()[:, None], out=weight)
    return (weight, (weight,)) if out is None else None

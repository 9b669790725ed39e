"""Applying a point to a model, and the lines of Python that do the same in the user's own script."""

import functools
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

from thinbit.compat.compiler import RECOMPILE_LIMIT
from thinbit.train import sharding
from thinbit.train.conversion import convert, is_emulated, is_fused
from thinbit.train.recipes import PLAIN
from thinbit.train.sweep.results import Point, Trial
from thinbit.train.sweep.subject import LEARNING_RATE, has_loss_function

# A CUDA graph for each block would overwrite the outputs that the next block has saved for the backward pass.
MAX_AUTOTUNE = "max-autotune-no-cudagraphs"
LORA_RANK = 16
PARTLY_EAGER = (
    "Some code ran uncompiled, because it passed torch's recompile limit. To compile it all, raise "
    f"{RECOMPILE_LIMIT} in the function that builds the model, and in your script."
)


def prepare(model: Any, point: Point, *, compile: bool, shard: bool) -> dict[str, Any]:
    """In place. Returns the fields of a `Trial` that say what was done."""
    if point.lora:
        import peft

        peft.get_peft_model(model, peft.LoraConfig(r=LORA_RANK, target_modules="all-linear"))
    plan = convert(model, point.precision)
    quantized = point.precision != PLAIN
    fused, emulated = is_fused(model), is_emulated(model)
    compiled = compile and (point.max_autotune or not fused)
    compiler = functools.partial(torch.compile, dynamic=False, mode=MAX_AUTOTUNE if point.max_autotune else None)
    blocks = [block for stack in sharding.stacks(model).values() for block in stack]
    for block in blocks:
        # The checkpoint is outside the compiled code and FSDP's hooks are outside both, so one graph serves all.
        if compiled:
            block.forward = compiler(block.forward)
        if point.checkpointing:
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    if compiled and not blocks:
        model.forward = compiler(model.forward)
    if compiled and not fused and has_loss_function(model):
        model.loss_function = compiler(model.loss_function)
    if shard:
        device = next(model.parameters()).device
        sharding.shard(model, mesh=init_device_mesh(device.type, (torch.distributed.get_world_size(),)))
    return {
        "compiled": compiled,
        "fused": fused,
        "emulated": emulated,
        "converted_layers": sum(layer.reason is None for layer in plan) if quantized else None,
        "notes": list(plan.notes) if quantized else [],
    }


def code(trial: Trial, model: dict[str, Any], device_type: str, world_size: int) -> str:
    """What `prepare` did for `trial`. `model` is the survey's description."""
    options = "dynamic=False" + (f', mode="{MAX_AUTOTUNE}"' if trial.max_autotune else "")
    imports = ["import functools"] if trial.checkpointing else []
    imports += ["import peft"] if trial.lora else []
    imports += ["import torch", "import thinbit.train"]
    imports += ["from torch.utils.checkpoint import checkpoint"] if trial.checkpointing else []
    lines = [*imports, "", f"micro_batch, context = {trial.micro_batch}, {trial.context}"]
    # A checkpoint loads in eval mode, where the loss is not fused, and often in bf16.
    start = "model.bfloat16().train()" if trial.lora else "model.float().train()  # fp32 master weights"
    lines.append(start if model["from_config"] else "model.train()")
    if trial.lora:
        config = f'peft.LoraConfig(r={LORA_RANK}, target_modules="all-linear")'
        lines.append(f"adapted = peft.get_peft_model(model, {config})  # in place; it saves the adapter")
    if trial.precision != PLAIN:
        lines.append(f'thinbit.train.convert(model, "{trial.precision}")')
    for name in model["stacks"] if trial.compiled or trial.checkpointing else ():
        lines.append(f"for block in {_expression(name)}:")
        if trial.compiled:
            lines.append(f"    block.forward = torch.compile(block.forward, {options})")
        if trial.checkpointing:
            lines.append("    block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)")
    if trial.compiled and not model["stacks"]:
        lines.append(f"model.forward = torch.compile(model.forward, {options})")
    if trial.compiled and not trial.fused and model["has_loss_function"]:
        lines.append(f"model.loss_function = torch.compile(model.loss_function, {options})")
    if world_size > 1:
        lines.append("thinbit.train.shard(model)  # after init_process_group")
    if model["own_optimizer"]:
        lines.append("optimizer = make_optimizer(model.parameters())  # your own")
    elif trial.bf16_state:
        lines.append(f"optimizer = thinbit.train.AdamW(model.parameters(), lr={LEARNING_RATE:g})")
    else:
        lines.append(f"optimizer = torch.optim.AdamW(model.parameters(), lr={LEARNING_RATE:g}, fused=True)")
    if model["own_step"]:
        argument, loss = "device", "step(model, micro_batch, context, device)"
    else:
        argument, loss = "tokens", "model(input_ids=tokens, labels=tokens, use_cache=False).loss"
    lines += [
        "",
        f"def train_step({argument}):",
        f'    with torch.autocast("{device_type}", torch.bfloat16):',
        f"        loss = {loss}",
        "    loss.backward()",
        "    optimizer.step()",
        "    optimizer.zero_grad()",
        "    return loss",
    ]
    return "\n".join(lines)


def _expression(name: str) -> str:
    if not name:
        return "model"
    return f"model.{name}" if all(part.isidentifier() for part in name.split(".")) else f'model.get_submodule("{name}")'

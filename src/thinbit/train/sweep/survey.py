"""The first task of a sweep, in a child: facts about the device, and the model's FLOPs and GEMM shapes."""

import math
import random
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from thinbit.compat.aten import FUSED_ATTENTION_OPS, GROUPED_MM_OP
from thinbit.measure.device import facts
from thinbit.train.conversion import convert
from thinbit.train.recipes import PLAIN
from thinbit.train.sharding import stacks
from thinbit.train.sweep.device import available_bytes, peak_tflops_of
from thinbit.train.sweep.fingerprint import fingerprint
from thinbit.train.sweep.subject import Subject, has_loss_function
from thinbit.train.sweep.trial import Findings, set_up

ATTENTION = (*FUSED_ATTENTION_OPS, torch.ops.aten.bmm, torch.ops.aten.baddbmm)
PASSES = 3
"""Each GEMM of the forward pass has two of its size in the backward pass."""


def survey(
    subject: Subject, machine: dict[str, Any], micro_batch: int, contexts: list[int], peak_tflops: float | None
) -> Findings:
    device = set_up(machine)
    room = min(available_bytes(device), machine["max_memory"] or math.inf)
    peak = {"tflops": peak_tflops, "source": "given"} if peak_tflops else peak_tflops_of(device)
    model = subject.build(device)
    convert(model, PLAIN)  # the counter cannot see into a converted layer
    description = {
        "name": subject.name or type(model).__name__,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "frozen_parameters": sum(parameter.numel() for parameter in model.parameters() if not parameter.requires_grad),
        "stacks": {name: len(stack) for name, stack in stacks(model).items()},
        "has_loss_function": has_loss_function(model),
        "from_config": subject.config is not None,
        "own_step": subject.step is not None,
        "own_optimizer": subject.optimizer is not None,
    }
    key = facts(device) | fingerprint(subject, model)
    yield {"key": key, "model": description, "peak": peak, "available_bytes": room}
    arithmetic = {}
    for context in sorted(contexts):
        # A step that draws its depth or its length must count the same in every run, whatever the other contexts.
        random.seed(0)
        np.random.seed(0)
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            arithmetic[str(context)] = count(subject, model, micro_batch, context, device)
        yield {"arithmetic": arithmetic}


def count(subject: Subject, model: nn.Module, micro_batch: int, context: int, device: torch.device) -> dict[str, Any]:
    """A training step's FLOPs per token, and the linear layers' shapes, from one forward pass that keeps nothing."""
    # A call is (name, inputs, outputs, rows per token). Each inner list holds calls that read the same input.
    calls: list[list[tuple[str, int, int, float]]] = []
    last_input: list[Tensor] = []
    tokens = micro_batch * context

    def note(name: str, inputs: Sequence[Any], output: Tensor) -> None:
        if not inputs:
            return
        if not (last_input and last_input[0] is inputs[0]):
            calls.append([])
        last_input[:] = inputs[:1]
        rows = math.prod(output.shape[:-1])
        calls[-1].append((name.rpartition(".")[2] or "model", inputs[0].shape[-1], output.shape[-1], rows / tokens))

    hooks = [
        module.register_forward_hook(lambda _, inputs, output, name=name: note(name, inputs, output))
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"
    ]
    formulas = dict.fromkeys(FUSED_ATTENTION_OPS, _attention_flops) | {GROUPED_MM_OP: _grouped_flops}
    counter = FlopCounterMode(display=False, custom_mapping=formulas)
    with counter, torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda nothing: nothing):
        subject.loss(model, micro_batch, context, device)
    for hook in hooks:
        hook.remove()
    flops = counter.get_flop_counts().get("Global", {})
    attention = sum(value for operator, value in flops.items() if operator in ATTENTION)
    merged = [("+".join(call[0] for call in run), run[0][1], sum(call[2] for call in run), run[0][3]) for run in calls]
    return {
        "weight_flops": PASSES * (sum(flops.values()) - attention) / tokens,
        "attention_flops": PASSES * attention / tokens,
        "layers": _distinct([call for run in calls for call in run]),
        "fused_layers": _distinct(merged),
    }


def _distinct(calls: Sequence[tuple[str, int, int, float]]) -> list[dict[str, Any]]:
    shapes = []
    for shape, times in Counter(call[1:] for call in calls).items():
        names = list(dict.fromkeys(call[0] for call in calls if call[1:] == shape))
        name = ", ".join(names if len(names) <= 3 else [*names[:2], "..."])
        shapes.append({"name": name, "inputs": shape[0], "outputs": shape[1], "rows": shape[2], "calls": times})
    return shapes


def _attention_flops(query: torch.Size, key: torch.Size, value: torch.Size, *_: Any, **__: Any) -> int:
    """Every query against every key. By convention, a causal mask saves nothing."""
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def _grouped_flops(left: torch.Size, right: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * math.prod(left) * right[-1]

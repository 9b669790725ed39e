"""Giving a model the general fast path, and taking it back. No class, name or parameter changes."""

import importlib
from collections.abc import Callable

from torch import Tensor, nn

from thinbit.compat.compiler import DYNAMO_MODULE, compiled_call, set_compiled_call
from thinbit.compilation import attention as attentions
from thinbit.compilation.blocks import CompiledBlock, Compiler, find_blocks
from thinbit.compilation.module_call import ModuleCall
from thinbit.compilation.notes import Notes
from thinbit.compilation.replay import MOST_GRAPHS, BlockReplayer, Graphs, Replayer
from thinbit.nn.plan import RUNNING_NOTES


def attach(
    model: nn.Module,
    *,
    graphs: bool = True,
    dynamic: bool | None = None,
    attention: Callable[..., Tensor] | None = None,
) -> list[str]:
    """Replaces whatever was attached before, or compiled by `module.compile()`. Returns the plan's notes.

    Args:
        graphs: Replays recurring calls as CUDA graphs.
        dynamic: As for torch.compile.
        attention: Is traced in the place of each `scaled_dot_product_attention` in the blocks.
    """
    detach(model)
    importlib.import_module(DYNAMO_MODULE)  # so that `measure.modes.uncompiled` takes effect
    notes, blocks = Notes(), find_blocks(model)
    compiler, shared = Compiler(notes, dynamic, attention or attentions.measured), Graphs(notes, enabled=graphs)
    compiled = {block: CompiledBlock(block, compiler) for block in blocks}
    for block, call in compiled.items():
        set_compiled_call(block, BlockReplayer(call, shared, len(blocks)))
    for module in model.modules():
        holds_blocks = module not in compiled and any(inner in compiled for inner in module.modules())
        if module is model or (holds_blocks and type(module).forward is not nn.Module.forward):
            set_compiled_call(module, Replayer(module, shared, compiled.get(module)))

    names = ", ".join(dict.fromkeys(type(block).__name__ for block in blocks))
    what = f"{len(blocks)} blocks ({names}) are" if len(blocks) > 1 else f"{names} is"
    notes.set("blocks", f"{what} compiled at the first call.")
    if graphs:
        notes.set("graphs", f"On a GPU, calls of up to {MOST_GRAPHS} recurring shapes replay a CUDA graph.")
    setattr(compiled_call(model), RUNNING_NOTES, notes.all)
    return notes.all()


def detach(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(call := compiled_call(module), ModuleCall):
            set_compiled_call(module, None)
            if isinstance(call, Replayer):
                call.graphs.forget()


def forget_calls(model: nn.Module) -> None:
    """Whether each shape of call gets a graph is decided anew. Compiled code stays, and no weight is held."""
    for module in model.modules():
        if isinstance(call := compiled_call(module), ModuleCall):
            call.forget_calls()


def is_attached(model: nn.Module) -> bool:
    return isinstance(compiled_call(model), Replayer)


def graph_count(model: nn.Module) -> int:
    call = compiled_call(model)
    return sum(bool(shape.recording) for shape in call.graphs.recorded) if isinstance(call, Replayer) else 0

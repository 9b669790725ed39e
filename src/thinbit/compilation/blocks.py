"""Finding a model's repeated blocks, and running them compiled. Blocks that are alike share their code."""

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.functional import scaled_dot_product_attention

from thinbit.compat import inductor
from thinbit.compat.compiler import call_uncompiled
from thinbit.compat.diffusers import inside_hooks, is_wrapped_by_hooks
from thinbit.compat.tensors import tree_leaves
from thinbit.compilation.complex_rope import as_real_arithmetic
from thinbit.compilation.hooks import Hooked, read_hooks
from thinbit.compilation.kv_cache import Deferred, index_of, is_cache
from thinbit.compilation.masks import split_padding_masks
from thinbit.compilation.module_call import ModuleCall
from thinbit.compilation.notes import Notes
from thinbit.compilation.rotary import fuse_norms_and_rope
from thinbit.compilation.uploads import reuse_uploads
from thinbit.compilation.variants import MISSED, Variants
from thinbit.errors import is_out_of_memory
from thinbit.models.marks import Watch
from thinbit.nn.layers import Quantized

CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)
GRADIENTS = "gradients are recorded. Call the model under torch.no_grad() or torch.inference_mode()"
KV_CACHE = "it reads a KV cache. Pass use_cache=False where none is needed"


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists of layers. A model that has none is its own only block."""
    return list(dict.fromkeys(_blocks_in(model))) or [model]


def _blocks_in(parent: nn.Module) -> list[nn.Module]:
    children = list(parent.children())
    counts = Counter(map(type, children))
    found = []
    for child in children:
        inner = _blocks_in(child)
        listed = isinstance(parent, nn.ModuleList) or (isinstance(parent, CONTAINERS) and counts[type(child)] > 1)
        # A stage's own blocks repeat more often than it does. Experts, which have no norm, are parts of a block.
        is_stage = len(inner) > len({*map(type, inner)}) and all(map(_has_norm, inner))
        callable_ = type(child).forward is not nn.Module.forward
        has_layers = any(next(each.parameters(), None) is not None for each in child.children())
        found += [child] if listed and callable_ and has_layers and not is_stage else inner
    return found


def _has_norm(block: nn.Module) -> bool:
    return any("Norm" in type(module).__name__ for module in block.modules())


def records_gradients(module: nn.Module, arguments: object) -> bool:
    if not torch.is_grad_enabled():
        return False
    tensors = itertools.chain(module.parameters(), tree_leaves(arguments))
    return any(isinstance(each, Tensor) and each.requires_grad for each in tensors)


class Compiler:
    """One model's."""

    def __init__(self, notes: Notes, dynamic: bool | None, attention: Callable[..., Tensor]) -> None:
        self.notes, self.dynamic, self.attention = notes, dynamic, attention
        self._codes: dict[object, Code] = {}

    def code_for(self, block: nn.Module) -> "Code":
        modules = [(type(each), each.key if isinstance(each, Quantized) else None) for each in block.modules()]
        key = (*modules, *((each.shape, each.dtype, each.device) for each in block.parameters()))
        if key not in self._codes:
            self._codes[key] = Code(self, type(block).__name__)
        return self._codes[key]


class Code:
    """That of the blocks which are alike."""

    def __init__(self, compiler: Compiler, name: str) -> None:
        self.compiler, self.name = compiler, name
        self.defers_cache = True
        self._keeps_input: bool | None = None
        self._variants: Variants | None = Variants(name, self._compile_graph, compiler.dynamic, whole=True)

    def __call__(self, block: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        variants = self._variants
        try:
            return self._run(block, args, kwargs)
        except inductor.compiler_errors() as error:
            if is_out_of_memory(error.__cause__ or error.__context__):
                raise
            reason, in_backend = inductor.reason_of(error), inductor.is_from_backend(error)
        result = block.forward(*args, **kwargs)  # if the fault is the caller's, this raises torch's usual error
        if variants and variants is self._variants:
            in_pieces = variants.whole and not in_backend
            dynamic = self.compiler.dynamic
            self._variants = Variants(self.name, self._compile_graph, dynamic, whole=False) if in_pieces else None
            how = (
                "is compiled in pieces, with Python between them"
                if in_pieces
                else "cannot be compiled, and runs as it is"
            )
            self.compiler.notes.set(self, f"{self.name} {how} ({reason}).", warns=True)
        return result

    def deferring(self, block: nn.Module, call: Deferred) -> tuple[Any] | None:
        """None if the block has to have the real cache."""
        refusals: tuple[type[Exception], ...] = (*inductor.compiler_errors(), AttributeError, NotImplementedError)
        try:
            output = self._run(block, call.args, call.kwargs)
        except refusals:
            return None
        call.finish()
        return (output,)

    def _run(self, block: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """After a convolution, the hidden state is transposed. Sums would keep it so through all blocks, and each
        norm and epilogue would read it across its rows."""
        x: Any = args[0] if args else None
        transposed = type(x) is Tensor and not x.is_nested and x.dim() == 3 and x.stride(1) == 1 < x.stride(2)
        is_stream = transposed and any(getattr(each, "in_features", 0) == x.shape[2] for each in block.modules())
        if not is_stream or self._keeps_input is False:
            return self._forward(block, args, kwargs)
        by_rows = x.contiguous()
        result = self._forward(block, (by_rows, *args[1:]), kwargs)
        if self._keeps_input is None:
            self._keeps_input = torch.equal(by_rows, x)
            if not self._keeps_input:  # the block writes to its input
                x.copy_(by_rows)
        return result

    def _forward(self, block: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if variants := self._variants:
            if (output := variants(block, args, kwargs)) is not MISSED:
                return output
            note = f"{self.name} was compiled for {variants.count} kinds of call. Any further kind runs uncompiled."
            self.compiler.notes.set(self, note, warns=True)
        return block.forward(*args, **kwargs)

    def _compile_graph(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        split_padding_masks(graph.graph, self.compiler.attention)
        for node in graph.graph.nodes:
            if node.target is scaled_dot_product_attention:
                node.target = self.compiler.attention
        reuse_uploads(graph.graph)
        fuse_norms_and_rope(graph.graph)
        as_real_arithmetic(graph.graph)
        graph.recompile()
        return inductor.compile_graph(graph, inputs)


class CompiledBlock(ModuleCall):
    """Runs the block's compiled code, unless a hook or an argument is in the way."""

    def __init__(self, block: nn.Module, compiler: Compiler) -> None:
        super().__init__(block)
        self.compiler = compiler
        self._read: tuple[Watch, Hooked, Code] | None = None
        self._index: int | None = None
        self._lock = threading.RLock()

    def run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        block = self.module
        with self._lock:
            # Dynamo's own guards pass over hooks that were added later.
            if self._read is None or not self._read[0].sees_no_change():
                hooks = read_hooks(block, wrapped=is_wrapped_by_hooks(block))
                self._read = Watch.of(block), hooks, self.compiler.code_for(block)
                self._index = index_of(block)
            _, hooked, code = self._read
            if not hooked.obstacle and is_wrapped_by_hooks(block):  # diffusers' caches and offloading run around it
                with inside_hooks(block, lambda *inner, **options: self._call(hooked, code, inner, options)):
                    return block.forward(*args, **kwargs)
            if hooked.inner_recorders:  # no other thread may see them gone
                return self._call(hooked, code, args, kwargs)
        return self._call(hooked, code, args, kwargs)

    def forget_calls(self) -> None:
        self._read = None

    def _call(self, hooked: Hooked, code: Code, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        block, deferred = self.module, None
        obstacle = hooked.obstacle or _call_obstacle(block, hooked, args, kwargs)
        if not obstacle and (caches := [each for each in (*args, *kwargs.values()) if is_cache(each)]):
            if code.defers_cache and len(caches) == 1 and Deferred.takes(caches[0], self._index):
                deferred = Deferred(caches[0], self._index or 0, args, kwargs)
            else:
                obstacle = KV_CACHE
        note = obstacle and f"{code.name} runs uncompiled while {obstacle}."
        self.compiler.notes.set(self, note, warns=obstacle != KV_CACHE)
        if obstacle:
            return call_uncompiled(block, args, kwargs)
        idle = [(table, dict(table)) for table in hooked.inner_recorders]
        try:
            for table, _ in idle:  # Dynamo cannot trace them
                table.clear()
            outputs = code.deferring(block, deferred) if deferred else (code(block, args, kwargs),)
        finally:
            for table, hooks in idle:
                table.update(hooks)
        if outputs is None:
            output = call_uncompiled(block, args, kwargs)  # if the fault is the caller's, this raises
            code.defers_cache = False
            self.compiler.notes.set(self, f"{code.name} runs uncompiled while {KV_CACHE}.")
            return output
        for hook in hooked.own_recorders:
            hook(block, args, outputs[0])
        return outputs[0]


def _call_obstacle(block: nn.Module, hooked: Hooked, args: Sequence[Any], kwargs: dict[str, Any]) -> str | None:
    tensors = (each for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
    if any(each.is_nested or each.layout != torch.strided for each in tensors):
        return "it gets a nested or sparse tensor"  # Dynamo's guards would abort the process
    if hooked.is_recording():
        return "the outputs of its parts are asked for"
    return GRADIENTS if records_gradients(block, (args, kwargs)) else None

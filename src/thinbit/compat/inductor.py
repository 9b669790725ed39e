"""Adding a pass to Inductor, and the private parts of the graphs that it works on."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, fx, nn

from thinbit.errors import first_line

WIDE_ROWS = range(1025, 16385)
"""A row of so many values stays in registers, as a narrower one does anyway. A norm and the quantization after it
then read it once."""
VALUES_IN_THREAD = 64
SMALL_INPUT = 1 << 21
"""With more values than this, a launch is a small part of a kernel's time. Starting it early would only cost
compiling, since such a kernel needs a launcher of its own."""
SPECIAL_KERNELS = ("override_cooperative_reduction", "mix_order_reduction")


def on_graphs_with(operator: Any, rewrite: Callable[[fx.Graph], None]) -> None:
    """Inductor calls `rewrite`, maybe more than once, on each functional ATen graph that holds the operator.

    It is a pattern among Inductor's own. So no setting changes, and no other graph does.
    """
    from torch._inductor.fx_passes.post_grad import pass_patterns
    from torch._inductor.pattern_matcher import CallFunctionVarArgs, register_graph_pattern

    register = register_graph_pattern(CallFunctionVarArgs(operator), pass_dict=pass_patterns[0])
    register(lambda match, *_, **__: rewrite(match.graph))


def compile_graph(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """What torch.compile's default backend does with one of Dynamo's graphs, but for reductions over wide rows.

    Small inputs also get programmatic dependent launch: a GEMM then fetches its weights while the kernel before it
    still runs. That option holds only while this graph is compiled, as `torch.compile`'s own `options` do.
    """
    from torch._inductor.choices import InductorChoices
    from torch._inductor.codegen.triton import FixedTritonConfig
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.virtualized import V

    class OneRow(FixedTritonConfig):
        """Code is written for up to two rows a block, and run with one. Written for one, it would drop the rows'
        axis, which torch 2.11 cannot do for every index."""

        def __getitem__(self, item: str) -> int:
            return 2 if item == "XBLOCK" else self.config[item]

    changed = []
    sizes = [size_hint(x.numel()) for x in inputs if isinstance(x, Tensor) and not isinstance(x, nn.Parameter)]
    options = {"triton.enable_pdl": all(size is not None and size <= SMALL_INPUT for size in sizes)}

    class Choices(InductorChoices):
        def triton_kernel_kwargs(self, kernel_cls: Any, features: Any, groups: Any, kernel_kwargs: Any) -> Any:
            # Knowing of no kernel before it, each waits before its first access. Otherwise one that only stores might
            # never wait, and the next would take its end for that of all earlier ones.
            V.graph.scheduler.previous_node = None
            if len(groups[0]) != 2 or any(map(kernel_kwargs.get, SPECIAL_KERNELS)) or not _reduces_wide_rows(features):
                return kernel_kwargs
            padded = 1 << (int(features.reduction_numel) - 1).bit_length()
            config = {"XBLOCK": 1, "num_warps": min(16, padded // (32 * VALUES_IN_THREAD))}
            changed.append(config)
            return kernel_kwargs | {"override_persistent_reduction": True, "fixed_config": OneRow(config)}

    try:
        with V.set_choices_handler(Choices()):  # for this thread
            compiled: Any = compile_fx(graph, inputs, config_patches=options)
    except Exception as error:
        if not changed:
            raise
        warnings.warn(f"thinbit: wide norms get Inductor's slower kernels ({reason_of(error)}).", stacklevel=1)
        compiled = compile_fx(graph, inputs)
    return compiled  # type: ignore[no-any-return]


def _reduces_wide_rows(features: Any) -> bool:
    """Inductor's own hint stops telling rows from columns once there are many rows."""
    columns = features.reduction_numel
    if not (features.is_reduction() and columns.is_number and int(columns) in WIDE_ROWS):
        return False
    if features.contains_op("scan") or features.contains_op("sort"):
        return False
    reads = [read for node in features.reduction_nodes() for read in node.read_writes.reads]
    return all(read.stride1_for_last_dim() for read in reads if hasattr(read, "stride1_for_last_dim"))


def compiler_errors() -> tuple[type[Exception], ...]:
    """What Dynamo raises where it or its backend cannot go on."""
    from torch._dynamo import exc

    return exc.TorchDynamoException, exc.FailOnRecompileLimitHit


def recompile_limit() -> int:
    return int(torch._dynamo.config.recompile_limit)


def size_hint(size: int | torch.SymInt) -> int | None:
    """A dynamic size's value in the call that is being compiled. Unlike `int`, this adds no guard."""
    hint = size if isinstance(size, int) else size.node.hint
    return None if hint is None else int(hint)


def is_same_size(one: int | torch.SymInt, other: int | torch.SymInt) -> bool:
    """For every value that they may take."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return bool(statically_known_true(one == other))


def is_erased(node: fx.Node) -> bool:
    return bool(node._erased)


def fake_result(operator: Any, arguments: Sequence[Any]) -> Any:
    """Of fake tensors."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch._guards import detect_fake_mode

    mode: Any = detect_fake_mode(arguments)
    with mode, enable_python_dispatcher():
        return operator(*arguments)


def without_tracing() -> AbstractContextManager[object]:
    """Lets a pass compute with real tensors."""
    from torch.utils._python_dispatch import _disable_current_modes

    context: AbstractContextManager[object] = _disable_current_modes()
    return context


def is_from_backend(error: Exception) -> bool:
    return isinstance(error, torch._dynamo.exc.BackendCompilerFailed)


def reason_of(error: Exception) -> str:
    return first_line(getattr(error, "inner_exception", error))


def without_compiling(function: Callable[..., Any]) -> Callable[..., Any]:
    """Runs the variants that were compiled so far, and any other call as it is."""
    running: Callable[..., Any] = torch._dynamo.run(function)
    return running

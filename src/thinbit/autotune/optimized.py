"""Measuring a model that `thinbit.optimize` runs: compiled, with activation quantization fused, and replayed."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from torch import Tensor, nn

from thinbit.autotune.capture import FusedStep
from thinbit.compilation import attach, ops
from thinbit.kernels.gemm.kernel import Epilogue
from thinbit.kernels.gemm.sm90.epilogues import STORE
from thinbit.measure.timing import Call, Setup
from thinbit.nn.layers import QuantLinear
from thinbit.nn.record import dtype_name
from thinbit.nn.sites import Site


@contextlib.contextmanager
def optimized(model: nn.Module) -> Iterator[None]:
    """Inside the block, the autotuner measures the model so. If the block raises, a plain model is plain again."""
    if attach.is_attached(model):
        yield
        return
    attach.attach(model)
    try:
        yield
    except BaseException:
        attach.detach(model)
        raise


def compiled_gemms(sites: Sequence[Site]) -> FusedStep:
    """A layer is timed without quantizing its input, which a kernel before it does in passing."""
    layers = [site.owner for site in sites if isinstance(site.owner, nn.Linear) and not site.reason]
    return FusedStep(None, [([layer], STORE) for layer in layers], _on_codes, width_multiple=1)


def _on_codes(epilogue: Epilogue, layer: nn.Linear, x: Tensor) -> Callable[[], object]:
    if isinstance(layer, QuantLinear) and ops.code_spec(layer.header):
        layers = ops.Layers((layer.key,), (layer.bias is not None,), dtype_name(x.dtype))
        if ops.kernel_for(layers, epilogue, len(x), x.device):
            tensors = [each for each in (*layer.stored_parts(), layer.bias) if each is not None]
            return partial(ops.fused_linear, *ops.quantize_rows(x, layer.key), tensors, layers.key, None, None, None)
    return partial(layer, x)


def settled(model: nn.Module, workload: Call, setup: Setup) -> Setup:
    """After the setup, the workload has been compiled, and has any CUDA graphs that these weights would get."""

    @contextlib.contextmanager
    def both() -> Iterator[None]:
        with setup():
            attach.forget_calls(model)
            workload()  # the benchmark's own warm-up is the second call, which captures
            yield

    with both():
        return both

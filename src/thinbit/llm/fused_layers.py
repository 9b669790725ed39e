"""A decoding step's GEMMs on a GPU. Each takes the norm, SwiGLU or residual beside it as its epilogue where it can."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from thinbit.kernels.elementwise.decoder import add_norm, swiglu
from thinbit.kernels.gemm.kernel import Epilogue, Operand
from thinbit.kernels.gemm.sm90.bind import gather_rows
from thinbit.kernels.gemm.sm90.epilogues import NORM, RESIDUAL, SWIGLU, squares_for
from thinbit.kernels.gemm.sm90.layout import TILED
from thinbit.models.decoder import Decoder
from thinbit.nn.fused import FusedGemm
from thinbit.nn.layers import QuantEmbedding

Layers = Sequence[nn.Linear]


def step_gemms(decoder: Decoder) -> list[tuple[Layers, Epilogue]]:
    gemms: list[tuple[Layers, Epilogue]] = []
    for block in decoder.blocks:
        mixer, ffn = block.mixer, block.ffn
        gemms += [(mixer.qkv, NORM), ((mixer.out,), RESIDUAL), (ffn.gate_up, SWIGLU), ((ffn.down,), RESIDUAL)]
    return [*gemms, ((decoder.head,), NORM)]


def notes(decoder: Decoder, rows: int) -> tuple[str, ...]:
    obstacles = Counter(FusedGemm(layers, epilogue, rows).obstacle for layers, epilogue in step_gemms(decoder))
    return tuple(
        f"{count} of {obstacles.total()} GEMMs run apart from their norm, SwiGLU or residual: {obstacle}."
        for obstacle, count in obstacles.items()
        if obstacle
    )


def bind_alone(epilogue: Epilogue, layer: nn.Linear, x: Tensor) -> Callable[[], object]:
    """For timing: what a step runs for one GEMM, with the kernels that follow it if it cannot take its epilogue."""
    if epilogue is not RESIDUAL:
        return partial(gate if epilogue is SWIGLU else project, (layer,), Operand(x))
    hidden = x.new_zeros((len(x), layer.out_features))
    return partial(add, layer, x, hidden, torch.ones_like(hidden[0]), 1.0, then=(layer,))


def embed(table: nn.Module, ids: Tensor, like: Tensor) -> Tensor:
    on_hopper = torch.cuda.get_device_capability(like.device) == (9, 0)
    if not (on_hopper and isinstance(table, QuantEmbedding) and table.header.layout == TILED.name):
        values: Tensor = table(ids)
        return values.contiguous()
    out = like.new_empty((len(ids), len(like)))
    gather_rows(table.header.scheme, table.stored_parts(), ids.long(), out)
    return out


def project(layers: Layers, x: Operand, out: Tensor | None = None) -> Tensor:
    """The layers' results, side by side."""
    gemm = FusedGemm(layers, NORM, len(x.values))
    if not gemm.obstacle:
        return gemm(x, out)
    y = side_by_side(layers, x.values)
    return y if out is None else out.copy_(y)


def gate(layers: Layers, x: Operand) -> Tensor:
    gemm = FusedGemm(layers, SWIGLU, len(x.values))
    return gate_apart(layers, x.values) if gemm.obstacle else gemm(x)


def add(
    layer: nn.Linear,
    x: Tensor,
    hidden: Tensor,
    norm_weight: Tensor,
    epsilon: float,
    *,
    then: Layers,
    gated: bool = False,
) -> Operand:
    """Adds the layer's result to `hidden`, and returns the input of the layers that come `then`."""
    gemm = FusedGemm((layer,), RESIDUAL, len(x))
    if gemm.obstacle:
        return Operand(add_norm(hidden, layer(x).contiguous(), norm_weight, epsilon))
    # Until it is divided by its rms, the weighted hidden state may be too large for float16.
    if hidden.dtype == torch.bfloat16 and not FusedGemm(then, SWIGLU if gated else NORM, len(x)).obstacle:
        weighted, squares = torch.empty_like(hidden), squares_for(hidden)
        gemm(Operand(x), hidden, norm_weight=norm_weight, weighted=weighted, squares=squares)
        return Operand(weighted, squares=squares, epsilon=epsilon)
    gemm(Operand(x), hidden, norm_weight=None, weighted=None, squares=None)
    return Operand(add_norm(hidden, None, norm_weight, epsilon))


def side_by_side(layers: Layers, x: Tensor) -> Tensor:
    results: list[Tensor] = [layer(x) for layer in layers]
    return results[0].contiguous() if len(layers) == 1 else torch.cat(results, 1)


def gate_apart(layers: Layers, x: Tensor) -> Tensor:
    results = [layer(x).contiguous() for layer in layers]
    return swiglu(*(results[0].chunk(2, 1) if len(layers) == 1 else results))

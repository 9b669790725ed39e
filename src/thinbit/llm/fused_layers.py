"""A decoding step's GEMMs on a GPU. Each takes the norm, activation or residual beside it as its epilogue if it can."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from thinbit.formats.schemes import Scheme, for_activations
from thinbit.kernels.elementwise.activation import Activation
from thinbit.kernels.elementwise.decoder import AddNorm, activate, add_norm
from thinbit.kernels.gemm import lora
from thinbit.kernels.gemm.kernel import FRAGMENT_ROWS, Epilogue, Extent, Operand
from thinbit.kernels.gemm.sm90.bind import gather_rows
from thinbit.kernels.gemm.sm90.epilogues import GEGLU, NORM, RESIDUAL, SWIGLU, squares_for
from thinbit.kernels.gemm.sm90.layout import TILED
from thinbit.kernels.gemm.sm90.mainloops import is_eight_bit
from thinbit.kernels.quantize.normed import add_norm_quantize
from thinbit.llm.forward import Residual
from thinbit.measure import cards
from thinbit.models.decoder import Decoder, DeltaNet, DenseAndExperts, DenseFFN, Experts, RMSNorm
from thinbit.models.lora import Adapted
from thinbit.nn.fused import FusedGemm, extent_of
from thinbit.nn.layers import QuantEmbedding, Quantized, QuantScaledEmbedding

Layers = Sequence[nn.Linear]
GATED = {"swiglu": SWIGLU, "geglu": GEGLU}
"""By the name of the activation."""


class HalfNormed:
    """The norm of `hidden` as RESIDUAL leaves it, for a GEMM that divides by the rms."""

    def __init__(self, hidden: Tensor, norm: RMSNorm) -> None:
        self.hidden, self.norm = hidden, norm
        self.operand = Operand(torch.empty_like(hidden), squares=squares_for(hidden), epsilon=norm.epsilon)

    @functools.cached_property
    def finished(self) -> Tensor:
        return add_norm(self.hidden, None, self.norm)


class Deferred:
    """One row's residual add with its norms, left to the next GEMV as its prologue."""

    def __init__(self, y: Tensor, to: Residual) -> None:
        # One of that kernel's blocks stores the sum while others still read the hidden state, so it moves.
        before = to.hidden.detach()
        to.hidden.data = torch.empty_like(before)
        self.prologue = AddNorm(before, y, to.hidden.detach(), to.next_norm, to.post_norm, to.factor, to.scale)

    @functools.cached_property
    def finished(self) -> Tensor:
        return self.prologue.run()


class Prequantized:
    """A residual add and its norm, with the codes that a GEMM of `scheme` would make of that."""

    def __init__(self, y: Tensor, to: Residual, scheme: Scheme) -> None:
        operation = AddNorm(to.hidden, y, to.hidden, to.next_norm, to.post_norm, to.factor, to.scale)
        self.finished, codes, scales = add_norm_quantize(operation, scheme.activations)
        self.scheme, self.operand = scheme, Operand(codes, scales)


Normed = HalfNormed | Deferred | Prequantized | Tensor


def operand_of(x: Normed) -> Operand:
    """For a kernel without a prologue."""
    return x.operand if isinstance(x, HalfNormed) else Operand(finished(x))


def finished(x: Normed) -> Tensor:
    return x if isinstance(x, Tensor) else x.finished


def _like(x: Normed) -> Tensor:
    """A tensor of x's shape and dtype, without running anything."""
    if isinstance(x, Deferred):
        return x.prologue.hidden
    return x.hidden if isinstance(x, HalfNormed) else finished(x)


def step_gemms(decoder: Decoder) -> list[tuple[Layers, Epilogue]]:
    """Without the experts. Adapters leave their layers only the epilogue that stores."""
    gemms: list[tuple[Layers, Epilogue]] = []
    for layers, epilogue in _gemms(decoder):
        bases = _bases(layers)
        gemms.append((bases, epilogue if bases == list(layers) else NORM))
    return gemms


def _gemms(decoder: Decoder) -> Iterator[tuple[Layers, Epilogue]]:
    def dense(ffn: DenseFFN, last: Epilogue) -> list[tuple[Layers, Epilogue]]:
        return [(ffn.gate_up, GATED[ffn.activation.name]), ((ffn.down,), last)]

    for block in decoder.blocks:
        mixer, ffn = block.mixer, block.ffn
        yield mixer.projections if isinstance(mixer, DeltaNet) else mixer.qkv, NORM
        yield (mixer.out,), NORM if block.mixer_post_norm else RESIDUAL
        if isinstance(ffn, DenseFFN):
            yield from dense(ffn, NORM if block.ffn_post_norm else RESIDUAL)
        elif isinstance(ffn, DenseAndExperts):
            yield from [*dense(ffn.dense, NORM), ((ffn.experts.router,), NORM)]
        elif isinstance(ffn, Experts):
            yield (ffn.router,), NORM
            yield from [*dense(ffn.shared, NORM), ((ffn.shared_gate,), NORM)] if ffn.shared and ffn.shared_gate else ()
        if extra := block.per_layer_input:
            yield from [((extra.gate,), NORM), ((extra.out,), NORM)]
    yield (decoder.head,), NORM


class ReadingOrder:
    """Which weights a step reads after which. It holds their addresses, and keeps none alive."""

    def __init__(self, decoder: Decoder) -> None:
        before_experts: list[nn.Linear | None] = []
        for experts in (part for part in decoder.parts if isinstance(part, Experts)):
            before_experts += [experts.router, experts.shared_gate, experts.shared.down if experts.shared else None]
        self._next = {
            self._key(layers): [extent_of(layer) for layer in _bases(after)]
            for (layers, _), (after, _) in itertools.pairwise(_gemms(decoder))
            if layers[0] not in before_experts
        }

    def after(self, layers: Layers) -> Sequence[Extent]:
        return self._next.get(self._key(layers), ())

    @staticmethod
    def _key(layers: Layers) -> int:
        return extent_of(_bases(layers)[0]).address


def notes(decoder: Decoder, rows: int) -> tuple[str, ...]:
    obstacles = Counter(FusedGemm(layers, epilogue, rows).obstacle for layers, epilogue in step_gemms(decoder))
    return tuple(
        f"{count} of {obstacles.total()} GEMMs run apart from their norm, activation or residual: {obstacle}."
        for obstacle, count in obstacles.items()
        if obstacle
    )


def bind_alone(epilogue: Epilogue, layer: nn.Linear, x: Tensor) -> Callable[[], object]:
    """For timing: what a step runs for one GEMM, with the kernels that follow it if it cannot take its epilogue."""
    if epilogue.paired:
        return functools.partial(gate_up, (layer,), Activation("geglu" if epilogue is GEGLU else "swiglu"), x)
    if epilogue is not RESIDUAL:
        return functools.partial(project, (layer,), x)
    hidden = x.new_zeros((len(x), layer.out_features))
    return functools.partial(add_linear, layer, x, Residual(hidden, RMSNorm(weight=hidden[0] + 1, epsilon=1.0)))


def embed(table: nn.Module, ids: Tensor, like: Tensor) -> Tensor:
    if not (isinstance(table, QuantEmbedding) and table.header.layout == TILED.name):
        values: Tensor = table(ids)
        return values.contiguous()
    out = like.new_empty((len(ids), table.header.shape[1]))
    gather_rows(table.header.scheme, table.stored_parts(), ids.long(), out)
    return table.scaled(out) if isinstance(table, QuantScaledEmbedding) else out


def project(layers: Layers, x: Normed, out: Tensor | None = None, *, then: Sequence[Extent] = ()) -> Tensor:
    """The layers' results, side by side. Neighbours that share a scheme are one GEMM. `then` are the next weights."""
    columns = [*itertools.accumulate((each.out_features for each in layers), initial=0)]
    adapters = [
        (at, one)
        for at, each in zip(columns, layers, strict=False)
        if isinstance(each, Adapted)
        for one in each.adapters
    ]
    if adapters and isinstance(x, Deferred):  # they read it too
        x = x.finished
    gemms, operand = _bind([list(run) for _, run in itertools.groupby(_bases(layers), _scheme)], NORM, x)
    like = _like(x)
    own_kernels = not adapters or (len(like) <= FRAGMENT_ROWS and lora.takes([one for _, one in adapters], like.dtype))
    if not own_kernels or any(gemm.obstacle for gemm in gemms):
        y = side_by_side(layers, finished(x))
        return y if out is None else out.copy_(y)
    y = like.new_empty((len(like), columns[-1])) if out is None else out
    for gemm, part in zip(gemms, y.split_with_sizes([gemm.outputs for gemm in gemms], 1), strict=True):
        gemm(operand._replace(next_weights=then) if gemm is gemms[-1] else operand, part)
    if adapters:
        lora.add(adapters, finished(x), y)
    return y


def gate_up(layers: Layers, activation: Activation, x: Normed, *, then: Sequence[Extent] = ()) -> Tensor:
    if not any(isinstance(layer, Adapted) for layer in layers):
        (gemm,), operand = _bind([layers], GATED[activation.name], x)
        if not gemm.obstacle:
            y = _like(x).new_empty((len(operand.values), gemm.outputs))
            return gemm(operand._replace(next_weights=then), y)
        if len(operand.values) > FRAGMENT_ROWS and FusedGemm(layers, NORM, len(operand.values)).obstacle:
            return gate_up_apart(layers, activation, finished(x))
    return activate(activation, *project(layers, x, then=then).chunk(2, 1))


def add(y: Tensor, to: Residual) -> Tensor:
    return add_norm(to.hidden, y, to.next_norm, to.post_norm, to.factor, to.scale)


def fits_epilogue(to: Residual) -> bool:
    return to.post_norm is None and to.scale is None


def add_linear(layer: nn.Linear, x: Tensor, to: Residual, *, then: Sequence[Extent] = ()) -> Normed:
    gemm = FusedGemm((layer,), RESIDUAL, len(x)) if fits_epilogue(to) and not isinstance(layer, Adapted) else None
    if gemm is None or gemm.obstacle:
        y = project((layer,), x, then=then)
        if len(y) > FRAGMENT_ROWS and to.next_norm and (scheme := _scheme_of_codes(layer, y)):
            return Prequantized(y, to, scheme)
        return Deferred(y, to) if to.post_norm and len(y) == 1 else add(y, to)
    return add_in_epilogue(functools.partial(gemm, Operand(x, next_weights=then)), to)


def add_in_epilogue(launch: Callable[..., object], to: Residual) -> Normed:
    """`launch` takes y and the fields of RESIDUAL."""
    hidden, norm = to.hidden, to.next_norm
    # Until it is divided by its rms, the weighted hidden state may be too large for float16.
    if norm is None or hidden.dtype != torch.bfloat16:
        launch(hidden, norm_weight=None, weighted=None, squares=None, factor=to.factor, norm_offset=0.0)
        return add_norm(hidden, None, norm) if norm else hidden
    x = HalfNormed(hidden, norm)
    results = {"weighted": x.operand.values, "squares": x.operand.squares}
    launch(hidden, norm_weight=norm.weight, factor=to.factor, norm_offset=norm.offset, **results)
    return x


def side_by_side(layers: Layers, x: Tensor) -> Tensor:
    results: list[Tensor] = [layer(x) for layer in layers]
    return results[0].contiguous() if len(layers) == 1 else torch.cat(results, 1)


def gate_up_apart(layers: Layers, activation: Activation, x: Tensor) -> Tensor:
    results = [layer(x).contiguous() for layer in layers]
    return activate(activation, *(results[0].chunk(2, 1) if len(layers) == 1 else results))


def _bind(groups: Sequence[Layers], epilogue: Epilogue, x: Normed) -> tuple[list[FusedGemm], Operand]:
    """A GEMM for each group of layers, and the form of x that they all take."""
    if isinstance(x, Deferred):
        gemms = [FusedGemm(layers, epilogue, 1, prologue=True) for layers in groups]
        if not any(gemm.obstacle for gemm in gemms):
            return gemms, Operand(x.prologue.hidden, prologue=x.prologue)
    operand = operand_of(x)
    gemms = [FusedGemm(layers, epilogue, len(operand.values)) for layers in groups]
    takes_codes = isinstance(x, Prequantized) and all(gemm.scheme == x.scheme for gemm in gemms)
    return gemms, x.operand if isinstance(x, Prequantized) and takes_codes else operand


def _scheme_of_codes(layer: nn.Linear, y: Tensor) -> Scheme | None:
    """The next GEMM most likely has the scheme of the one before it. None unless that would read 8-bit codes."""
    gemm = FusedGemm(_bases([layer]), NORM, len(y))
    whole_groups = y.shape[1] % (for_activations(gemm.scheme.activations).group or 16) == 0
    on_hopper = not gemm.obstacle and cards.capability(y.device) == cards.HOPPER
    return gemm.scheme if on_hopper and whole_groups and is_eight_bit(gemm.scheme) else None


def _bases(layers: Layers) -> list[nn.Linear]:
    return [layer.base if isinstance(layer, Adapted) else layer for layer in layers]


def _scheme(layer: nn.Linear) -> object:
    return layer.header.scheme if isinstance(layer, Quantized) else None

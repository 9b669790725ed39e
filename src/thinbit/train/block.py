"""The fused forward of a decoder block: q/k/v and gate/up are one GEMM each, and norms and activations quantize."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from thinbit.compat.transformers import attention_implementation
from thinbit.kernels.attention.training_reference import Heads
from thinbit.kernels.quantize.training_operands import GROUP
from thinbit.models.decoder import Attention, DenseFFN, Layers, RMSNorm, UnsupportedError
from thinbit.models.lora import Adapted
from thinbit.models.marks import Watch
from thinbit.models.reading import read_block
from thinbit.nn.joining import Join, obstacle
from thinbit.nn.layers import QuantLinear
from thinbit.nn.patch import is_converted, warn
from thinbit.nn.reordered import Reordered
from thinbit.train import attention, batches
from thinbit.train.functions import Step, run
from thinbit.train.linear import call_of, is_whole, recipe_of
from thinbit.train.projection import Reader, base_of
from thinbit.train.sequences import SCORED, Sequences, padded, sequences_of, starts_in
from thinbit.train.stages import AfterAttention, BeforeAttention, Branch, Norm, WholeBlock

MAX_WIDTH = 32768
"""A norm holds its row in registers."""


class Fusable(NamedTuple):
    """A block that the fused forward computes."""

    mixer: Attention
    before: BeforeAttention
    after: AfterAttention
    weights: list[Tensor]
    """Those that the stages refer to."""
    linears: Layers
    """Without their adapters. Keys and values, which may be narrow, come last."""
    adapted: bool
    most_replayed: int = 0
    """The most tokens for which CUDA graphs run it."""


def read_fusable(layer: nn.Module, kind: type | None = None) -> Fusable:
    """Raises `UnsupportedError` if the fused forward could differ from the layer's own."""
    block = read_block(layer, kind, backward=True)
    mixer, ffn, reader = block.mixer, block.ffn, Reader()
    assert isinstance(mixer, Attention) and isinstance(ffn, DenseFFN)
    if len(mixer.qkv) != 3 or len(ffn.gate_up) != 2:
        raise UnsupportedError("its q/k/v or gate/up are stored as one layer")
    linears = (mixer.out, *ffn.gate_up, ffn.down, *mixer.qkv)
    bases = tuple([base_of(each) for each in linears])
    if any(isinstance(each, Reordered) for each in bases):
        raise UnsupportedError("the columns of its weights are reordered")
    _check_joined("q/k/v", bases[4:])
    _check_joined("gate/up", bases[1:3])
    if any(each.bias is not None for each in bases[1:4]):
        raise UnsupportedError("its MLP has biases")
    if ffn.down.in_features % GROUP or ffn.down.out_features > MAX_WIDTH:
        raise UnsupportedError(f"its MLP's width is no multiple of {GROUP}, or its hidden size is over {MAX_WIDTH}")
    if len({each.epsilon for each in mixer.qk_norms}) > 1:
        raise UnsupportedError("the norms of its queries and keys have different epsilons")

    def norm(read: RMSNorm | None) -> Any:
        return read and Norm(reader.add(read.weight), read.epsilon, read.offset)

    q, k, v = (each.out_features for each in mixer.qkv)
    head_norms = tuple([norm(each) for each in mixer.qk_norms])
    before = BeforeAttention(norm(block.mixer_norm), reader.projection(mixer.qkv), (q, k, v), head_norms)
    after = AfterAttention(
        Branch(reader.projection([mixer.out]), norm(block.mixer_post_norm)),
        norm(block.ffn_norm),
        reader.projection(ffn.gate_up),
        ffn.activation.name,
        Branch(reader.projection([ffn.down]), norm(block.ffn_post_norm)),
    )
    return Fusable(mixer, before, after, reader.tensors, bases, any(isinstance(each, Adapted) for each in linears))


def _check_joined(name: str, layers: Layers) -> None:
    """Quantized weights are dequantized one by one, so their schemes may differ."""
    if not all(isinstance(each, QuantLinear) for each in layers):
        if apart := obstacle(layers, Join.CONCATENATE):
            raise UnsupportedError(f"its {name} cannot be one GEMM, since {apart.value}")
    elif len({each.bias is None for each in layers}) > 1:
        raise UnsupportedError(f"only some of its {name} have a bias")


def fused_block(base: Any) -> Callable[..., Tensor]:
    """Stored models name this function."""
    home = sys.modules[base.__module__]
    # Later versions of transformers call `past_key_values` `cache`, and hand it the options, which a paged one needs.
    # In earlier ones, `cache` is itself an option, for the paged attention functions.
    renamed = "cache" in inspect.signature(base.forward).parameters

    def forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        if is_converted(self):
            try:
                state = batches.state_of(self, args[0] if args else None)
                block = _read(self, base, state)
                _check_call(block, args, kwargs)
            except UnsupportedError as error:
                warn(f"a block runs unfused, and so slower, because {error.args[0]}.")
            else:
                return fused(state, block, *args, **kwargs)
        result: Tensor = base.forward(self, *args, **kwargs)
        return result

    def fused(
        state: batches.State | None,
        block: Fusable,
        hidden: Tensor,
        *,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Any = None,
        past_key_values: Any = None,
        **options: Any,
    ) -> Tensor:
        mixer: Any = block.mixer
        module, cache = mixer.module, options.pop("cache", None) if renamed else None
        cache = past_key_values if cache is None else cache
        if mixer.window is not None:
            options["sliding_window"] = mixer.window
        if mixer.soft_cap is not None:
            options["softcap"] = mixer.soft_cap
        name = attention_implementation(module.config)
        stock = home.ALL_ATTENTION_FUNCTIONS.get_interface(name, home.eager_attention_forward)
        batch = _Batch(state, block, hidden, position_embeddings, attention_mask)
        if batch.call.recipe.is_fp8 and batch.call.dtype == torch.bfloat16 != hidden.dtype:
            hidden = hidden.to(torch.bfloat16)
        scored, is_plain = options.pop(SCORED, None), attention.is_plain(mixer, stock, cache, options)
        whole = batch.whole_block(scored, gives_kv=cache is not None) if is_plain else None
        if whole is None:
            *parts, hidden = batch.run(block.before, hidden)
        else:
            hidden, *parts = batch.run(whole, hidden)
        parts = [part.unflatten(2, (-1, mixer.head_size)).transpose(1, 2) for part in parts]
        if cache is not None:
            parts[-2:] = cache.update(*parts[-2:], module.layer_idx, **({"kwargs": options} if renamed else {}))
        if whole is not None:
            return hidden
        dropout = module.attention_dropout if module.training else 0.0
        attended = stock(module, *parts, attention_mask, dropout=dropout, scaling=mixer.scale, **options)[0]
        return batch.run(block.after, hidden, attended.reshape(*hidden.shape[:2], -1))[0]

    return forward


def _read(layer: nn.Module, kind: type, state: batches.State | None) -> Fusable:
    known = state and state.read
    if known and known[0].sees_no_change():
        block: Fusable = known[1]
        return block
    block = read_fusable(layer, kind)
    recipe = recipe_of(block.linears[0])
    if recipe is None or any(recipe_of(linear) is not recipe for linear in block.linears):
        raise UnsupportedError("its linear layers were not converted together")
    if not all(is_whole(weight) and weight.device == block.weights[0].device for weight in block.weights):
        raise UnsupportedError("its weights are split among devices")
    if state is not None:
        size = sum(each.in_features * each.out_features for each in block.linears)
        most = batches.most_tokens(layer, block.weights, size, adapted=block.adapted) if recipe.cuda_graphs else 0
        block, module = block._replace(most_replayed=most), block.mixer.module
        state.read = (Watch(layer, kind, getattr(module, "config", None), block.weights), block)
    return block


class _Batch:
    """One call of a fused block: its kernels, its CUDA graphs, and what it shares with the other blocks."""

    def __init__(
        self, state: batches.State | None, block: Fusable, hidden: Tensor, angles: tuple[Tensor, Tensor], mask: Any
    ) -> None:
        self.block, self.angles, self.mask, self.device = block, angles, mask, hidden.device
        self.count, self.length = hidden.shape[:2]
        self.call, self.state = call_of(block.linears[0], hidden), state
        self.graphs = None
        self.bounds: list[Tensor] = []
        self.rows = tokens = self.count * self.length
        self.exact = mask is None and (self.state is None or self.state.is_exact(self.count, self.length))
        self.captured = state is not None and hidden.is_cuda and torch.cuda.is_current_stream_capturing()
        """By the user, whose graph can neither hold another nor wait for the host."""
        if state is None or self.captured:
            return
        if tokens <= block.most_replayed:
            self.graphs, self.rows = state.graphs, tokens if self.exact else padded(tokens)
        else:
            state.graphs.make_room()

    def whole_block(self, scored: Tensor | None, *, gives_kv: bool) -> WholeBlock | None:
        """None if attention is left to the model's own function."""
        block, mixer, dtype, device = self.block, self.block.mixer, self.call.dtype, self.device
        heads = Heads(mixer.heads, mixer.kv_heads, self.length, mixer.scale)
        unpadded = self.exact or (self.mask is None and self.graphs is None)
        if unpadded and attention.own_kernels_win(mixer, self.count, heads, dtype, device):
            return WholeBlock(block.before, block.after, heads, "thinbit", gives_kv)
        if self.state is None:
            return None
        if not (self.exact and attention.cudnn_takes(mixer, self.length, dtype, device)):
            sequences = (
                self._sequences(scored) if attention.flash_takes(mixer, dtype, device) and not self.captured else None
            )
            if sequences is None:
                return None
            self.bounds = [sequences.bounds]
            heads = heads._replace(length=sequences.longest, window=None if self.mask is None else mixer.window)
        return WholeBlock(block.before, block.after, heads, "vendor", gives_kv)

    def run(self, stage: BeforeAttention | AfterAttention | WholeBlock, *inputs: Tensor) -> tuple[Tensor, ...]:
        shared = (
            [] if isinstance(stage, AfterAttention) else [*[self._table(each) for each in self.angles], *self.bounds]
        )
        step = Step(stage, self.call, 0 if self.graphs is None else self.rows)
        return run(step, list(inputs), shared, self.block.weights, self.graphs)

    def _table(self, angles: Tensor) -> Tensor:
        """Cosines or sines as a matrix, whose rows repeat over the tokens."""
        if self.graphs is None:
            return angles.reshape(-1, angles.shape[2])
        pool = self.graphs.pool_of(angles)
        count = len(angles) if self.exact else self.count
        rows = count * self.length if self.exact else self.rows

        def pooled() -> Tensor:
            return pool.settle(pool.adopt(angles.expand(count, -1, -1), rows))

        return batches.once(angles, (pool, count, rows), pooled)

    def _sequences(self, scored: Tensor | None) -> Sequences | None:
        count, length, window = self.count, self.length, self.block.mixer.window
        pool = self.graphs and self.graphs.pool_of(self.angles[0])

        def find() -> Sequences | None:
            starts = (
                range(0, count * length, length)
                if self.mask is None
                else starts_in(self.mask, count, length, window, scored)
            )
            if starts is None:
                return None
            found = sequences_of(starts, count, length, self.rows, self.device)
            return found._replace(bounds=pool.adopt(found.bounds)) if pool else found

        if self.mask is not None and not isinstance(self.mask, Tensor):
            return None
        source = next(each for each in (scored, self.mask, self.angles[0]) if each is not None)  # the shortest-lived
        return batches.once(source, (pool, id(self.mask), count, self.rows, window), find)


def _check_call(block: Fusable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    mixer: Any = block.mixer
    if kwargs.get("output_attentions", mixer.module.config.output_attentions):
        raise UnsupportedError("attention weights are asked for")
    if len(args) != 1 or kwargs.get("position_embeddings") is None or args[0].dim() != 3 or not args[0].numel():
        raise UnsupportedError("it is not called the way that transformers calls it")
    cos, sin = kwargs["position_embeddings"]
    batch, length, width = args[0].shape
    if width != block.before.qkv.width or any(each.device != args[0].device for each in (cos, sin, block.weights[0])):
        raise UnsupportedError("its input has another width, or is not on the device of its weights")
    fits = cos.shape == sin.shape and cos.shape[1:] == (length, mixer.head_size)
    if cos.requires_grad or sin.requires_grad or not fits or (cos.shape[0] != 1 and cos.shape[0] != batch):
        raise UnsupportedError("its RoPE angles are learned, or not one row for each position")

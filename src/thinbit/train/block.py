"""The fused forward of a decoder block: q/k/v and gate/up are one GEMM each, and norms and SwiGLU are prologues."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from thinbit.compat.transformers import attention_implementation
from thinbit.kernels.quantize.training_operands import GROUP
from thinbit.models.decoder import Attention, DenseFFN, Layers, RMSNorm, UnsupportedError
from thinbit.models.reading import read_block
from thinbit.nn.joining import Join, obstacle
from thinbit.nn.patch import is_converted, warn
from thinbit.train.attention import attend
from thinbit.train.functions import AfterAttention, BeforeAttention
from thinbit.train.linear import call_of, is_whole, recipe_of

MAX_WIDTH = 32768
"""A norm holds its row in registers."""


class LlamaBlock(NamedTuple):
    """The kind of `Block` that the fused forward computes."""

    mixer_norm: RMSNorm
    mixer: Attention
    ffn_norm: RMSNorm
    ffn: DenseFFN

    def linears(self) -> Layers:
        return (*self.mixer.qkv, self.mixer.out, *self.ffn.gate_up, self.ffn.down)


def read_fusable(layer: nn.Module, kind: type | None = None) -> LlamaBlock:
    """Raises `UnsupportedError` if the fused forward could differ from the layer's own."""
    read = read_block(layer, kind, backward=True)
    if not isinstance(read.ffn, DenseFFN) or read.ffn.activation.name != "swiglu":
        raise UnsupportedError("its MLP is not SwiGLU")
    assert read.mixer_norm is not None and read.ffn_norm is not None and isinstance(read.mixer, Attention)
    block = LlamaBlock(read.mixer_norm, read.mixer, read.ffn_norm, read.ffn)
    if len(block.mixer.qkv) != 3 or len(block.ffn.gate_up) != 2:
        raise UnsupportedError("its q/k/v or gate/up are stored as one layer")

    for name, linears in (("q/k/v", block.mixer.qkv), ("gate/up", block.ffn.gate_up)):
        if apart := obstacle(linears, Join.CONCATENATE):
            raise UnsupportedError(f"its {name} cannot be one GEMM, since {apart.value}")
    if any(linear.bias is not None for linear in (*block.ffn.gate_up, block.ffn.down)):
        raise UnsupportedError("its MLP has biases")
    if block.ffn.down.in_features % GROUP or block.ffn.down.out_features > MAX_WIDTH:
        raise UnsupportedError(f"its MLP's width is no multiple of {GROUP}, or its hidden size is over {MAX_WIDTH}")
    return block


def fused_block(base: Any) -> Callable[..., Tensor]:
    home = sys.modules[base.__module__]
    # Later versions of transformers call `past_key_values` `cache`, and hand it the options, which a paged one needs.
    # In earlier ones, `cache` is itself an option, for the paged attention functions.
    renamed = "cache" in inspect.signature(base.forward).parameters

    def forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        if is_converted(self):
            try:
                block = read_fusable(self, base)
                _check_call(block, args, kwargs)
            except UnsupportedError as error:
                warn(f"a block runs unfused, and so slower, because {error.args[0]}.")
            else:
                return run(block, *args, **kwargs)
        result: Tensor = base.forward(self, *args, **kwargs)
        return result

    def run(
        block: LlamaBlock,
        hidden_states: Tensor,
        *,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Any = None,
        past_key_values: Any = None,
        **options: Any,
    ) -> Tensor:
        mixer: Any = block.mixer
        cache = options.pop("cache", None) if renamed else None
        cache = past_key_values if cache is None else cache
        if mixer.window is not None:
            options["sliding_window"] = mixer.window
        name = attention_implementation(mixer.module.config)
        stock = home.ALL_ATTENTION_FUNCTIONS.get_interface(name, home.eager_attention_forward)
        qkv, hidden = _before_attention(block, hidden_states)
        attended = attend(mixer, stock, qkv, position_embeddings, attention_mask, cache, options, new_cache_api=renamed)
        weights = [linear.weight for linear in (mixer.out, *block.ffn.gate_up, block.ffn.down)]
        norm, call = block.ffn_norm, call_of(block.ffn.down, hidden_states)
        result: Tensor = AfterAttention.apply(
            hidden, attended, mixer.out.bias, norm.weight, *weights, norm.epsilon, tuple(hidden_states.shape), call
        )
        return result

    return forward


def _before_attention(block: LlamaBlock, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """[q | k | v] before RoPE, and the hidden state as a matrix."""
    mixer, norm = block.mixer, block.mixer_norm
    weights = [linear.weight for linear in mixer.qkv]
    bias = None if mixer.qkv[0].bias is None else torch.cat([linear.bias for linear in mixer.qkv])
    call = call_of(mixer.qkv[0], hidden_states)
    qkv, hidden = BeforeAttention.apply(hidden_states.flatten(0, 1), norm.weight, *weights, bias, norm.epsilon, call)
    if mixer.qk_norms:
        q, k, v = qkv.unflatten(1, (-1, mixer.head_size)).split([w.shape[0] // mixer.head_size for w in weights], 1)
        qkv = torch.cat((_normalize(q, mixer.qk_norms[0]), _normalize(k, mixer.qk_norms[1]), v), 1).flatten(1)
    return qkv, hidden


def _normalize(x: Tensor, norm: RMSNorm) -> Tensor:
    """Rounds where transformers' RMSNorm does."""
    wide = x.float()
    normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + norm.epsilon)
    return (norm.weight * normed.to(x.dtype)).to(x.dtype)


def _check_call(block: LlamaBlock, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    mixer: Any = block.mixer
    linears, recipe = block.linears(), recipe_of(mixer.out)
    if recipe is None or any(recipe_of(linear) is not recipe for linear in linears):
        raise UnsupportedError("its linear layers were not converted together")
    if not all(is_whole(linear.weight) for linear in linears):
        raise UnsupportedError("its weights are split among devices")
    if kwargs.get("output_attentions", mixer.module.config.output_attentions):
        raise UnsupportedError("attention weights are asked for")
    if len(args) != 1 or kwargs.get("position_embeddings") is None or args[0].dim() != 3 or not args[0].numel():
        raise UnsupportedError("it is not called the way that transformers calls it")
    cos, sin = kwargs["position_embeddings"]
    batch, length, _ = args[0].shape
    fits = cos.shape == sin.shape and cos.shape[1:] == (length, mixer.head_size)
    if cos.requires_grad or sin.requires_grad or not fits or (cos.shape[0] != 1 and cos.shape[0] != batch):
        raise UnsupportedError("its RoPE angles are learned, or not one row for each position")

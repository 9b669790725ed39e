"""The forward of a Llama-family block in which norms and SwiGLU end in the casts, and siblings share one product."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from thinbit.kernels.training.operands import GROUP
from thinbit.nn.patch import warn
from thinbit.nn.stock import FAMILIES, alteration, is_converted, stock_class
from thinbit.train.attention import attend
from thinbit.train.functions import AfterAttention, BeforeAttention
from thinbit.train.linear import call_of, is_whole, recipe_of

CLASSES = tuple(f"{family}DecoderLayer" for family in FAMILIES)
LINEARS = (*(f"self_attn.{name}_proj" for name in "qkvo"), *(f"mlp.{name}_proj" for name in ("gate", "up", "down")))
OTHERS = {"self_attn": "Attention", "mlp": "MLP", "input_layernorm": "RMSNorm", "post_attention_layernorm": "RMSNorm"}
MAX_WIDTH = 32768
"""A norm holds its row in registers."""


def is_block(module: nn.Module) -> bool:
    return type(module).__name__ in CLASSES and type(module).__module__.startswith("transformers.")


def linears(block: nn.Module) -> list[Any]:
    return [_part(block, name) for name in LINEARS]


def obstacle(block: Any, base: type[nn.Module]) -> str | None:
    """Why the fused forward, which calls none of the block's parts, could differ from its own."""
    family = base.__name__.removesuffix("DecoderLayer")
    for name in (*OTHERS, *LINEARS, "mlp.act_fn"):
        part = _part(block, name)
        if part is None:
            return f"it has no {name}"
        kind = stock_class(part)
        if name in OTHERS:
            known = kind.__module__ == base.__module__ and kind.__name__ == family + OTHERS[name]
        else:
            known = kind is nn.Linear if name in LINEARS else kind.__name__ in ("SiLU", "SiLUActivation")
        if fault := alteration(part) if known else f"is a {kind.__module__}.{kind.__name__}":
            return f"its {name} {fault}"
    rope = sys.modules[base.__module__].apply_rotary_pos_emb
    if inspect.isfunction(rope) and rope.__module__ != base.__module__:  # the `kernels` package may make it a module
        return "transformers' apply_rotary_pos_emb has been replaced"
    q, k, v, _, gate, up, down = linears(block)
    if not (q.bias is None) == (k.bias is None) == (v.bias is None):
        return "only some of q, k and v have a bias"
    if not (gate.bias is None and up.bias is None and down.bias is None):
        return "its MLP has biases"
    if down.weight.shape[1] % GROUP or down.weight.shape[0] > MAX_WIDTH:
        return f"its intermediate size is no multiple of {GROUP}, or its hidden size is over {MAX_WIDTH}"
    return None


def fused_block(base: Any) -> Callable[..., Tensor]:
    home, is_mistral = sys.modules[base.__module__], base.__name__.startswith("Mistral")
    # Later versions of transformers call `past_key_values` `cache`, and hand it the options, which a paged one needs.
    # In earlier ones, `cache` is itself an option, for the paged attention functions.
    renamed = "cache" in inspect.signature(base.forward).parameters

    def forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        if is_converted(self):
            if not (fault := obstacle(self, base) or _obstacle_in_call(self, args, kwargs)):
                return run(self, *args, **kwargs)
            warn(f"a block runs unfused, and so slower, because {fault}.")
        result: Tensor = base.forward(self, *args, **kwargs)
        return result

    def run(
        self: Any,
        hidden_states: Tensor,
        *,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Any = None,
        past_key_values: Any = None,
        **kwargs: Any,
    ) -> Tensor:
        attention, mlp, norm = self.self_attn, self.mlp, self.post_attention_layernorm
        call, cache = call_of(mlp.down_proj, hidden_states), kwargs.pop("cache", None) if renamed else None
        cache = past_key_values if cache is None else cache
        if is_mistral or hasattr(attention, "sliding_window"):
            kwargs["sliding_window"] = (attention.config if is_mistral else attention).sliding_window
        name = attention.config._attn_implementation
        stock = home.ALL_ATTENTION_FUNCTIONS.get_interface(name, home.eager_attention_forward)
        joined, hidden = _before_attention(self, hidden_states)
        attended = attend(
            attention, stock, joined, position_embeddings, attention_mask, cache, kwargs, cache_takes_options=renamed
        )
        result: Tensor = AfterAttention.apply(
            hidden,
            attended,
            attention.o_proj.weight,
            attention.o_proj.bias,
            norm.weight,
            mlp.gate_proj.weight,
            mlp.up_proj.weight,
            mlp.down_proj.weight,
            norm.variance_epsilon,
            tuple(hidden_states.shape),
            call,
        )
        return result

    return forward


def _before_attention(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """[q | k | v] before RoPE, and the hidden state as a matrix."""
    attention, norm, width = block.self_attn, block.input_layernorm, hidden_states.shape[2]
    q, k, v, size = attention.q_proj, attention.k_proj, attention.v_proj, attention.head_dim
    joined, hidden = BeforeAttention.apply(
        hidden_states.reshape(-1, width),
        norm.weight,
        q.weight,
        k.weight,
        v.weight,
        None if q.bias is None else torch.cat((q.bias, k.bias, v.bias)),
        norm.variance_epsilon,
        call_of(q, hidden_states),
    )
    if hasattr(attention, "q_norm"):
        widths = [q.weight.shape[0], k.weight.shape[0], v.weight.shape[0]]
        queries, keys, values = (part.unflatten(1, (-1, size)) for part in joined.split(widths, 1))
        normed = (attention.q_norm(queries).to(joined.dtype), attention.k_norm(keys).to(joined.dtype))
        joined = torch.cat((*normed, values), 1).flatten(1)
    return joined, hidden


def _obstacle_in_call(block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    layers, angles = linears(block), kwargs.get("position_embeddings")
    recipe = recipe_of(layers[0])
    if recipe is None or any(recipe_of(layer) is not recipe for layer in layers):
        return "its linear layers were not converted together"
    if not all(is_whole(layer.weight) for layer in layers):
        return "its weights are split among devices"
    if kwargs.get("output_attentions", block.self_attn.config.output_attentions):
        return "attention weights are asked for"
    if len(args) != 1 or angles is None or args[0].dim() != 3 or not args[0].numel():
        return "it is not called the way that transformers calls it"
    (cos, sin), (batch, length, _) = angles, args[0].shape
    fits = cos.shape == sin.shape and cos.shape[1:] == (length, block.self_attn.head_dim)
    if cos.requires_grad or sin.requires_grad or not fits or (cos.shape[0] != 1 and cos.shape[0] != batch):
        return "its RoPE angles are learned, or not one row for each position"
    return None


def _part(module: Any, name: str) -> Any:
    for step in name.split("."):
        module = None if module is None else module._modules.get(step)
    return module

"""One decoding step of the Llama family in few operations.

On a CPU, a small model spends as long in transformers' bookkeeping as it does reading 8-bit weights. This step calls
the model's own linear layers, so it runs any plan, and does the rest with a third of the operations.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu
from transformers import DynamicCache

from thinbit.llm.step import next_logits
from thinbit.nn.layers import for_one_row
from thinbit.nn.sites import is_linear

CLASSES = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM")
FIXED_ROPE = ("default", "linear", "llama3", "yarn")


def supports(model: Any, length: int) -> bool:
    """Whether `Stepper` computes what the model's own forward does, for up to `length` tokens."""
    kind, config = type(model), model.config
    if kind.__name__ not in CLASSES or not kind.__module__.startswith("transformers.") or model.training:
        return False
    window = getattr(config, "sliding_window", None)
    if (
        config.hidden_act != "silu"
        or config.rope_parameters["rope_type"] not in FIXED_ROPE
        or (window or length) < length
    ):
        return False
    bypassed = (module for module in model.modules() if not is_linear(module))
    return not any(
        module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module) for module in bypassed
    )


class Stepper:
    """Holds the keys and values of one sequence of up to `length` tokens."""

    def __init__(self, model: Any, prompt: Tensor, length: int) -> None:
        cache: Any = DynamicCache()
        self.logits = next_logits(model, prompt, cache)
        """For the token after the prompt."""
        self.model, self.position = model, prompt.shape[1]
        self.layers: list[tuple[Any, ...]] = []
        for layer, seen in zip(model.model.layers, cache.layers, strict=True):
            _, heads, _, size = seen.keys.shape
            keys, values = seen.keys.new_empty(2, 1, heads, length, size)
            keys[:, :, : self.position], values[:, :, : self.position] = seen.keys, seen.values
            attention, mlp = layer.self_attn, layer.mlp
            projections = (attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj)
            linears = [
                for_one_row(each, keys.dtype) for each in (*projections, mlp.gate_proj, mlp.up_proj, mlp.down_proj)
            ]
            norms = (layer.input_layernorm.weight, layer.post_attention_layernorm.weight)
            self.layers.append((*norms, *linears, keys, values))
        self.heads, self.size = heads, size
        self.cos, self.sin = model.model.rotary_emb(keys, torch.arange(length, device=keys.device)[None])
        self.identity = torch.eye(size, dtype=keys.dtype, device=keys.device)
        self.quarter_turn = torch.cat((-self.identity[:, size // 2 :], self.identity[:, : size // 2]), 1)

    def __call__(self, token: Tensor) -> Tensor:
        """The logits after one more token."""
        body, at = self.model.model, self.position
        self.position += 1
        # A matrix, so that rotating a layer's queries or keys is one operation.
        rotation = self.identity * self.cos[0, at] + self.quarter_turn * self.sin[0, at]
        x = body.embed_tokens(token.view(1))
        width, epsilon, by_head = (x.shape[1],), body.norm.variance_epsilon, (1, self.heads, -1, self.size)
        for first_norm, second_norm, query, key, value, out, gate, up, down, keys, values in self.layers:
            normed = rms_norm(x, width, first_norm, epsilon)
            # The heads that share their keys attend as the rows of one head.
            queries = query(normed).view(by_head) @ rotation
            keys.narrow(2, at, 1).copy_(key(normed).view(by_head) @ rotation)
            values.narrow(2, at, 1).copy_(value(normed).view(by_head))
            mixed = scaled_dot_product_attention(queries, keys.narrow(2, 0, at + 1), values.narrow(2, 0, at + 1))
            x = x + out(mixed.reshape(1, -1))
            normed = rms_norm(x, width, second_norm, epsilon)
            x = x + down(silu(gate(normed)) * up(normed))
        logits: Tensor = self.model.lm_head(rms_norm(x, width, body.norm.weight, epsilon))
        return logits

"""A prompt with images goes through the model's own forward, and thinbit's loop takes over its cache."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thinbit.llm.kv_cache import KVCache
from thinbit.llm.sampling import Request


class Prefilled(NamedTuple):
    """One prompt."""

    logits: Tensor
    layers: list[Any]
    """Of transformers' cache."""
    length: int

    def copy_to(self, cache: KVCache) -> None:
        def last_positions(count: int) -> Tensor:
            return torch.arange(self.length - count, self.length, device=self.logits.device)

        cache.zero_up_to(self.length)
        for index, ring in cache.attention.items():
            layer = self.layers[index]
            kv = torch.cat((layer.keys, layer.values)).permute(2, 0, 1, 3)[-ring.length :]
            ring.write(0, last_positions(len(kv)), kv.to(self.logits.dtype))
        for index, (inputs, state) in cache.delta.items():
            layer, taps = self.layers[index], inputs.shape[1]
            inputs[0, last_positions(taps) % taps] = layer.conv_states[0][0, :, -taps:].T
            state.copy_(layer.recurrent_states[0])


def forget_images(model: Any) -> None:
    """Qwen's vision-language models keep the last prompt's RoPE offset, and add it to the steps of a text prompt."""
    for module in model.modules():
        if vars(module).get("rope_deltas") is not None:
            module.rope_deltas = None


def prefill(model: Any, request: Request) -> tuple[Prefilled, Request]:
    """Also the request with the offset of its later tokens' RoPE, since an image's tokens may share positions."""
    ids = torch.tensor(request.prompts, device=model.device)
    output = model(
        input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=True, logits_to_keep=1, **request.inputs
    )
    cache = output["cache"] if "cache" in output else output["past_key_values"]
    deltas = getattr(model.model, "rope_deltas", None)
    prefilled = Prefilled(output.logits[:, -1].to(model.dtype), cache.layers, ids.shape[1])
    return prefilled, replace(request, rope_offset=0 if deltas is None else int(deltas))

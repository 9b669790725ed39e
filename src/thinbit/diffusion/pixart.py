"""PixArt's fused step."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from thinbit.diffusion.attention import Mask
from thinbit.diffusion.layers import Layers
from thinbit.diffusion.step import Call, Step, Tensors, dtype_of, has_shape
from thinbit.diffusion.stream import Stream, weight_bound_of
from thinbit.kernels.elementwise.diffusion_reference import Bound, Norm
from thinbit.kernels.gemm.kernel import Operand

CONDITIONS = ("resolution", "aspect_ratio")


class Block:
    def __init__(self, block: Any) -> None:
        self.qkv, self.caption_kv = (Layers(*layers) for layers in _siblings(block))
        self.out = Layers(block.attn1.to_out[0])
        self.caption_q, self.caption_out = Layers(block.attn2.to_q), Layers(block.attn2.to_out[0])
        self.up, self.down = Layers(block.ff.net[0].proj), Layers(block.ff.net[2])
        self.epsilons = block.norm1.eps, block.norm2.eps

    def prepare(self, ops: Any, text: Tensor) -> "PreparedBlock":
        keys, values = self.caption_kv(Operand(text))
        bound = Bound(values.abs().amax((1, 2)).float()) if self.caption_out.takes_bounded else None
        amax_bounds = weight_bound_of(ops, [self.qkv], self.out), weight_bound_of(ops, [self.up], self.down)
        return PreparedBlock(keys, values, bound, *amax_bounds)


class PreparedBlock(NamedTuple):
    caption_keys: Tensor
    caption_values: Tensor
    caption_bound: Bound | None
    values_amax_bound: Tensor | None
    up_amax_bound: Tensor | None


class Prepared(NamedTuple):
    positions: Tensor
    tables: Tensor
    blocks: list[PreparedBlock]
    mask: Mask | None


class PixArtStep(Step):
    PROCESSOR = "AttnProcessor2_0"
    UNSUPPORTED = ("cross_attention_kwargs", "attention_mask")

    def __init__(self, model: Any, attention: str) -> None:
        super().__init__(model, attention)
        self.blocks = [Block(block) for block in model.transformer_blocks]
        self.head = Layers(model.proj_out)

    @classmethod
    def config_refusal(cls, model: Any) -> str | None:
        usual = {"activation_fn": "gelu-approximate", "norm_elementwise_affine": False, "attention_type": "default"}
        for name, value in usual.items():
            if model.config[name] != value:
                return f"its {name} is not {value!r}"
        return "it has no cross-attention" if model.config.cross_attention_dim is None else None

    @staticmethod
    def siblings(model: Any) -> Iterator[tuple[nn.Module, ...]]:
        return (layers for block in model.transformer_blocks for layers in _siblings(block))

    @staticmethod
    def read(model: Any, arguments: Mapping[str, Any]) -> Call | None:
        latents, timestep, text = (arguments[name] for name in ("hidden_states", "timestep", "encoder_hidden_states"))
        if not has_shape(latents, None, model.config.in_channels, None, None):
            return None
        mask, batch = arguments["encoder_attention_mask"], len(latents)
        if not (has_shape(timestep, batch) and has_shape(text, batch, None, None)):
            return None
        if not (mask is None or has_shape(mask, *text.shape[:2])) or {latents.dtype, text.dtype} != {dtype_of(model)}:
            return None
        if mask is not None and mask.is_floating_point() and not (mask == mask.round()).all():
            return None
        given = arguments["added_cond_kwargs"] or {}
        conditions = {name: given.get(name) for name in CONDITIONS if model.use_additional_conditions}
        if not all(isinstance(each, Tensor) for each in conditions.values()):
            return None
        per_step: dict[str, Any] = {"latents": latents, "timestep": timestep, **conditions}
        return Call({"text": text} | ({} if mask is None else {"mask": mask}), per_step)

    def prepare(self, model: Any, call: Call) -> Prepared:
        text, mask = call.prompt["text"], call.prompt.get("mask")
        if mask is not None:
            # Attention does not depend on the keys' order, so those that count go first. diffusers takes 10,000 from
            # a masked key's score, which changes nothing if all are masked.
            counted = mask == mask.amax(1, keepdim=True)
            text = text.take_along_dim(counted.byte().argsort(dim=1, descending=True, stable=True)[..., None], 1)
        text = text if model.caption_projection is None else model.caption_projection(text)
        return Prepared(
            _positions(model.pos_embed, call.per_step["latents"]),
            torch.stack([block.scale_shift_table for block in model.transformer_blocks]),
            [block.prepare(self.ops, text) for block in self.blocks],
            None if mask is None else Mask.of(counted.sum(1), text.shape[1], text.dtype),
        )

    def run(self, model: Any, per_step: Tensors, prepared: Prepared) -> Tensor:
        latents, size, patch_conv = per_step["latents"], model.config.patch_size, model.pos_embed.proj
        patches = latents.unfold(2, size, size).unfold(3, size, size).permute(0, 2, 3, 1, 4, 5)
        batch, height, width = patches.shape[:3]
        x = linear(patches.reshape(batch, height * width, -1), patch_conv.weight.flatten(1), patch_conv.bias)
        x += prepared.positions
        conditions = {name: per_step.get(name) for name in CONDITIONS}
        time, embedded = model.adaln_single(per_step["timestep"], conditions, batch_size=batch, hidden_dtype=x.dtype)

        stream = Stream(x, self.ops, 2 * len(self.blocks))
        modulations = prepared.tables[:, None] + time.reshape(batch, 6, -1)
        for block, modulation, own in zip(self.blocks, modulations, prepared.blocks, strict=True):
            shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = modulation.unbind(1)
            normed, bound = stream.read(Norm(shift, scale, block.epsilons[0]), block.qkv, weights=own.values_amax_bound)
            q, k, v = block.qkv(normed)
            stream.add(block.out, stream.operand(block.out, bound, self.attention(q, k, v, self.heads)), gate)
            (q,) = block.caption_q(stream.read(None, block.caption_q)[0])
            heads = self.attention(q, own.caption_keys, own.caption_values, self.heads, prepared.mask)
            stream.add(block.caption_out, stream.operand(block.caption_out, own.caption_bound, heads))
            norm = Norm(mlp_shift, mlp_scale, block.epsilons[1])
            stream.feed_forward(norm, block.up, block.down, own.up_amax_bound, mlp_gate)

        shift, scale = (model.scale_shift_table + embedded[:, None]).unbind(1)
        (y,) = self.head(stream.read(Norm(shift, scale, model.norm_out.eps), self.head)[0])
        y = y.reshape(batch, height, width, size, size, -1).permute(0, 5, 1, 3, 2, 4)
        return y.reshape(batch, -1, height * size, width * size)


def _siblings(block: Any) -> list[tuple[nn.Module, ...]]:
    return [(block.attn1.to_q, block.attn1.to_k, block.attn1.to_v), (block.attn2.to_k, block.attn2.to_v)]


def _positions(embed: Any, latents: Tensor) -> Tensor:
    from diffusers.models.embeddings import get_2d_sincos_pos_embed

    positions: Tensor = embed.pos_embed
    grid = (latents.shape[2] // embed.patch_size, latents.shape[3] // embed.patch_size)
    if grid != (embed.height, embed.width):
        options = {"base_size": embed.base_size, "interpolation_scale": embed.interpolation_scale}
        options |= {"device": latents.device, "output_type": "pt"}
        positions = get_2d_sincos_pos_embed(positions.shape[-1], grid, **options).float()
    return positions

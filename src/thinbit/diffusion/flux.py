"""FLUX.1's fused step. The text's tokens and the image's lie in one tensor throughout, the text's first."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from thinbit.diffusion.layers import Layers
from thinbit.diffusion.step import Call, Step, Tensors, dtype_of, has_shape
from thinbit.kernels.denoising.plain import Change, Norm, Operand

TIME_SCALE = 1000


class Side:
    """The text's or the image's half of a double block."""

    def __init__(self, block: Any, *, text: bool) -> None:
        attn, first, ff = block.attn, *((block.norm1_context, block.ff_context) if text else (block.norm1, block.ff))
        self.modulation, self.qkv = Layers(first.linear), Layers(*_qkv(attn, text=text))
        self.out = Layers(attn.to_add_out if text else attn.to_out[0])
        self.up, self.down = Layers(ff.net[0].proj), Layers(ff.net[2])
        self.head_norms = (attn.norm_added_q, attn.norm_added_k) if text else (attn.norm_q, attn.norm_k)
        self.epsilons = first.norm.eps, (block.norm2_context if text else block.norm2).eps


class Single:
    def __init__(self, block: Any) -> None:
        self.modulation, self.epsilon = Layers(block.norm.linear), block.norm.norm.eps
        self.up, self.down = Layers(*_qkv(block.attn), block.proj_mlp), Layers(block.proj_out)
        self.head_norms = block.attn.norm_q, block.attn.norm_k


class Prepared(NamedTuple):
    text: Tensor
    cos: Tensor
    sin: Tensor


class FluxStep(Step):
    PROCESSOR = "FluxAttnProcessor"
    UNSUPPORTED = ("joint_attention_kwargs", "controlnet_block_samples", "controlnet_single_block_samples")

    def __init__(self, model: Any, attention: str) -> None:
        super().__init__(model, attention)
        self.doubles = [(Side(block, text=True), Side(block, text=False)) for block in model.transformer_blocks]
        self.singles, self.head = [Single(block) for block in model.single_transformer_blocks], Layers(model.proj_out)

    @classmethod
    def kernel_refusal(cls, model: Any) -> str | None:
        head = model.config.attention_head_dim
        return super().kernel_refusal(model) or (
            None if head.bit_count() == 1 else "need a head size that is a power of 2"
        )

    @staticmethod
    def siblings(model: Any) -> Iterator[tuple[nn.Module, ...]]:
        yield from (_qkv(block.attn, text=text) for block in model.transformer_blocks for text in (True, False))
        yield from ((*_qkv(block.attn), block.proj_mlp) for block in model.single_transformer_blocks)

    @staticmethod
    def read(model: Any, arguments: Mapping[str, Any]) -> Call | None:
        latents, text = arguments["hidden_states"], arguments["encoder_hidden_states"]
        if not (has_shape(latents, None, None, None) and has_shape(text, len(latents), None, None)):
            return None
        batch, axes = len(latents), len(model.config.axes_dims_rope)
        prompt = {"text": text, "txt_ids": arguments["txt_ids"], "img_ids": arguments["img_ids"]}
        times = {"timestep": arguments["timestep"]}
        times |= {} if arguments["guidance"] is None else {"guidance": arguments["guidance"]}
        pooled = arguments["pooled_projections"]
        usual = (
            has_shape(prompt["txt_ids"], text.shape[1], axes)
            and has_shape(prompt["img_ids"], latents.shape[1], axes)
            and all(has_shape(each, batch) or has_shape(each, 1) for each in times.values())
            and has_shape(pooled, batch, None)
            and {latents.dtype, text.dtype, pooled.dtype} == {dtype_of(model)}
            and sum(model.config.axes_dims_rope) == model.config.attention_head_dim
        )
        return Call(prompt, {"latents": latents, "pooled": pooled, **times}) if usual else None

    def prepare(self, model: Any, call: Call) -> Prepared:
        ids = torch.cat((call.prompt["txt_ids"], call.prompt["img_ids"]))
        return Prepared(model.context_embedder(call.prompt["text"]), *model.pos_embed(ids))

    def run(self, model: Any, moving: Tensors, prepared: Prepared) -> Tensor:
        x = torch.cat((prepared.text, model.x_embedder(moving["latents"])), 1)
        times = [moving[name].to(x.dtype) * TIME_SCALE for name in ("timestep", "guidance") if name in moving]
        time = Operand(silu(model.time_text_embed(*times, moving["pooled"])))
        spans = text, image = slice(prepared.text.shape[1]), slice(prepared.text.shape[1], None)

        changes: Sequence[Change | None] = (None, None)
        for sides in self.doubles:
            changes = self._double(sides, spans, x, changes, time, prepared)
        for span, change in zip((text, image), changes, strict=True):
            self.rows.modulate(x[:, span], change, None, None)

        change = None
        for block in self.singles:
            shift, scale, gate = block.modulation(time)[0].chunk(3, 1)
            q, k, v, up = self.normed(block.up, x, change, Norm(shift, scale, block.epsilon))
            self._rotate(block.head_norms, (q, k, v), None, prepared, slice(None))
            change = Change(self.activated(block.down, self.attention(q, k, v, self.heads), up), gate)

        scale, shift = model.norm_out.linear(time.values).chunk(2, 1)
        change = Change(change.values[:, image], change.gate) if change else None
        return self.normed(self.head, x[:, image], change, Norm(shift, scale, model.norm_out.norm.eps))[0]

    def _double(
        self,
        sides: Sequence[Side],
        spans: Sequence[slice],
        x: Tensor,
        changes: Sequence[Change | None],
        time: Operand,
        prepared: Prepared,
    ) -> list[Change]:
        modulations = [side.modulation(time)[0].chunk(6, 1) for side in sides]
        q, k, v = x.new_empty((3, *x.shape))
        for side, span, change, (shift, scale, *_) in zip(sides, spans, changes, modulations, strict=True):
            own = self.normed(side.qkv, x[:, span], change, Norm(shift, scale, side.epsilons[0]))
            self._rotate(side.head_norms, own, [each[:, span] for each in (q, k, v)], prepared, span)
        attended, results = self.attention(q, k, v, self.heads), []
        for side, span, (*_, gate, shift, scale, mlp_gate) in zip(sides, spans, modulations, strict=True):
            change = Change(self.activated(side.out, attended[:, span]), gate)
            (up,) = self.normed(side.up, x[:, span], change, Norm(shift, scale, side.epsilons[1]))
            results.append(Change(self.activated(side.down, gated=up), mlp_gate))
        return results

    def _rotate(
        self, norms: Sequence[Any], qkv: Sequence[Tensor], out: Sequence[Tensor] | None, prepared: Prepared, span: slice
    ) -> None:
        gains = [norm.weight for norm in norms]
        self.rows.rotate_heads(qkv, out, gains, prepared.cos[span], prepared.sin[span], norms[0].eps)


def _qkv(attn: Any, *, text: bool = False) -> tuple[nn.Module, ...]:
    return (attn.add_q_proj, attn.add_k_proj, attn.add_v_proj) if text else (attn.to_q, attn.to_k, attn.to_v)

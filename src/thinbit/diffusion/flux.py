"""FLUX.1's fused step. The text's tokens and the image's lie in one tensor throughout, the text's first."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from thinbit.diffusion.layers import Layers
from thinbit.diffusion.step import Call, Step, Tensors, dtype_of, has_shape
from thinbit.diffusion.stream import Stream, weight_bound_of
from thinbit.kernels.elementwise.diffusion_reference import Norm
from thinbit.kernels.gemm.kernel import Operand

TIME_SCALE = 1000


class Side:
    """The text's or the image's half of a double block."""

    def __init__(self, block: Any, *, text: bool) -> None:
        attn = block.attn
        first, ff = (block.norm1_context, block.ff_context) if text else (block.norm1, block.ff)
        self.modulation, self.qkv = Layers(first.linear), Layers(*_qkv(attn, text=text))
        self.out = Layers(attn.to_add_out if text else attn.to_out[0])
        self.up, self.down = Layers(ff.net[0].proj), Layers(ff.net[2])
        self.head_norms = (attn.norm_added_q, attn.norm_added_k) if text else (attn.norm_q, attn.norm_k)
        self.epsilons = first.norm.eps, (block.norm2_context if text else block.norm2).eps


class Single:
    """A single-stream block."""

    def __init__(self, block: Any) -> None:
        self.modulation, self.epsilon = Layers(block.norm.linear), block.norm.norm.eps
        self.qkv, self.up, self.down = Layers(*_qkv(block.attn)), Layers(block.proj_mlp), Layers(block.proj_out)
        self.head_norms = block.attn.norm_q, block.attn.norm_k


class Prepared(NamedTuple):
    text: Tensor
    cos: Tensor
    sin: Tensor
    amax_bounds: dict[Side | Single, Tensor | None]
    """What bounds the amax of each feed-forward's activations, from its weights."""


class FluxStep(Step):
    PROCESSOR = "FluxAttnProcessor"
    UNSUPPORTED = ("joint_attention_kwargs", "controlnet_block_samples", "controlnet_single_block_samples")

    def __init__(self, model: Any, attention: str) -> None:
        super().__init__(model, attention)
        self.doubles = [(Side(block, text=True), Side(block, text=False)) for block in model.transformer_blocks]
        self.singles = [Single(block) for block in model.single_transformer_blocks]
        self.head = Layers(model.proj_out)

    @classmethod
    def kernel_refusal(cls, model: Any) -> str | None:
        if refusal := super().kernel_refusal(model):
            return refusal
        return None if model.config.attention_head_dim.bit_count() == 1 else "need a head size that is a power of 2"

    @staticmethod
    def siblings(model: Any) -> Iterator[tuple[nn.Module, ...]]:
        yield from (_qkv(block.attn, text=text) for block in model.transformer_blocks for text in (True, False))
        yield from (_qkv(block.attn) for block in model.single_transformer_blocks)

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
        cos, sin = model.pos_embed(ids)
        amax_bounds: dict[Side | Single, Tensor | None] = {
            **{side: weight_bound_of(self.ops, [side.up], side.down) for sides in self.doubles for side in sides},
            **{block: weight_bound_of(self.ops, [block.qkv, block.up], block.down) for block in self.singles},
        }
        return Prepared(model.context_embedder(call.prompt["text"]), cos, sin, amax_bounds)

    def run(self, model: Any, per_step: Tensors, prepared: Prepared) -> Tensor:
        x = torch.cat((prepared.text, model.x_embedder(per_step["latents"])), 1)
        times = [per_step[name].to(x.dtype) * TIME_SCALE for name in ("timestep", "guidance") if name in per_step]
        time = Operand(silu(model.time_text_embed(*times, per_step["pooled"])))
        spans = slice(prepared.text.shape[1]), slice(prepared.text.shape[1], None)

        streams = [Stream(x[:, span], self.ops, len(self.doubles)) for span in spans]
        for sides in self.doubles:
            self._double(sides, spans, streams, x, time, prepared)
        for stream in streams:
            stream.settle()

        stream = Stream(x, self.ops, len(self.singles))
        for block in self.singles:
            shift, scale, gate = block.modulation(time)[0].chunk(3, 1)
            norm = Norm(shift, scale, block.epsilon)
            normed, bound = stream.read(norm, block.qkv, block.up, weights=prepared.amax_bounds[block])
            q, k, v = block.qkv(normed)
            self._rotate(block.head_norms, (q, k, v), None, prepared, slice(None))
            heads = self.attention(q, k, v, self.heads)
            stream.add(block.down, stream.operand(block.down, bound, heads, (block.up, normed)), gate)
        stream.settle()

        scale, shift = model.norm_out.linear(time.values).chunk(2, 1)
        return self.head(streams[1].read(Norm(shift, scale, model.norm_out.norm.eps), self.head)[0])[0]

    def _double(
        self,
        sides: Sequence[Side],
        spans: Sequence[slice],
        streams: Sequence[Stream],
        x: Tensor,
        time: Operand,
        prepared: Prepared,
    ) -> None:
        modulations = [side.modulation(time)[0].chunk(6, 1) for side in sides]
        halves = list(zip(sides, spans, streams, modulations, strict=True))
        q, k, v = x.new_empty((3, *x.shape))
        for side, span, stream, (shift, scale, *_) in halves:
            own = side.qkv(stream.read(Norm(shift, scale, side.epsilons[0]), side.qkv)[0])
            self._rotate(side.head_norms, own, [each[:, span] for each in (q, k, v)], prepared, span)
        attended = self.attention(q, k, v, self.heads).attend()
        for side, span, stream, (*_, gate, shift, scale, mlp_gate) in halves:
            stream.add(side.out, self.ops.activate(attended[:, span], None, side.out.input_spec), gate)
            norm = Norm(shift, scale, side.epsilons[1])
            stream.feed_forward(norm, side.up, side.down, prepared.amax_bounds[side], mlp_gate)

    def _rotate(
        self, norms: Sequence[Any], qkv: Sequence[Tensor], out: Sequence[Tensor] | None, prepared: Prepared, span: slice
    ) -> None:
        norm_weights = [norm.weight for norm in norms]
        self.ops.qk_norm_rope(qkv, out, norm_weights, prepared.cos[span], prepared.sin[span], norms[0].eps)


def _qkv(attn: Any, *, text: bool = False) -> tuple[nn.Module, ...]:
    return (attn.add_q_proj, attn.add_k_proj, attn.add_v_proj) if text else (attn.to_q, attn.to_k, attn.to_v)

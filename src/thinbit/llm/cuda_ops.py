"""The operations of a forward pass on thinbit's CUDA kernels, for a decoding step and for prefill."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from thinbit.kernels.attention import decoder as kernels
from thinbit.kernels.attention import delta_rule
from thinbit.kernels.attention.decoder import DecodeAttention, Heads, LayerCache
from thinbit.kernels.elementwise.decoder import activate, add_norm
from thinbit.llm import fused_experts, fused_layers
from thinbit.llm.batch import Slots
from thinbit.llm.forward import Residual
from thinbit.llm.fused_layers import Layers, Normed, ReadingOrder
from thinbit.llm.kv_cache import KVCache
from thinbit.llm.reused_backend import RopeTables
from thinbit.models.decoder import QKV, Attention, DeltaNet, DenseFFN, RMSNorm


def heads_of(attention: Attention, dtype: torch.dtype, *, fp8_cache: bool) -> Heads:
    return Heads(
        count=attention.heads,
        kv_count=attention.kv_heads,
        size=attention.head_size,
        rotary_size=attention.rotary_size,
        scale=attention.scale,
        dtype=dtype,
        fp8_cache=fp8_cache,
        qk_norm=bool(attention.qk_norms),
        norms_span_heads=attention.norms_span_heads,
        norm_offset=attention.qk_norms[0].offset if attention.qk_norms else 0.0,
        normed_values=attention.normed_values,
        gated=attention.gated,
        soft_cap=attention.soft_cap or 0.0,
        sinks=attention.sinks is not None,
        query_growth=attention.query_growth,
    )


class CudaOps:
    activate = staticmethod(activate)
    add = staticmethod(fused_layers.add)
    scale = staticmethod(Tensor.mul_)

    def __init__(self, cache: KVCache, rope: RopeTables, like: Tensor, positions: Tensor) -> None:
        self.cache, self.rope, self.like, self.positions = cache, rope, like, positions

    def embed(self, table: nn.Module, tokens: Tensor) -> Tensor:
        return fused_layers.embed(table, tokens, self.like)

    def norm(self, hidden: Tensor, norm: RMSNorm) -> Tensor:
        return add_norm(hidden, None, norm)

    def attention_layer(self, index: int, attention: Attention) -> tuple[Heads, LayerCache]:
        items, scales = self.cache.attention[index]
        norms = [norm.weight for norm in attention.qk_norms]
        epsilon = attention.qk_norms[0].epsilon if norms else 0.0
        layer = kernels.layer_cache(items, scales, norms, self.rope.get(attention.rope_type), epsilon)
        return heads_of(attention, self.like.dtype, fp8_cache=self.cache.fp8), layer

    def delta_layer(self, index: int, net: DeltaNet) -> tuple[delta_rule.Sizes, delta_rule.Layer]:
        sizes = delta_rule.Sizes(net.key_heads, net.value_heads, net.key_size, net.value_size, net.convolution.shape[2])
        weights = (net.convolution, net.log_rate, net.rate_bias, net.norm.weight)
        return sizes, delta_rule.Layer(*self.cache.delta[index], *weights, net.norm.epsilon)


class FusedOps(CudaOps):
    """Through GEMMs with fused epilogues.

    The mixers read the positions and the cache early. That is safe, as no kernel after the embedding starts before the
    last step has ended.
    """

    add_experts = staticmethod(fused_experts.add_in_step)

    def __init__(self, cache: KVCache, rope: RopeTables, like: Tensor, positions: Tensor, order: ReadingOrder) -> None:
        super().__init__(cache, rope, like, positions)
        self.order = order

    def project(self, layers: Layers, x: Normed) -> Tensor:
        return fused_layers.project(layers, x, then=self.order.after(layers))

    def add_linear(self, layer: nn.Linear, x: Tensor, to: Residual) -> Normed:
        return fused_layers.add_linear(layer, x, to, then=self.order.after((layer,)))

    def gate_up(self, ffn: DenseFFN, x: Normed) -> Tensor:
        return fused_layers.gate_up(ffn.gate_up, ffn.activation, x, then=self.order.after(ffn.gate_up))


class DecodeOps(FusedOps):
    """One token a slot."""

    def __init__(
        self,
        cache: KVCache,
        rope: RopeTables,
        like: Tensor,
        positions: Tensor,
        order: ReadingOrder,
        attention: Callable[[Heads], DecodeAttention],
    ) -> None:
        super().__init__(cache, rope, like, positions, order)
        self.attention = attention

    def attend(self, index: int, attention: Attention, qkv: QKV) -> Tensor:
        heads, layer = self.attention_layer(index, attention)
        return self.attention(heads)(layer, qkv, self.positions, attention.sinks)

    def delta_rule(self, index: int, net: DeltaNet, projected: Tensor) -> Tensor:
        return delta_rule.step(*self.delta_layer(index, net), projected, self.positions)


class PrefillOps(CudaOps):
    """Any number of tokens a slot, through the layers' own GEMM kernels."""

    project = staticmethod(fused_layers.side_by_side)
    add_experts = staticmethod(fused_experts.add_grouped)

    def __init__(self, cache: KVCache, rope: RopeTables, like: Tensor, positions: Tensor, slots: Slots) -> None:
        super().__init__(cache, rope, like, positions)
        self.slots = slots
        self.earlier: dict[int, list[Tensor]] = {}
        """For a block whose keys and values later ones take: what its cache held of each span before this pass."""

    def gate_up(self, ffn: DenseFFN, x: Tensor) -> Tensor:
        return fused_layers.gate_up_apart(ffn.gate_up, ffn.activation, x)

    def add_linear(self, layer: nn.Linear, x: Tensor, to: Residual) -> Tensor:
        return fused_layers.add(layer(x).contiguous(), to)

    def attend(self, index: int, attention: Attention, qkv: QKV) -> Tensor:
        slots, (heads, layer) = self.slots, self.attention_layer(index, attention)
        earlier = self._earlier(index) if any(span.start for span in slots.spans) else None
        rotated = kernels.rope_and_cache(heads, layer, qkv, slots.of_tokens, self.positions)
        queries, kv = rotated[:, : heads.count], rotated[:, heads.count :].unflatten(1, (2, -1))
        if earlier is None:
            mixed = kernels.attend(heads, queries, kv, slots.bounds, attention.window, attention.sinks)
        else:
            outputs = [
                kernels.attend(
                    heads, queries[own], torch.cat((before, kv[own])), None, attention.window, attention.sinks
                )
                for (_, own), before in zip(slots.rows(), earlier, strict=True)
            ]
            mixed = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return (mixed if qkv.gates is None else mixed.mul_(qkv.gates.sigmoid())).flatten(1)

    def _earlier(self, index: int) -> list[Tensor]:
        """It is read before the pass writes to the ring."""
        if index in self.earlier:
            return self.earlier[index]
        layer = self.cache.attention[index]
        found = [layer.before(span.start, self.like.dtype, span.slot, span.end) for span in self.slots.spans]
        if index in self.cache.shared:
            self.earlier[index] = found
        return found

    def delta_rule(self, index: int, net: DeltaNet, projected: Tensor) -> Tensor:
        from thinbit.kernels.attention.delta_rule_chunked import prefill

        return prefill(
            *self.delta_layer(index, net), projected, self.slots.bounds, self.slots.of_tokens, self.positions
        )

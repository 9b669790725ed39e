"""The operations of a forward pass on thinbit's CPU kernels. Each adds to a program, and activations are float32."""

from typing import Any

import torch
from torch import Tensor, nn

from thinbit.kernels.attention import cpu as mixers
from thinbit.kernels.elementwise import cpu as elementwise
from thinbit.kernels.elementwise.activation import Activation
from thinbit.kernels.elementwise.cpu import norm_fields
from thinbit.kernels.gemm.cpu import launch
from thinbit.kernels.jit.program import Program, array
from thinbit.llm import cpu_layers
from thinbit.llm.batch import Slots
from thinbit.llm.forward import Residual, Routed
from thinbit.llm.kv_cache import KVCache
from thinbit.llm.reused_backend import RopeTables
from thinbit.models.decoder import QKV, Attention, DeltaNet, DenseFFN, Experts, Layers, RMSNorm


class CpuOps:
    """For a decoding step, `slots` has no spans. A prefill is split at every residual, so that Ctrl-C gets through."""

    def __init__(
        self, program: Program, cache: KVCache, rope: RopeTables, dtype: torch.dtype, positions: Tensor, slots: Slots
    ) -> None:
        self.program, self.cache, self.rope, self.dtype = program, cache, rope, dtype
        self.positions, self.slots, self.splits = positions, slots, bool(slots.spans)

    def embed(self, table: nn.Module, tokens: Tensor) -> Tensor:
        return cpu_layers.embed(self.program, table, tokens)

    def norm(self, hidden: Tensor, norm: RMSNorm) -> Tensor:
        return elementwise.add_norm(self.program, hidden, None, norm)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return elementwise.copy(self.program, x, x, factor)

    def project(self, layers: Layers, x: Tensor) -> Tensor:
        return cpu_layers.project(self.program, layers, x, self.dtype)

    def activate(self, activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
        return elementwise.activate(self.program, activation, gate, up)

    def gate_up(self, ffn: DenseFFN, x: Tensor) -> Tensor:
        return self.activate(ffn.activation, *self.project(ffn.gate_up, x).chunk(2, 1))

    def add(self, y: Tensor, to: Residual) -> Tensor:
        x = elementwise.add_norm(self.program, to.hidden, y, to.next_norm, to.post_norm, to.factor, to.scale)
        if self.splits:
            self.program.split()
        return x

    def add_linear(self, layer: nn.Linear, x: Tensor, to: Residual) -> Tensor:
        return self.add(self.project((layer,), x), to)

    def add_experts(self, experts: Experts, x: Tensor, routed: Routed, to: Residual) -> Tensor:
        program, activation = self.program, experts.activation
        ids, weights = launch.route(
            program,
            routed.logits,
            experts.top_k,
            experts.logit_factor,
            experts.expert_scales,
            normalized=experts.normalized,
        )
        order = launch.sort_rows(program, ids, experts.router.out_features)
        gate_up = cpu_layers.grouped(program, experts.gate_up, experts.gate_up_bias, x, ids, order)
        inner = self.activate(activation, *activation.split(gate_up))
        outputs = cpu_layers.grouped(program, experts.down, experts.down_bias, inner, ids, order)
        return self.add(launch.mix(program, outputs, weights, routed.shared, routed.shared_logit), to)

    def attend(self, index: int, attention: Attention, qkv: QKV) -> Tensor:
        program, slots, cache = self.program, self.slots, mixers.Cache(*self.cache.attention[index])
        queries, y = self.rotate(cache, attention, qkv, slots.of_tokens), program.empty(*qkv.queries.shape)
        kernel = mixers.Attention(cache, attention.heads, attention.window, attention.soft_cap, attention.sinks)
        if not slots.spans:
            kernel.step(program, queries, qkv.gates, self.positions, y)
        for span, own in slots.rows():
            gates = None if qkv.gates is None else qkv.gates[own]
            kernel.prompt(program, queries[own], gates, self.positions[own], y[own], span.slot, joins=own.start > 0)
        return y.flatten(1)

    def rotate(self, cache: mixers.Cache, attention: Attention, qkv: QKV, slots: Tensor) -> Tensor:
        cosines, sines = self.rope[attention.rope_type] if attention.rotary_size else (None, None)
        query_norm, key_norm = map(norm_fields, attention.qk_norms or (None, None))
        return mixers.rope_and_cache(
            self.program,
            cache,
            qkv.queries,
            (qkv.keys, qkv.values) if attention.kv_source is None else (None, None),
            query_norm=query_norm,
            key_norm=key_norm,
            cosines=cosines,
            sines=sines,
            positions=self.positions,
            slots=slots,
            rotary_size=attention.rotary_size,
            norms_span_heads=attention.norms_span_heads,
            normed_values=attention.normed_values,
            scale=attention.scale,
            growth=attention.query_growth[0],
            growth_period=attention.query_growth[1],
        )

    def delta_rule(self, index: int, net: DeltaNet, projected: Tensor) -> Tensor:
        layer, slots = self.cache.delta[index], self.slots
        y = self.program.empty(len(projected), net.value_heads * net.value_size)
        fields: dict[str, Any] = {"projected": array(projected), "earlier": array(layer.inputs), "y": array(y)}
        fields |= {"log_rate": array(net.log_rate), "rate_bias": array(net.rate_bias), "norm": norm_fields(net.norm)}
        fields |= {"positions": self.positions, "slots": slots.of_tokens, "bounds": slots.bounds, "tokens": len(y)}
        fields |= {name: getattr(net, name) for name in ("key_heads", "value_heads", "key_size", "value_size")}
        mixers.delta_rule(self.program, len(slots.bounds) - 1, net.convolution, state=layer.state, **fields)
        return y

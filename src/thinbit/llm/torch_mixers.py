"""Attention and DeltaNet over the cache, in torch's operators."""

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu, softplus

from thinbit.kernels.attention import delta_rule_reference as delta_rule
from thinbit.llm.batch import Slots, Span
from thinbit.llm.kv_cache import DeltaState, KVCache
from thinbit.models.decoder import QKV, Attention, DeltaNet, RMSNorm


def apply_norm(x: Tensor, norm: RMSNorm) -> Tensor:
    if not norm.offset:
        return rms_norm(x, norm.weight.shape, norm.weight, norm.epsilon)
    return rms_norm(x.float(), norm.weight.shape, norm.weight.float() + norm.offset, norm.epsilon).to(x.dtype)


class TorchMixers:
    """For one pass."""

    def __init__(self, cache: KVCache, rope: dict[str | None, Tensor], positions: Tensor, slots: Slots | None) -> None:
        self.cache, self.positions, self.slots = cache, positions, slots
        self.rope = {kind: table[:, positions, None] for kind, table in rope.items()}
        self.rows = torch.arange(len(positions), device=positions.device)
        # A CUDA graph's shapes cannot grow with the sequences.
        self.end = cache.length if positions.is_cuda else int(positions.max()) + 1
        cache.zero_up_to(self.end)
        self.step_masks: dict[int, Tensor | None] = {}
        self.seen: dict[tuple[int, int], Tensor] = {}
        """By block and slot, the keys and values that a span attends to. A later block may share them."""

    def attend(self, index: int, attention: Attention, qkv: QKV) -> Tensor:
        queries, kv = self.rotated(attention, qkv)
        layer = self.cache.attention[index]
        if self.slots is None:
            layer.write(self.rows, self.positions, kv)
            end = min(self.end, layer.length)
            keys, values = layer.read(end, kv.dtype)
            mixed = _softmax_attention(attention, queries[:, :, None], keys, values, self._step_mask(end))[:, :, 0]
        else:
            spans = zip(self.slots.split(queries), self.slots.split(kv), strict=True)
            mixed = torch.cat([self._attend_span(index, attention, span, q, new) for (span, q), (_, new) in spans])
        return (mixed if qkv.gates is None else mixed * qkv.gates.sigmoid()).flatten(1)

    def rotated(self, attention: Attention, qkv: QKV) -> tuple[Tensor, Tensor]:
        """The queries, and [token, keys or values, head, head size]."""
        queries, keys, values = qkv[:3]
        if attention.qk_norms:
            pairs = zip((queries, keys), attention.qk_norms, strict=True)
            queries, keys = (apply_norm(x.reshape(len(x), -1, len(n.weight)), n).view(x.shape) for x, n in pairs)
        if attention.normed_values:
            values = rms_norm(values, values.shape[2:], None, attention.qk_norms[0].epsilon)
        heads = torch.cat((queries, keys, values), 1)
        if size := attention.rotary_size:
            cos, sin = self.rope[attention.rope_type]
            low, high = heads[:, : -attention.kv_heads, :size].chunk(2, 2)
            from_low = low * sin
            low.mul_(cos).addcmul_(high, sin, value=-1)
            high.mul_(cos).add_(from_low)
        queries, (beta, period) = heads[:, : attention.heads], attention.query_growth
        if beta:
            queries *= 1 + beta * (self.positions // period).log1p()[:, None, None]
        return queries, heads[:, attention.heads :].unflatten(1, (2, -1))

    def _attend_span(self, index: int, attention: Attention, span: Span, queries: Tensor, new: Tensor) -> Tensor:
        layer, device = self.cache.attention[index], queries.device
        positions = torch.arange(span.start, span.end, device=device)
        if attention.kv_source is None:
            self.seen = {key: kv for key, kv in self.seen.items() if key[0] in self.cache.shared}
            self.seen[index, span.slot] = torch.cat((layer.before(span.start, new.dtype, span.slot), new))
            layer.write(span.slot, positions[-layer.length :], new[-layer.length :])
        return attend_to(attention, queries, self.seen[index, span.slot])

    def _step_mask(self, end: int) -> Tensor | None:
        """A ring that has wrapped holds just the window."""
        if end not in self.step_masks:
            mask = (torch.arange(end, device=self.positions.device) <= self.positions[:, None])[:, None, None]
            self.step_masks[end] = None if mask.is_cpu and mask.all() else mask
        return self.step_masks[end]

    def delta_rule(self, index: int, net: DeltaNet, projected: Tensor) -> Tensor:
        layer, heads = self.cache.delta[index], net.value_heads
        inputs, z, b, a = projected.split_with_sizes([len(net.convolution), heads * net.value_size, heads, heads], 1)
        sizes = [net.key_heads * net.key_size] * 2 + [heads * net.value_size]
        queries, keys, values = silu(self._convolve(layer, net, inputs)).split_with_sizes(sizes, 1)
        queries, keys = (_unit_heads(each, net) for each in (queries, keys))
        log_decay = -net.log_rate.float().exp() * softplus(a.float() + net.rate_bias)
        values = values.view(len(values), heads, -1)
        tokens = delta_rule.Tokens(queries * net.key_size**-0.5, keys, values, log_decay, b.float().sigmoid())
        if self.slots is None:
            mixed = delta_rule.step(layer.state, tokens)
        else:
            outputs = []
            for parts in zip(*map(self.slots.split, tokens), strict=True):
                span = parts[0][0]
                state = layer.state[span.slot] if span.start else layer.state[span.slot].zero_()
                outputs.append(delta_rule.chunked(state, delta_rule.Tokens(*(part for _, part in parts))))
            mixed = torch.cat(outputs)
        return apply_norm(mixed.to(z.dtype), net.norm).flatten(1) * silu(z)

    def _convolve(self, layer: DeltaState, net: DeltaNet, inputs: Tensor) -> Tensor:
        taps = net.convolution[:, 0].T.float()
        count, positions = len(taps), self.positions
        slots = self.rows if self.slots is None else self.slots.of_tokens
        total = inputs * taps[-1]
        for back in range(1, count):
            in_pass = (slots.roll(back) == slots) & (self.rows >= back)
            earlier = inputs.roll(back, 0).where(in_pass[:, None], layer.inputs[slots, (positions - back) % count])
            total += earlier.where(positions[:, None] >= back, 0) * taps[-1 - back]
        if self.slots is None:
            layer.inputs[slots, positions % count] = inputs
        else:
            for (span, own), (_, places) in zip(*map(self.slots.split, (inputs, positions % count)), strict=True):
                layer.inputs[span.slot, places[-count:]] = own[-count:]
        return total


def attend_to(attention: Attention, queries: Tensor, kv: Tensor) -> Tensor:
    """`kv` is [token, keys or values, head, head size], and the queries are those of its last tokens."""
    keys, values = kv.permute(1, 2, 0, 3)[:, None]
    places = torch.arange(len(kv), device=kv.device)
    distances = places[-len(queries) :, None] - places
    mask = (distances >= 0) & (distances < (attention.window or len(kv)))
    return _softmax_attention(attention, queries.transpose(0, 1)[None], keys, values, mask)[0].transpose(0, 1)


def _unit_heads(x: Tensor, net: DeltaNet) -> Tensor:
    """Scaled to length 1, and repeated for each value head."""
    x = x.view(len(x), net.key_heads, 1, -1)
    x = x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    return x.expand(-1, -1, net.value_heads // net.key_heads, -1).flatten(1, 2)


def _softmax_attention(
    attention: Attention, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None
) -> Tensor:
    """Operands are [sequence, head, token, head size]."""
    shape, plain = queries.shape, attention.soft_cap is None and attention.sinks is None
    if plain and shape[2] > 1:
        return scaled_dot_product_attention(queries, keys, values, mask, scale=attention.scale, enable_gqa=True)
    grouped = queries.reshape(len(keys), attention.kv_heads, -1, shape[3])  # heads that share keys are rows of one
    if plain:
        return scaled_dot_product_attention(grouped, keys, values, mask, scale=attention.scale).reshape(shape)
    scores = (grouped @ keys.mT).view(*shape[:3], -1).float() * attention.scale
    if attention.soft_cap:
        scores = (scores / attention.soft_cap).tanh() * attention.soft_cap
    if mask is not None:
        scores.masked_fill_(~mask, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if attention.sinks is not None:
        total = total.logaddexp(attention.sinks.float()[:, None, None])
    weights = (scores - total).exp().to(values.dtype)
    return (weights.view(*grouped.shape[:3], -1) @ values).view(shape)

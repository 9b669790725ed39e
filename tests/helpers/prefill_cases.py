"""The Triton kernels of a decoder's prefill against float64, for the interpreter and for a GPU."""

import itertools

import torch
from support import relative
from torch.nn.functional import conv1d, normalize, pad, rms_norm, silu, softplus

from thinbit.kernels.attention import decoder, delta_rule


def check_attention(size, lengths, earlier, device, window=None, soft_cap=0.0, sinks=False, dtype=torch.bfloat16):
    """With `earlier` keys, there is one sequence."""
    like = {"device": device, "dtype": dtype}
    features = {"soft_cap": soft_cap, "sinks": sinks, "scale": 2 * size**-0.5}
    heads = decoder.Heads(count=4, kv_count=2, size=size, rotary_size=0, dtype=dtype, **features)
    q, kv = torch.randn(sum(lengths), 4, size, **like), torch.randn(sum(lengths) + earlier, 2, 2, size, **like)
    sink = torch.randn(4, **like) + 3 if sinks else None
    bounds = [*itertools.accumulate(lengths, initial=0)]
    y = decoder.attend(heads, q, kv, None if earlier else torch.tensor(bounds, device=device).int(), window, sink)
    for start, end in itertools.pairwise(bounds):
        k, v = kv[start : end + earlier].double().repeat_interleave(2, 2).permute(1, 2, 0, 3)
        scores = q[start:end].double().transpose(0, 1) @ k.mT * heads.scale
        scores = (scores / soft_cap).tanh() * soft_cap if soft_cap else scores
        weights = scores.exp().tril(earlier).triu(earlier + 1 - (window or 1 << 20))
        total = weights.sum(2, keepdim=True) + (sink.double().exp()[:, None, None] if sinks else 0)
        torch.testing.assert_close(y[start:end].double(), (weights / total @ v).transpose(0, 1), rtol=0.02, atol=0.02)


def delta_layer(sizes, slots, device, dtype=torch.bfloat16):
    like, heads = {"device": device, "dtype": dtype}, sizes.value_heads
    channels = 2 * sizes.key_heads * sizes.key_size + heads * sizes.value_size
    return delta_rule.Layer(
        torch.full((slots, sizes.taps, channels), torch.nan, **like),
        torch.full((slots, heads, sizes.key_size, sizes.value_size), torch.nan, device=device),
        torch.randn(channels, 1, sizes.taps, **like) / 2,
        torch.linspace(-6, 2, heads, **like),
        torch.randn(heads, **like),
        torch.randn(sizes.value_size, **like),
        1e-6,
    )


def projections(sizes, layer, tokens):
    """Keys that resemble each other make the triangular system of a chunk hard."""
    width = len(layer.convolution) + sizes.value_heads * (sizes.value_size + 2)
    return (torch.randn(tokens, width) + 2 * torch.randn(width)).to(layer.convolution)


def delta_rule_by_definition(sizes, layer, projected):
    heads, taps = sizes.value_heads, layer.convolution.double()
    inputs, z, b, a = projected.double().split([len(taps), heads * sizes.value_size, heads, heads], 1)
    convolved = silu(conv1d(pad(inputs.T, (sizes.taps - 1, 0)), taps, groups=len(taps))).T
    q, k, v = convolved.split([sizes.key_heads * sizes.key_size] * 2 + [heads * sizes.value_size], 1)
    q, k = (normalize(x.unflatten(1, (-1, sizes.key_size)), dim=2) for x in (q, k))
    q, k = (x.repeat_interleave(heads // sizes.key_heads, 1) for x in (q, k))
    decays = (-layer.log_rate.double().exp() * softplus(a + layer.rate_bias)).exp()
    state, outputs = q.new_zeros(heads, sizes.key_size, sizes.value_size), []
    for query, key, value, beta, decay in zip(q, k, v.unflatten(1, (heads, -1)), b.sigmoid(), decays, strict=True):
        state = state * decay[:, None, None]
        missing = value - torch.einsum("hk,hkv->hv", key, state)
        state = state + torch.einsum("h,hk,hv->hkv", beta, key, missing)
        outputs.append(torch.einsum("hk,hkv->hv", query, state) / sizes.key_size**0.5)
    y = rms_norm(torch.stack(outputs), (sizes.value_size,), layer.norm_weight.double(), layer.epsilon)
    return y.flatten(1) * silu(z), state


def check_delta_rule(sizes, device, dtype=torch.bfloat16, steps=0):
    """Two sequences in uneven pieces, beside padding and an empty span. The last `steps` tokens go one at a time."""
    from thinbit.kernels.attention.delta_rule_chunked import prefill

    layer = delta_layer(sizes, 2, device, dtype)
    sequences, outputs = [projections(sizes, layer, length + steps) for length in (140, 67)], [[], [], []]
    for spans in ([(1, 0, 2), (0, 0, 130), (-1, 0, 5)], [(0, 130, 131), (1, 2, 67), (-1, 0, 0)], [(0, 131, 140)]):
        lengths = [end - start for _, start, end in spans]
        bounds = [*itertools.accumulate(lengths, initial=0)]
        slots, positions = zip(*[(slot, at) for slot, start, end in spans for at in range(start, end)], strict=True)
        places = [torch.tensor(each, dtype=torch.int32, device=device) for each in (bounds, slots, positions)]
        y = prefill(sizes, layer, torch.cat([sequences[slot][start:end] for slot, start, end in spans]), *places)
        for (slot, _, _), part in zip(spans, y.split(lengths), strict=True):
            outputs[slot].append(part)
    for back in range(steps, 0, -1):
        positions = torch.tensor([len(each) - back for each in sequences], dtype=torch.int32, device=device)
        y = delta_rule.step(sizes, layer, torch.stack([each[-back] for each in sequences]), positions)
        outputs[0].append(y[:1]), outputs[1].append(y[1:])
    for slot, sequence in enumerate(sequences):
        expected, state = delta_rule_by_definition(sizes, layer, sequence)
        errors = (torch.cat(outputs[slot]) - expected).norm(dim=1) / expected.norm(dim=1)
        limit = 0.04 if dtype == torch.bfloat16 else 0.006
        # Where a head's output nearly cancels, its norm magnifies the rounding. So one token may be worse.
        worst, second = errors.topk(2).values
        assert second < limit and worst < 0.1, (worst, second, errors.argmax())
        assert relative(layer.states[slot], state) < limit

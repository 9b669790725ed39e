"""Blocks that show each fusion, and stand-ins that let a CPU run the general fast path quickly."""

import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

import thinbit
from thinbit.compat import inductor
from thinbit.compat.tensors import tree_leaves
from thinbit.compilation import recording


class Block(nn.Module):
    """Pre-norm, with names that `thinbit.fuse` does not know."""

    def __init__(self, width=64, activation=functional.gelu):
        super().__init__()
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.asks, self.offers = nn.Linear(width, width), nn.Linear(width, width, bias=False)
        self.gives, self.mixes = nn.Linear(width, width), nn.Linear(width, width)
        self.up, self.down, self.activation = nn.Linear(width, 4 * width), nn.Linear(4 * width, width), activation
        self.factor = 1.0

    def forward(self, x, gate=None):
        normed = self.first_norm(x)
        q, k, v = (
            layer(normed).unflatten(-1, (-1, 64)).transpose(1, 2) for layer in (self.asks, self.offers, self.gives)
        )
        x = x + self.mixes(functional.scaled_dot_product_attention(q * self.factor, k, v).transpose(1, 2).flatten(2))
        change = self.down(self.activation(self.up(self.second_norm(x))))
        return x + (change if gate is None else gate * change)


class Stack(nn.Module):
    def __init__(self, width=64, depth=2, **options):
        super().__init__()
        self.blocks = nn.ModuleList(Block(width, **options) for _ in range(depth))
        self.norm = nn.LayerNorm(width)

    def forward(self, x, gate=None):
        for block in self.blocks:
            x = block(x, gate)
        return self.norm(x)


class RotatingBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer = nn.Linear(width, width)

    def forward(self, x, table):
        return self.layer(x) * table[None].to(x)


class Rotating(nn.Module):
    """Like CogView4, it computes a table on the CPU, and each block copies that to its own device."""

    def __init__(self, width=64):
        super().__init__()
        self.blocks = nn.ModuleList(RotatingBlock(width) for _ in range(3))
        self.tables = (torch.randn(width, dtype=torch.float64),)

    def forward(self, x, angles=None):
        table = (self.tables[0] if angles is None else angles).sin() + 2
        for block in self.blocks:
            x = block(x, table)
        return x


def quantized(model, scheme):
    thinbit.quantize(model.eval(), scheme, search=False)
    return model


def relative(y, expected):
    return float((y.double() - expected.double()).norm() / expected.double().norm())


def operator_calls(run):
    """The names of thinbit's operators that `run` calls, in order."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run()
    return [event.name.removeprefix("thinbit::") for event in profile.events() if event.name.startswith("thinbit::")]


def without_code_generation(monkeypatch):
    """Blocks go through Dynamo, and its graphs run as they are. Returns the list of those graphs."""
    graphs = []
    monkeypatch.setattr(inductor, "compile_graph", lambda graph, _: graphs.append(graph) or graph.forward)
    return graphs


class TracedGraph:
    """Like a CUDA graph, it repeats operators on the tensors that it saw, and runs no Python of the model's."""

    def __init__(self, call):
        self.traced, self.replays = make_fx(lambda: self._keep(call()))(), 0

    def _keep(self, output):
        self.output = output
        return [leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor)]

    def replay(self):
        self.replays += 1
        for own, new in zip(self._keep(self.output), self.traced(), strict=True):
            own.copy_(new)


def with_traced_graphs(monkeypatch):
    """Returns the list of the graphs that were made."""
    graphs = []

    def record(call, inputs, beside):
        graphs.append(TracedGraph(call))
        return recording.Recording(graphs[-1], inputs, graphs[-1].output, sum(each.nbytes for each in inputs))

    monkeypatch.setattr(recording, "is_capturable", lambda _: True)
    monkeypatch.setattr(recording, "record", record)
    return graphs


def check_short_attention(device):
    from thinbit.kernels.attention import short

    torch.manual_seed(0)
    for queries, keys, size, dtype, bias_shape in (
        (128, 128, 64, torch.bfloat16, None),
        (21, 197, 72, torch.float16, (2, 1, 21, 197)),
        (1, 300, 8, torch.bfloat16, (3, 1, 300)),
        (40, 1, 128, torch.bfloat16, (40, 1)),
        (17, 50, 32, torch.bfloat16, (17, 1)),
    ):
        q = torch.randn(2, 3, queries, size, device=device, dtype=dtype).transpose(1, 2)
        k, v = torch.randn(2, keys, 2, 3, size, device=device, dtype=dtype).unbind(2)
        scores, bias = torch.einsum("bqhd,bkhd->bhqk", q.double(), k.double()) * 0.2, None
        if bias_shape:
            bias = torch.randn(bias_shape, device=device, dtype=dtype)
            bias[..., : bias_shape[-1] * 2 // 3] = -torch.inf
            bias.flatten(0, -2)[0] = -torch.inf
            scores += bias
        expected = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1).nan_to_num(), v.double())
        torch.testing.assert_close(short.attend(q, k, v, bias, 0.2).double(), expected, rtol=0.01, atol=0.01)

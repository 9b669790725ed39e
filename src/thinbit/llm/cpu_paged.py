"""Passes over a paged cache on thinbit's CPU kernels. Each shape is a program."""

import itertools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from thinbit.kernels.attention import cpu as mixers
from thinbit.kernels.attention.paging import Parts
from thinbit.kernels.elementwise.cpu import copy
from thinbit.kernels.jit.program import Program
from thinbit.llm import cpu_layers
from thinbit.llm.batch import Slots
from thinbit.llm.cpu_ops import CpuOps
from thinbit.llm.layout import Sections, Shape
from thinbit.llm.paged_runner import PagedRunner
from thinbit.llm.pages import Capacity
from thinbit.llm.reused_backend import RopeTables
from thinbit.models.decoder import QKV, Attention, Decoder

MAX_PROGRAMS = 96
"""The latest are kept, each with its activations."""
SMALL_BYTES = 1 << 28
"""A smaller cache takes its memory from the system at once, so that the process does not grow while it fills."""


class CpuRunner(PagedRunner):
    max_tokens, max_prompts, activations = 256, 16, torch.float32
    steps = ((16, 1), (32, 2), (64, 4), (256, 16))
    prompt_steps = ((64, 4), (128, 8), (256, 16))

    def __init__(self, decoder: Decoder, capacity: Capacity, **options: Any) -> None:
        super().__init__(decoder, capacity, **options)
        self.rope: RopeTables = {kind: table.float().contiguous().unbind() for kind, table in self.angles.items()}
        self.notes = cpu_layers.notes(decoder)
        self.program = Program()
        """The one that is being recorded."""
        layers = itertools.chain(*self.cache.attention.values(), *self.cache.delta.values())
        tensors = [tensor for tensor in layers if tensor is not None]
        for tensor in tensors if sum(each.nbytes for each in tensors) <= SMALL_BYTES else ():
            tensor.zero_()

    def ops(self, shape: Shape, inputs: Sections) -> "PagedCpuOps":
        return PagedCpuOps(self, shape, inputs)

    def replay(self, name: Hashable, call: Callable[[], object]) -> None:
        if name not in self.graphs:
            self.program = Program()
            call()
            self.graphs[name] = self.program
        self.graphs[name] = program = self.graphs.pop(name)
        if len(self.graphs) > MAX_PROGRAMS:
            del self.graphs[next(iter(self.graphs))]
        program.run()

    def gather(self, table: Tensor, rows: Tensor) -> Tensor:
        return copy(self.program, table, self.program.empty(len(rows), table.shape[1]), ids=rows)

    def store_hidden(self, x: Tensor, to: Tensor) -> None:
        copy(self.program, x, to)

    def compute_logits(self, x: Tensor, to: Tensor) -> None:
        decoder = self.decoder
        cpu_layers.project(self.program, (decoder.head,), x, self.like.dtype, to)
        if decoder.logit_divisor != 1 or decoder.logit_cap:
            copy(self.program, to, to, 1 / decoder.logit_divisor, decoder.logit_cap or 0.0)


class PagedCpuOps(CpuOps):
    def __init__(self, runner: CpuRunner, shape: Shape, inputs: Sections) -> None:
        slots = Slots((), inputs.slots, inputs.bounds)
        super().__init__(runner.program, runner.cache, runner.rope, runner.like.dtype, inputs.positions, slots)
        self.inputs, self.splits = inputs, bool(shape.prompts)

    def attend(self, index: int, attention: Attention, qkv: QKV) -> Tensor:
        program, inputs, cache = self.program, self.inputs, mixers.Cache(*self.cache.attention[index])
        queries, y = self.rotate(cache, attention, qkv, inputs.pages), program.empty(*qkv.queries.shape)
        kernel = mixers.Attention(
            cache, attention.heads, attention.window, attention.soft_cap, attention.sinks, paged=True
        )
        kernel.step(program, queries, qkv.gates, Parts(inputs.decoded, inputs.tables), y)
        if len(inputs.tiles):
            kernel.tiles(program, queries, qkv.gates, Parts(inputs.tiles, inputs.tables), y)
        return y.flatten(1)

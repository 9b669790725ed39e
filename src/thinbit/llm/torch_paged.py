"""Passes over a paged cache in torch's own operators, for whatever the CUDA and CPU kernels refuse."""

import functools
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from thinbit.arithmetic import cdiv
from thinbit.llm.backend import finish_logits
from thinbit.llm.batch import Span, pack
from thinbit.llm.kv_cache import KeysAndValues
from thinbit.llm.layout import Sections, Shape
from thinbit.llm.paged_runner import PagedRunner
from thinbit.llm.pages import PAGE, Piece
from thinbit.llm.torch_backend import TorchOps
from thinbit.llm.torch_mixers import TorchMixers, attend_to
from thinbit.models.decoder import QKV, Attention, DeltaNet
from thinbit.nn.layers import for_one_row


class TorchRunner(PagedRunner):
    @functools.cached_property
    def rope(self) -> dict[str | None, Tensor]:
        return {kind: table.to(self.like.dtype) for kind, table in self.angles.items()}

    def ops(self, shape: Shape, inputs: Sections) -> "PagedTorchOps":
        return PagedTorchOps(self, inputs)

    def replay(self, name: Hashable, call: Callable[[], object]) -> None:
        call()

    def store_hidden(self, x: Tensor, to: Tensor) -> None:
        to.copy_(x)

    def compute_logits(self, x: Tensor, to: Tensor) -> None:
        finish_logits(to.copy_(self.decoder.head(x)), self.decoder.logit_divisor, self.decoder.logit_cap)


class PagedTorchOps(TorchOps):
    def __init__(self, runner: TorchRunner, inputs: Sections) -> None:
        one_row = functools.partial(for_one_row, dtype=runner.like.dtype)
        super().__init__(runner.cache, runner.rope, one_row, inputs.positions, None)
        self.pieces, self.pages = runner.pieces, inputs.pages
        self.counts = [len(piece.tokens) for piece in self.pieces]
        self.tables = inputs.tables.split(
            [*(sizes := [len(p.pages) for p in self.pieces]), len(inputs.tables) - sum(sizes)]
        )

    def attend(self, index: int, attention: Attention, qkv: QKV) -> Tensor:
        queries, kv = self.rotated(attention, qkv)
        layer = self.cache.attention[index]
        if attention.kv_source is None:
            layer.write(self.pages, self.positions, kv)
        pieces = zip(self.pieces, self.tables, queries.split(self.counts), strict=False)
        mixed = torch.cat([_attend(layer, attention, *each) for each in pieces])
        return (mixed if qkv.gates is None else mixed * qkv.gates.sigmoid()).flatten(1)

    def delta_rule(self, index: int, net: DeltaNet, projected: Tensor) -> Tensor:
        outputs = []
        for piece, rows in zip(self.pieces, projected.split(self.counts), strict=True):
            for at, own in enumerate(rows.split(1) if len(piece.slots) > 1 else [rows]):
                for tensor in self.cache.delta[index] if at else ():
                    tensor[piece.slots[at]] = tensor[piece.slots[at - 1]]
                _, positions, slots = pack([Span(piece.slots[at], piece.start + at, [0] * len(own))], own.device)
                outputs.append(TorchMixers(self.cache, {}, positions, slots).delta_rule(index, net, own))
        return torch.cat(outputs)


def _attend(layer: KeysAndValues, attention: Attention, piece: Piece, table: Tensor, queries: Tensor) -> Tensor:
    end = piece.start + len(queries)
    first = max(0, piece.start + 1 - (attention.window or end)) // PAGE
    pages = layer.read(PAGE, queries.dtype, table[first : cdiv(end, PAGE)])
    return attend_to(attention, queries, pages.permute(1, 3, 0, 2, 4).flatten(0, 1)[: end - first * PAGE])

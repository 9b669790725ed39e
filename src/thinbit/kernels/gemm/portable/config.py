"""One compiled portable GEMM: a mainloop, a tiling and an epilogue, within a card's shared memory."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from thinbit.arithmetic import cdiv, round_up
from thinbit.formats.elements import INT8
from thinbit.formats.schemes import BLOCK, Scheme
from thinbit.kernels.gemm.kernel import Epilogue
from thinbit.kernels.gemm.sm90.config import include
from thinbit.kernels.gemm.sm90.epilogues import NORM
from thinbit.kernels.gemm.sm90.layout import tile_of
from thinbit.kernels.gemm.sm90.mainloops import PTX_TYPES, layout_constants, promote_steps
from thinbit.kernels.jit.source import Source
from thinbit.measure.cards import RESERVED_BYTES, Capability, shared_kb

FRAGMENT_BYTES = 512
"""Of 8 rows by 16 columns of accumulators."""


class Tiling(NamedTuple):
    """How a block's work is divided between its warps. block.cuh explains the fields."""

    block_m: int
    warps_n: int
    strips: int
    slices: int = 1
    parts: int = 1
    warps_m: int = 1
    stages: int = 4
    """At most. It gets as many as fit."""
    resident: int = 1
    """How many blocks share an SM."""

    @property
    def block_n(self) -> int:
        return 16 * self.warps_n * self.strips

    @property
    def slice_warps(self) -> int:
        return self.warps_n * self.warps_m * self.parts

    @property
    def threads(self) -> int:
        return 32 * self.slice_warps * self.slices

    @property
    def fragments(self) -> int:
        return cdiv(self.block_m, 8) * self.block_n // 16


@dataclass(frozen=True)
class Config:
    scheme: Scheme
    """What the tensor cores multiply: float, weight-only, or 8 bits on both sides."""
    dtype: torch.dtype
    card: Capability
    tiling: Tiling
    epilogue: Epilogue | None = None
    """A `FragmentEpilogue`. None stores y."""
    weights: int = 1
    experts: int = 0
    aligned_y: bool = True
    """Whether its rows start on 8 bytes."""
    splits: int = 1
    """How many blocks share a tile of y, each with a part of K."""

    @property
    def tiled(self) -> bool:
        return not self.scheme.dynamic and not self.scheme.is_float

    @property
    def direct(self) -> bool:
        """Whether warps store their own accumulators, without a pass through shared memory."""
        tiling = self.tiling
        large = tiling.block_m * tiling.block_n >= 128 * 128 and tiling.block_m > 64
        return (
            tiling.slices * tiling.parts == 1 and not self.epilogue and self.splits == 1 and (large or self.experts > 0)
        )

    @property
    def stage_k(self) -> int:
        return 64 if self.scheme.is_float else 256 if self.scheme.weights.sparse else 128

    @property
    def weight_bits(self) -> int:
        return self.scheme.weights.element.bits if self.tiled else 1024 // self.stage_k

    @property
    def x_row_bytes(self) -> int:
        """In a stage."""
        return self.stage_k * (1 if self.scheme.dynamic else 2)

    @property
    def stage_bytes(self) -> int:
        block_m, block_n = self.tiling.block_m, self.tiling.block_n
        if self.tiled:
            codes, *extras = tile_of(self.scheme.weights).sections
            return round_up(256 * block_m + block_n // 16 * (codes // 4 + round_up(sum(extras) // 4, 16)), 128)
        scales = 4 * (block_n + round_up(block_m, 8)) if self.scheme.activations.group else 0
        return round_up(self.x_row_bytes * block_m + (128 + 32 * self.scheme.weights.sparse) * block_n + scales, 128)

    @property
    def stages(self) -> int:
        """0 if the tiling does not fit."""
        tiling, room = self.tiling, shared_kb(self.card) * 1024 // self.tiling.resident - RESERVED_BYTES
        stages = min(tiling.stages, room // (tiling.slices * self.stage_bytes))
        return stages if stages >= 2 and self._finish_bytes(folds=self._folds(stages)) <= room else 0

    def source(self) -> Source | None:
        """None if the tiling does not fit in shared memory."""
        tiling, epilogue, stages = self.tiling, self.epilogue, self.stages
        if not stages:
            return None
        folds, group = self._folds(stages), self.scheme.activations.group
        constants = {
            **(layout_constants(self.scheme, self.dtype) if self.tiled else self._dense_constants()),
            **{name.upper(): value for name, value in tiling._replace(stages=stages)._asdict().items()},
            "STAGE_BYTES": self.stage_bytes,
            "X_ROW_BYTES": self.x_row_bytes,
            "X_ROW_SCALES": self.scheme.dynamic and not group,
            "X_GROUP_SCALES": bool(group),
            "WEIGHTS": self.weights,
            "GROUPED": self.experts > 0,
            "EXPERTS": self.experts,
            "GEMV": self.tiled and tiling.block_m == 1,
            "SPLIT_K": self.splits > 1,
            "ALIGNED_Y": self.aligned_y,
            "DIRECT": self.direct,
            "FOLDS": folds,
            "BY_FRAGMENT": epilogue is not None,
            "DIVIDES_BY_RMS": bool(epilogue and epilogue.divides_by_rms),
            "PAIRED": bool(epilogue and epilogue.paired),
        }
        dense = f'#define MMA_INSTRUCTION "{self._instruction()}"\n#include "gemm/portable/dense.cuh"'
        mainloop = '#include "gemm/portable/tiled.cuh"' if self.tiled else dense
        return Source.of(
            "gemm/portable/portable_gemm.cu",
            constants,
            threads=tiling.threads,
            shared_bytes=max(stages * tiling.slices * self.stage_bytes, self._finish_bytes(folds=folds)),
            generated=f"{mainloop}\n{include(epilogue or NORM)}",  # NORM has no arguments
        )

    def _folds(self, stages: int) -> bool:
        pipeline_bytes = stages * self.tiling.slices * self.stage_bytes
        return self.tiling.slices * self.tiling.parts % 2 == 0 and self._finish_bytes(folds=False) > pipeline_bytes

    def _finish_bytes(self, *, folds: bool) -> int:
        """The size of `Finish` in finish.cuh."""
        tiling = self.tiling
        held = 1 if self.direct else tiling.slices * tiling.parts // (1 + folds) * tiling.fragments
        return 8 * tiling.block_n + 4 * round_up(tiling.block_m, 8) + 16 + held * FRAGMENT_BYTES

    def _dense_constants(self) -> dict[str, int]:
        weights = self.scheme.weights
        return {
            "FLOAT16": self.dtype == torch.float16,
            "INTEGER": weights.format.element == INT8,
            "SPARSE": weights.sparse,
            "PROMOTE_STEPS": promote_steps(self.scheme) if self.scheme.dynamic else 0,
            "W_SCALE_ROWS": BLOCK if weights.cover == "block" else 1,
        }

    def _instruction(self) -> str:
        if not self.scheme.dynamic:
            wide = "f16" if self.dtype == torch.float16 else "bf16"
            return f"mma.sync.aligned.m16n8k16.row.col.f32.{wide}.{wide}.f32"
        w_type, x_type = (PTX_TYPES[spec.format.element] for spec in (self.scheme.weights, self.scheme.activations))
        accumulator = "s32" if w_type == "s8" else "f32"
        kind = "sp::ordered_metadata.sync.aligned.m16n8k64" if self.scheme.weights.sparse else "sync.aligned.m16n8k32"
        return f"mma.{kind}.row.col.{accumulator}.{w_type}.{x_type}.{accumulator}"

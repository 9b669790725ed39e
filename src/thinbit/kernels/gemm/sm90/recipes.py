"""What each product is made of for a scheme, and its source for a tiling."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from thinbit.formats.schemes import BLOCK, Scheme
from thinbit.kernels.gemm.sm90.instructions import Instruction
from thinbit.kernels.gemm.sm90.units import unit_of
from thinbit.kernels.jit.source import Source

PTX_TYPES = {"int8": "s8", "fp8": "e4m3", "fp8_e5m2": "e5m2"}
SM_SHARED_BYTES = 228 * 1024
"""Each block on an SM also costs 1024 of them."""
MAX_STAGES, MAX_FUSED_STAGES = 16, 32
ImageEnding = Literal["adds", "gelu"]
"""by_image.cuh explains them."""


class Tiling(NamedTuple):
    """How a product is cut into blocks. ring.cuh explains the first six fields."""

    block_m: int
    groups: int
    tiles: int
    split: int = 1
    crew: int = 1
    teams: int = 1
    resident: float = 1
    """How many blocks fit on an SM. Room for a second lets the next product fetch its weights while this one runs.
    1.5 leaves that room without letting two of this kernel's blocks share an SM."""
    eager: int = 0
    """When the next kernel may start. 0: once the one before this has ended. 1: at once. 2, for a fused product: once
    this one has asked for the last of its weights. one_row.cu takes 1 or 2."""
    flight: int = 0
    """For one_row.cu: the KB of weights that a block has on their way."""

    @property
    def block_n(self) -> int:
        return 64 * self.groups * self.tiles

    @property
    def box_rows(self) -> int:
        return self.block_m if self.block_m % 64 else 64

    def shortened(self, rows: int) -> "Tiling":
        """As many blocks, each only as tall as its share of `rows`: the tensor cores' time goes by height."""
        share = -(-rows // -(-rows // self.block_m))
        return self._replace(block_m=max(64, -(-share // 16) * 16)) if self.block_m > 64 else self

    def stores_boxes(self, outputs: int) -> bool:
        """Whether the copy engine stores the results. It needs rows that start on 16 bytes."""
        return outputs % 8 == 0 and self.split == 1 and self.block_m >= 64


class Fusion(NamedTuple):
    """What a product does besides multiplying. fused.cuh explains it."""

    ending: Literal["normed", "gated", "residual"]
    weights: int = 1
    row_length: int = 0
    """Above 0, the product is one_row.cu, for an x this long."""


@dataclass(frozen=True, kw_only=True)
class Recipe:
    kernel: str
    constants: Mapping[str, int]
    instruction: Instruction
    tile_bytes: int
    """Of 64 weight rows in one stage."""
    stage_k: int = 128
    x_item_bytes: int = 1
    x_scales: str | None = None
    """None, "row" or "group"."""
    promotes: bool = False
    """It holds a partial sum beside each total, so an instruction covers at most 128 rows of x."""
    crowded: bool = False
    """Its scales take so many registers that two large tiles a warpgroup would spill."""

    @property
    def is_dense_by_row(self) -> bool:
        """Both sides are 8-bit, with nothing but a scale for each row."""
        return self.kernel == "eight_bit" and self.x_scales == "row" and not self.instruction.sparse

    def fitted(self, tiling: Tiling, inputs: int) -> Tiling:
        """The nearest tiling that suits this recipe and row length. Every part of K needs a stage."""
        if tiling.split * tiling.teams > -(-inputs // self.stage_k):
            tiling = tiling._replace(split=1, teams=1)
        return tiling._replace(tiles=1) if self.crowded and tiling.block_m >= 128 else tiling

    def source(
        self, tiling: Tiling, outputs: int, fusion: Fusion | None = None, by_image: ImageEnding | None = None
    ) -> Source | None:
        """None if the tiling does not fit in shared memory."""
        block_m, groups, tiles, split, crew, teams = tiling[:6]
        ending, weights, row_length = fusion or (None, 1, 0)
        normed, factors, meets = ending in ("normed", "gated"), 1 + (ending == "gated"), split > 1 or bool(fusion)
        inbox = -(-groups * tiles * block_m // (2 * factors * split)) * factors * split * teams * 512 * meets
        inbox_in_ring, units = meets and block_m >= 32, -(-row_length // (128 * split))
        if row_length:
            stage, enough = groups * tiles * teams * self.tile_bytes, -(-units // teams)
            counts = range(min(2, enough), min(enough, MAX_FUSED_STAGES) + 1)
        else:
            stage = block_m * self.stage_k * self.x_item_bytes + groups * tiles * self.tile_bytes
            counts = range(2 * teams, (MAX_FUSED_STAGES if fusion else MAX_STAGES) + 1, teams)

        def rest(stages: int) -> tuple[int, int]:
            copies = {None: 0, "row": groups * teams, "group": stages}[self.x_scales]
            return copies, (copies + normed) * block_m * 4 + 16 * stages + 64 + (0 if inbox_in_ring else inbox)

        def total(stages: int, boxes: int) -> int:
            return units * 256 + stages * stage + groups * boxes * tiling.box_rows * 128 + rest(stages)[1]

        room, resident = SM_SHARED_BYTES // tiling.resident - 1024, int(tiling.resident)
        per_job = tiles * block_m // tiling.box_rows if tiling.stores_boxes(outputs) else 0
        sizes = [
            (stages, boxes)
            for stages in counts
            for boxes in ([count for count in (1, 2, 4) if per_job % count == 0] if per_job else [0])
            if total(stages, boxes) <= room and (not inbox_in_ring or inbox <= stages * stage)
        ]
        if not sizes:
            return None
        stages, boxes = max(sizes, key=lambda size: (min(size[0], 4), size[1], size[0]))
        mma_rows = block_m // 2 if self.promotes and block_m > 128 else block_m
        moves_registers = resident == 1 and tiles * block_m > {2: 128, 3: 64}.get(groups, math.inf)
        constants = {
            **self.constants,
            "BLOCK_M": block_m,
            "GROUPS": groups,
            "TILES": tiles,
            "SPLIT": split,
            "CREW": crew,
            "TEAMS": teams,
            "RESIDENT": resident,
            "ONE_ROW": row_length > 0,
            "ROW_BYTES": units * 256,
            "FUSED": fusion is not None,
            "NORMED": normed,
            "GATED": ending == "gated",
            "RESIDUAL": ending == "residual",
            "ADDS": by_image == "adds",
            "GELU": by_image == "gelu",
            "WEIGHTS": weights,
            "STAGES": stages,
            "STAGE_K": self.stage_k,
            "TILE_BYTES": self.tile_bytes,
            "X_ITEM_BYTES": self.x_item_bytes,
            "X_ROW_SCALES": self.x_scales == "row",
            "X_GROUP_SCALES": self.x_scales == "group",
            "X_SCALE_COPIES": rest(stages)[0],
            "REST_BYTES": rest(stages)[1],
            "BOXES": boxes,
            "BOX_ROWS": tiling.box_rows,
            "MMA_ROWS": mma_rows,
            "INBOX_IN_RING": inbox_in_ring,
            "MOVES_REGISTERS": moves_registers,
        }
        return Source.of(
            f"gemm/sm90/{'one_row' if row_length else self.kernel}.cu",
            constants,
            threads=128 * groups * teams + (128 if moves_registers else 32),
            shared_bytes=total(stages, boxes),
            cluster=split * crew,
            generated=self.instruction.function(mma_rows),
        )


def recipe_for(scheme: Scheme, dtype: torch.dtype) -> Recipe:
    name = "f16" if dtype == torch.float16 else "bf16"
    if scheme.weights.format.element is None:
        constants = {"INTEGER": False, "SPARSE": False, "PROMOTE_STEPS": 0, "W_SCALE_ROWS": 1}
        return Recipe(
            kernel="eight_bit",
            constants={"FLOAT16": dtype == torch.float16, **constants},
            instruction=Instruction(w_type=name, x_type=name, w_in_registers=False),
            tile_bytes=64 * 128,
            stage_k=64,
            x_item_bytes=2,
        )
    if not scheme.dynamic:
        return _tiled("weight_only", scheme, dtype, Instruction(w_type=name, x_type=name, w_in_registers=True))
    x_type = PTX_TYPES[scheme.activations.format.name]
    if scheme.weights.format.name == "int4":
        return _tiled("int4_fp8", scheme, dtype, Instruction(w_type="e4m3", x_type=x_type, w_in_registers=True))
    weights, grouped = scheme.weights, scheme.activations.group is not None
    integer = weights.format.name == "int8"
    steps = promote_steps(scheme)
    return Recipe(
        kernel="eight_bit",
        constants={
            "FLOAT16": dtype == torch.float16,
            "INTEGER": integer,
            "SPARSE": weights.sparse,
            "PROMOTE_STEPS": steps,
            "W_SCALE_ROWS": BLOCK if weights.cover == "block" else 1,
        },
        instruction=Instruction(
            w_type=PTX_TYPES[weights.format.name], x_type=x_type, w_in_registers=False, sparse=weights.sparse
        ),
        tile_bytes=64 * (128 + 32 * weights.sparse),
        stage_k=256 if weights.sparse else 128,
        x_scales="group" if grouped else "row",
        promotes=steps > 0,
        crowded=grouped,
    )


def widening_source(scheme: Scheme, dtype: torch.dtype, kernel: str = "widen_units") -> Source:
    """Or of `pick_rows`."""
    recipe = recipe_for(scheme, dtype)
    return Source.of(f"gemm/sm90/{kernel}.cu", {**recipe.constants, "TILE_BYTES": recipe.tile_bytes}, threads=128)


def promote_steps(scheme: Scheme) -> int:
    """How many instructions of 32 products an 8-bit sum takes before it is added into float32. 0 is all of them."""
    if scheme.accumulation == "acc32":
        return 1
    unbroken = scheme.accumulation == "fast" or scheme.weights.format.name == "int8"
    return 0 if unbroken and scheme.activations.group is None else 4


def _tiled(kernel: str, scheme: Scheme, dtype: torch.dtype, instruction: Instruction) -> Recipe:
    unit, as_stored = unit_of(scheme.weights), dtype == torch.bfloat16 and not scheme.dynamic
    return Recipe(
        kernel=kernel,
        constants={
            "FLOAT16": dtype == torch.float16,
            "BITS": unit.element.bits,
            "EXPONENT_BITS": unit.element.exponent_bits,
            "GROUP": unit.group,
            "SCALE_BYTES": unit.scale_bytes,
            "ZERO_POINT": unit.zero_point,
        },
        instruction=instruction,
        tile_bytes=sum(unit.sections),
        x_item_bytes=1 if scheme.dynamic else 2,
        x_scales="row" if scheme.dynamic else None,
        promotes=scheme.dynamic,
        crowded=unit.scales > 1 and (unit.scale_bytes == 4 or (unit.scale_bytes == 2 and not as_stored)),
    )

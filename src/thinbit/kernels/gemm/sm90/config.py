"""One compiled GEMM: a mainloop, a tiling and an epilogue, and how they share out an SM's shared memory."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from thinbit.arithmetic import cdiv, round_up
from thinbit.formats.schemes import parse
from thinbit.kernels.gemm.kernel import Epilogue, Problem
from thinbit.kernels.gemm.sm90.epilogues import STORE
from thinbit.kernels.gemm.sm90.mainloops import Mainloop, layout_constants, mainloop_for
from thinbit.kernels.jit.source import Source

SM_SHARED_BYTES = 228 * 1024
"""Each block on an SM also costs 1024 of them."""
MAX_STAGES, MAX_DECODE_STAGES = 16, 32
MOST_SHARES = 4
"""Under stream-K, there are at most this many clusters for each tile that they share."""


class Tiling(NamedTuple):
    """How a GEMM is cut into blocks. pipeline.cuh explains the first six fields."""

    block_m: int
    warpgroups: int
    tiles: int
    split_k: int = 1
    multicast: int = 1
    slices: int = 1
    resident: float = 1
    """How many blocks fit on an SM. Room for a second lets the next GEMM fetch its weights while this one runs.
    1.5 leaves that room without letting two of this kernel's blocks share an SM."""
    early_launch: int = 0
    """When the next kernel may start. 0: once the one before this has ended. 1: at once. 2, for decoding: once this
    one has asked for the last of its weights. A GEMV takes 1 or 2."""
    in_flight_kb: int = 0
    """For a GEMV: how much of the weight a block has on its way."""
    stream_k: bool = False
    """The tiles of the last wave are shared out along K, so that every SM has work to the end."""
    ping_pong: bool = False
    """Two warpgroups take the block's tiles in turn. Only for a dense 8-bit GEMM without promotion that just stores."""

    @property
    def consumers(self) -> int:
        """All of a block's consumer warpgroups."""
        return self.warpgroups * self.slices * (2 if self.ping_pong else 1)

    @property
    def block_n(self) -> int:
        return 64 * self.warpgroups * self.tiles

    def work_tiles(self, rows: int, outputs: int) -> int:
        """How many tiles of y there are for clusters to take."""
        return cdiv(rows, self.block_m) * cdiv(outputs, self.block_n * self.multicast)

    @property
    def workspace_bytes(self) -> int:
        """Of one block: a `WarpPartial` of stream_k.cuh for each consumer warp."""
        return self.stream_k * (4 * self.block_m * self.block_n + 128 * 4 * self.warpgroups)

    def fitted(self, mainloop: Mainloop, inputs: int) -> "Tiling":
        """The nearest tiling that suits this mainloop and row length. Every part of K needs a stage."""
        enough = self.split_k * self.slices <= cdiv(inputs, mainloop.stage_k)
        tiling = self if enough else self._replace(split_k=1, slices=1)
        return tiling._replace(tiles=1) if mainloop.crowded and self.block_m >= 128 else tiling

    def stores_by_tma(self, outputs: int) -> bool:
        """TMA needs rows that start on 16 bytes."""
        return outputs % 8 == 0 and self.split_k == 1 and self.block_m >= 64


@dataclass(frozen=True)
class Config:
    """A kernel on gemm.cuh's pipeline."""

    problem: Problem
    tiling: Tiling
    epilogue: Epilogue = STORE
    weights: int = 1
    gemv: bool = False
    """gemv.cu takes the place of the scheme's mainloop."""
    prologue: bool = False
    """As in `Fusion`. Only a GEMV has one."""

    @property
    def file(self) -> str:
        mainloop, tiling = self.mainloop, self.tiling
        tall = mainloop.promotes and mainloop.is_dense_by_row and tiling.block_m > 64 and tiling.resident == 1
        return "gemv" if self.gemv else "promoting" if tall or self.x_left else mainloop.name

    @property
    def x_left(self) -> bool:
        """As in promoting.cu. It has its own way to store y, so it takes only epilogues that do nothing else."""
        tiling, epilogue = self.tiling, self.epilogue
        only_stores = epilogue == STORE or epilogue.divides_by_rms
        whole_tiles = tiling.block_m % (64 * tiling.warpgroups) == 0 and tiling.block_m > 64 and tiling.resident == 1
        paired_tiles = not epilogue.paired or tiling.block_n % 128 == 0
        by_tma = tiling.stores_by_tma(self.problem.shape[0])
        return self.mainloop.has_block_scales and only_stores and whole_tiles and paired_tiles and by_tma

    @property
    def box_rows(self) -> int:
        """Of a box of y in shared memory, or 0 without any. Boxes may overlap, unless they are added to y."""
        block_m = self.tiling.block_m
        only_stores = not self.epilogue.by_fragment or self.epilogue.divides_by_rms
        if self.reduces or not only_stores or not self.tiling.stores_by_tma(self.problem.shape[0]):
            return 0
        if self.epilogue.batched:
            return block_m if block_m % 64 else 64
        return min((64, 48, 32), key=lambda rows: round_up(block_m, rows))

    @property
    def mainloop(self) -> Mainloop:
        return mainloop_for(self.problem.scheme, self.problem.dtype)

    @property
    def halves(self) -> int:
        """2 if a stage holds half a tile's columns, since three whole ones do not fit. Group scales cannot be cut."""
        mainloop, tiling = self.mainloop, self.tiling
        constants = mainloop.constants
        only_bytes = mainloop.name == "weight_only" and constants["BITS"] == 8 and not constants["GROUP"]
        if not only_bytes or tiling.block_m <= 128:
            return 1
        stage_bytes = tiling.block_m * 256 + tiling.block_n // 64 * mainloop.tile_bytes
        return 2 if 3 * stage_bytes > SM_SHARED_BYTES - 4096 else 1

    @property
    def reduces(self) -> bool:
        """As REDUCES in pipeline.cuh. Otherwise the blocks are persistent."""
        tiling = self.tiling
        has_both_terms = self.x_left or tiling.tiles == 2 or not self.epilogue.paired
        in_place = tiling.block_m > 32 and tiling.slices == 1 and has_both_terms
        return tiling.split_k > 1 or (self.epilogue.by_fragment and not in_place)

    @property
    def stages(self) -> int:
        """0 if the tiling does not fit in shared memory."""
        memory = self._shared_memory()
        return memory["STAGES"] if memory else 0

    def source(self) -> Source | None:
        """None if the tiling does not fit in shared memory."""
        mainloop, tiling, memory = self.mainloop, self.tiling, self._shared_memory()
        if memory is None:
            return None
        assert tiling.slices == 1 or self.reduces, f"nothing would add up the slices of {tiling}"
        assert not (tiling.stream_k and self.reduces), f"stream-K needs persistent blocks, unlike {tiling}"
        shared_bytes, resident = memory.pop("SHARED_BYTES"), int(tiling.resident)
        right_rows = tiling.block_n if self.x_left else tiling.block_m
        mma_rows = right_rows // 2 if mainloop.promotes and right_rows > 128 else right_rows
        most_rows = {2: 128, 3: 64}.get(tiling.warpgroups, math.inf)
        moves_registers = resident == 1 and tiling.tiles * tiling.block_m > most_rows
        moves_registers |= self.file == "promoting" and tiling.warpgroups > 1
        moves_registers |= tiling.ping_pong
        constants = {
            **mainloop.constants,
            **{name.upper(): getattr(tiling, name) for name in Tiling._fields[:6]},
            **_epilogue_constants(self.epilogue, self.weights),
            **memory,
            "RESIDENT": resident,
            "STREAM_K": tiling.stream_k,
            "PING_PONG": tiling.ping_pong,
            "MOST_SHARES": MOST_SHARES,
            "X_LEFT": self.x_left,
            "GEMV": self.gemv,
            "PROLOGUE_COLUMNS": self.problem.shape[1] if self.prologue else 0,
            "STAGE_K": mainloop.stage_k // self.halves,
            "TILE_BYTES": mainloop.tile_bytes // self.halves,
            "HALVES": self.halves,
            "X_ITEM_BYTES": mainloop.x_item_bytes,
            "X_ROW_SCALES": mainloop.x_scales == "row",
            "X_GROUP_SCALES": mainloop.x_scales == "group",
            "MMA_ROWS": mma_rows,
            "MOVES_REGISTERS": moves_registers,
        }
        return Source.of(
            f"gemm/sm90/{self.file}.cu",
            constants,
            threads=128 * tiling.consumers + (128 if moves_registers else 32),
            shared_bytes=shared_bytes,
            cluster=tiling.split_k * tiling.multicast,
            generated=f"{mainloop.instruction.function(mma_rows)}\n{include(self.epilogue)}",
        )

    def x_bytes(self, k_tiles: int) -> int:
        """What a GEMV's block holds of x."""
        return 256 * k_tiles

    def _shared_memory(self) -> dict[str, int] | None:
        """The sizes in pipeline.cuh's `Shared`: four stages if they fit, then boxes of y, then more stages."""
        mainloop, tiling, epilogue = self.mainloop, self.tiling, self.epilogue
        inputs, block_m, slices = self.problem.shape[1], tiling.block_m, tiling.slices
        w_bytes = tiling.block_n // 64 * mainloop.tile_bytes // self.halves
        k_tiles = cdiv(inputs, 128 * tiling.split_k)
        row_bytes = self.x_bytes(k_tiles) if self.gemv else 0
        if self.gemv:
            stage_bytes, enough = slices * w_bytes, cdiv(k_tiles, slices)
            stage_counts = range(min(2, enough), min(enough, MAX_DECODE_STAGES) + 1)
        else:
            stage_bytes = block_m * mainloop.stage_k // self.halves * mainloop.x_item_bytes + w_bytes
            stage_counts = range(2 * slices, (MAX_DECODE_STAGES if epilogue.by_fragment else MAX_STAGES) + 1, slices)

        terms, partial_bytes = 1 + epilogue.paired, 0
        if self.reduces:
            fragments = cdiv(tiling.block_n * block_m // 128, terms * tiling.split_k)
            partial_bytes = fragments * terms * tiling.split_k * slices * 512
        reuses_stages = partial_bytes > 0 and block_m >= 32
        box_rows = self.box_rows or block_m
        box_counts = range(1, cdiv(tiling.tiles, terms) * cdiv(block_m, box_rows) + 1) if self.box_rows else [0]
        lent_boxes = 0
        if self.box_rows and not tiling.ping_pong:
            x_bytes, box_bytes = stage_bytes - w_bytes, box_rows * 128
            in_w = w_bytes // box_bytes if mainloop.tile_bytes % 1024 == 0 else 0  # a swizzled box starts on 1024 bytes
            lent_boxes = (x_bytes // box_bytes + in_w) // tiling.warpgroups

        def sizes(stages: int, boxes: int) -> dict[str, int]:
            scale_copies = {None: 0, "row": tiling.consumers, "group": stages}[mainloop.x_scales]
            extra_bytes = (scale_copies + epilogue.divides_by_rms) * block_m * 4 + 16 * stages + 64
            extra_bytes += (0 if reuses_stages else partial_bytes) + self.prologue * 32 * tiling.warpgroups * slices
            extra_bytes += 48 * tiling.stream_k
            borrowed = min(boxes, lent_boxes)
            y_bytes = tiling.consumers * (boxes - borrowed) * box_rows * 128
            return {
                "STAGES": stages,
                "BOXES": boxes,
                "BORROWED_BOXES": borrowed,
                "BOX_ROWS": box_rows,
                "ROW_BYTES": row_bytes,
                "X_SCALE_COPIES": scale_copies,
                "PARTIALS_REUSE_STAGES": reuses_stages,
                "EXTRA_BYTES": extra_bytes,
                "SHARED_BYTES": row_bytes + stages * stage_bytes + y_bytes + extra_bytes,
            }

        usable = [stages for stages in stage_counts if not reuses_stages or partial_bytes <= stages * stage_bytes]
        options = [sizes(stages, boxes) for stages in usable for boxes in box_counts]
        fitting = [each for each in options if each["SHARED_BYTES"] <= SM_SHARED_BYTES // tiling.resident - 1024]
        wanted = MAX_STAGES if tiling.ping_pong else 4  # in ping-pong, nothing waits for the stores
        return max(fitting, key=lambda each: (min(each["STAGES"], wanted), each["BOXES"], each["STAGES"]), default=None)


@dataclass(frozen=True)
class RowsConfig(Config):
    """gemv_rows.cu."""

    gemv: bool = True

    @property
    def file(self) -> str:
        return "gemv_rows"

    def x_bytes(self, k_tiles: int) -> int:
        """Each slice has a few tiles of it. Their count was measured to matter little."""
        slices, block_m = self.tiling.slices, self.tiling.block_m
        wanted = 2 + cdiv(48, slices * block_m)
        return slices * min(wanted, cdiv(k_tiles, slices) + 1) * block_m * 256


@dataclass(frozen=True)
class SmallConfig:
    """small_gemm.cu, which explains the fields."""

    problem: Problem
    epilogue: Epilogue
    weights: int
    rows: int
    k_tiles: int

    @property
    def blocks(self) -> int:
        return self.problem.shape[0] // (32 if self.epilogue.paired else 16)

    def source(self) -> Source:
        scheme = self.problem.scheme
        threads = 32 * (cdiv(self.problem.shape[1], 128 * self.k_tiles) + cdiv(self.rows, 8))
        constants = {
            **layout_constants(parse("int8") if scheme.is_float else scheme, self.problem.dtype),  # unused for float
            **_epilogue_constants(self.epilogue, self.weights),
            "FLOAT_WEIGHTS": scheme.is_float,
            "ROWS": self.rows,
            "K_TILES": self.k_tiles,
            "RESIDENT": 2 if threads <= 320 and self.k_tiles == 1 else 1,
        }
        file = "gemm/sm90/small_gemm.cu"
        return Source.of(file, constants, threads=threads, beside_gemms=True, generated=include(self.epilogue))


def _epilogue_constants(epilogue: Epilogue, weights: int) -> dict[str, int]:
    traits = {name.upper(): value for name, value in vars(epilogue).items() if isinstance(value, bool)}
    return traits | {"WEIGHTS": weights}


def include(epilogue: Epilogue) -> str:
    return f'#include "gemm/sm90/epilogues/{epilogue.name}.cuh"'

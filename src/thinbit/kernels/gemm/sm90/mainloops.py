"""Which mainloop multiplies a scheme, and what that needs of the pipeline."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch

from thinbit.formats.elements import E4M3, E5M2, INT8, Element
from thinbit.formats.schemes import BLOCK, Scheme
from thinbit.kernels.gemm.sm90.layout import tile_of
from thinbit.kernels.gemm.sm90.wgmma import Instruction
from thinbit.kernels.jit.source import Source

PTX_TYPES: dict[Element | None, str] = {INT8: "s8", E4M3: "e4m3", E5M2: "e5m2"}


@dataclass(frozen=True, kw_only=True)
class Mainloop:
    name: str
    """Of its file."""
    constants: Mapping[str, int]
    instruction: Instruction
    tile_bytes: int
    """Of 64 weight rows in one stage."""
    stage_k: int = 128
    x_item_bytes: int = 1
    x_scales: Literal["row", "group"] | None = None
    promotes: bool = False
    """It holds a partial accumulator beside each total, so an instruction covers at most 128 rows of x."""
    crowded: bool = False
    """Its scales take so many registers that two large tiles a warpgroup would spill."""

    @property
    def has_block_scales(self) -> bool:
        """One scale covers 128 x 128 weights."""
        return self.constants.get("W_SCALE_ROWS", 1) > 1

    @property
    def is_dense_by_row(self) -> bool:
        """Both sides are 8-bit, with nothing but a scale for each row."""
        return self.x_scales == "row" and not self.instruction.w_in_registers and not self.instruction.sparse


@functools.cache
def mainloop_for(scheme: Scheme, dtype: torch.dtype) -> Mainloop:
    weights, float16 = scheme.weights, dtype == torch.float16
    if not scheme.dynamic:
        wide = "f16" if float16 else "bf16"
        instruction = Instruction(w_type=wide, x_type=wide, w_in_registers=not scheme.is_float)
        if not scheme.is_float:
            return _tiled("weight_only", scheme, dtype, instruction)
        constants = {"FLOAT16": float16, "INTEGER": False, "SPARSE": False, "PROMOTE_STEPS": 0, "W_SCALE_ROWS": 1}
        return Mainloop(
            name="eight_bit",
            constants=constants,
            instruction=instruction,
            tile_bytes=64 * 128,
            stage_k=64,
            x_item_bytes=2,
        )
    x_type, w_type = PTX_TYPES[scheme.activations.format.element], PTX_TYPES.get(weights.format.element)
    if w_type is None:
        return _tiled("int4_fp8", scheme, dtype, Instruction(w_type="e4m3", x_type=x_type, w_in_registers=True))
    grouped, steps = scheme.activations.group is not None, promote_steps(scheme)
    return Mainloop(
        name="eight_bit",
        constants={
            "FLOAT16": float16,
            "INTEGER": weights.format.element == INT8,
            "SPARSE": weights.sparse,
            "PROMOTE_STEPS": steps,
            "W_SCALE_ROWS": BLOCK if weights.cover == "block" else 1,
        },
        instruction=Instruction(w_type=w_type, x_type=x_type, w_in_registers=False, sparse=weights.sparse),
        tile_bytes=64 * (128 + 32 * weights.sparse),
        stage_k=256 if weights.sparse else 128,
        x_scales="group" if grouped else "row",
        promotes=steps > 0,
        crowded=grouped,
    )


def is_eight_bit(scheme: Scheme) -> bool:
    """The tensor cores multiply both sides' codes as they are stored."""
    weights, activations = scheme.weights, scheme.activations
    elements = {weights.format.element, activations.format.element}
    groups = (None,) if weights.sparse else (None, BLOCK)
    scaled_alike = weights.group == activations.group and weights.format.scale == activations.format.scale == "float32"
    return (elements == {INT8} or elements <= {E4M3, E5M2}) and scaled_alike and weights.group in groups


def promote_steps(scheme: Scheme) -> int:
    """How many wgmma instructions an 8-bit accumulator takes before it is promoted to float32. 0 is all of them."""
    if scheme.accumulation == "acc32":
        return 1
    unbroken = scheme.accumulation == "fast" or scheme.weights.format.element == INT8
    return 0 if unbroken and scheme.activations.group is None else 4


def layout_constants(scheme: Scheme, dtype: torch.dtype) -> dict[str, int]:
    """What layout.cuh and dequantize.cuh need."""
    tile = tile_of(scheme.weights)
    return {
        "FLOAT16": dtype == torch.float16,
        "BITS": tile.element.bits,
        "EXPONENT_BITS": tile.element.exponent_bits,
        "GROUP": tile.group,
        "SCALE_BYTES": tile.scale_bytes,
        "ZERO_POINT": tile.zero_point,
        "TILE_BYTES": sum(tile.sections),
    }


@functools.cache
def dequantizer(name: Literal["dequantize_tiles", "gather_rows"], scheme: Scheme, dtype: torch.dtype) -> Source:
    constants = layout_constants(scheme, dtype)
    return Source.of(f"gemm/sm90/{name}.cu", constants, threads=128, beside_gemms=name == "gather_rows")


def _tiled(name: str, scheme: Scheme, dtype: torch.dtype, instruction: Instruction) -> Mainloop:
    tile = tile_of(scheme.weights)
    converts_scales = tile.scale_bytes == 4 or (tile.scale_bytes == 2 and (scheme.dynamic or dtype == torch.float16))
    return Mainloop(
        name=name,
        constants=layout_constants(scheme, dtype),
        instruction=instruction,
        tile_bytes=sum(tile.sections),
        x_item_bytes=1 if scheme.dynamic else 2,
        x_scales="row" if scheme.dynamic else None,
        promotes=scheme.dynamic,
        crowded=tile.scales > 1 and converts_scales,
    )

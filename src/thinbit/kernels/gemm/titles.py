"""The kernels in words, for summaries and reports. Plans store their names, which docs/kernels.md explains."""

import re

from thinbit.kernels.gemm.registry import Route

TITLES = {
    "simd_int8": "CPU int8 dot products",
    "simd_int16": "CPU int16 dot products",
    "simd_int8_groups": "CPU int8 dot products on rounded inputs",
    "simd_float32": "CPU float32 dot products",
    "simd_bfloat16": "CPU bfloat16 dot products",
    "simd_grouped": "CPU grouped GEMM",
    "simd_grouped_int8": "CPU grouped GEMM on rounded inputs",
    "cpu_int8": "PyTorch's int8 weight-only GEMM",
    "cpu_int8_dynamic": "PyTorch's int8 GEMM",
    "cpu_int4": "PyTorch's int4 weight-only GEMM",
    "hopper_grouped": "H100 grouped GEMM",
    "hopper_weight_only": "H100 weight-only GEMM",
    "hopper_8bit": "H100 8-bit GEMM",
    "hopper_int4_fp8": "H100 int4 x FP8 GEMM",
    "hopper_rounded": "H100 16-bit GEMM on rounded inputs",
    "hopper_widen": "dequantizing, then cuBLAS",
    "portable_grouped": "portable grouped GEMM",
    "portable_weight_only": "portable weight-only GEMM",
    "portable_8bit": "portable 8-bit GEMM",
    "portable_rounded": "portable 16-bit GEMM on rounded inputs",
    "portable_widen": "dequantizing, then cuBLAS",
    "portable_8bit_widen": "dequantizing both sides, then cuBLAS",
    "triton_gemv": "Triton GEMV",
    "triton_few_rows": "Triton weight-only GEMM",
    "triton_dynamic": "Triton 8-bit GEMM",
    "scaled_mm": "PyTorch's FP8 GEMM",
    "decoded": "dequantizing, then PyTorch's GEMM",
    "reference": "the slow reference",
    "torch": "PyTorch's float GEMM",
}


def title(name: str) -> str:
    """A kernel's variants share its title. One that only an earlier version had keeps its name."""
    return TITLES.get(re.sub(r"_(\d|no_fp8)$", "", name), name)


def in_words(route: Route) -> str:
    limits = [(limit, title(name)) for limit, name in route]
    steps = [step for step, after in zip(limits, [*limits[1:], (None, "")], strict=False) if step[1] != after[1]]
    phrases = [f"{words} up to {limit} row{'s' * (limit != 1)}" if limit else words for limit, words in steps]
    return "; then ".join(phrases)

"""Compiles each Triton kernel without a GPU, with the constants that its `bind` chooses."""

import re
import subprocess
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.tools.tensor_descriptor import TensorDescriptor

from thinbit.formats.elements import E2M1, UINT4
from thinbit.formats.encoded import part_types
from thinbit.formats.schemes import parse
from thinbit.kernels.gemm import registry
from thinbit.kernels.gemm.kernel import Problem
from thinbit.kernels.gemm.triton.common import Launcher

POINTERS = {
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
    torch.bool: "*u1",
    torch.uint8: "*u8",
    torch.int32: "*i32",
    torch.int64: "*i64",
}
SHARED_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}


def miscompiled_bytes(ptx):
    """ptxas 12 loses a pair of fp8 codes that is both taken apart and packed into a word."""
    pairs = set(re.findall(r"cvt\.rn\.satfinite\.e\dm\dx2\.f32\s+(%rs\d+)", ptx))
    taken_apart = set(re.findall(r"shr\.u16\s+%rs\d+, (%rs\d+)", ptx))
    packed = set(re.findall(r"%rs\d+", "".join(re.findall(r"mov\.b32\s+%r\d+, \{.*\}", ptx))))
    return pairs & taken_apart & packed


def compile_instead(capability, launcher, grid, *arguments):
    kernel, given = launcher.kernel, dict(zip(launcher.kernel.arg_names, arguments, strict=False))
    constants = {name: value for name, value in launcher.constants.items() if name in kernel.arg_names}
    options = {name: value for name, value in launcher.constants.items() if name not in constants}
    constants |= {name: None for name, value in given.items() if value is None}
    pointers = {name: POINTERS[value.dtype] for name, value in given.items() if isinstance(value, torch.Tensor)}
    described = {name: value for name, value in given.items() if isinstance(value, TensorDescriptor)}
    kinds = pointers | {name: f"tensordesc<fp8e4nv{value.block_shape}>" for name, value in described.items()}
    kinds |= {name: "fp32" for name, value in given.items() if isinstance(value, float)}
    signature = {name: "constexpr" if name in constants else kinds.get(name, "i32") for name in kernel.arg_names}
    hints = {(kernel.arg_names.index(name),): [["tt.divisibility", 16]] for name in pointers}
    compiled = triton.compile(
        ASTSource(kernel, signature, constants, hints), GPUTarget("cuda", capability, 32), options
    )
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    spills = re.search(r"STACK:(\d+)", usage)[1] != "0"
    widest_heads = constants.get("BLOCK_D") == 512  # tiles that do not spill were measured at a third of the speed
    assert capability < 90 or not spills or widest_heads, f"{kernel} spills with {launcher.constants}: {usage}"
    assert compiled.metadata.shared <= SHARED_BYTES[capability], (kernel, launcher.constants, compiled.metadata.shared)
    assert not miscompiled_bytes(compiled.asm["ptx"]), f"ptxas 12 would miscompile {kernel} with {launcher.constants}"
    print(kernel.__name__)


def check(kernel, scheme, rows, dtype=torch.bfloat16, shape=(4096, 4096)):
    scheme = parse(scheme)
    parts = [torch.empty(size, dtype=kind, device="meta") for size, kind in part_types(scheme.weights, shape).values()]
    run = registry.KERNELS[kernel].bind(Problem(scheme, shape, dtype, torch.device("meta")))
    run(
        torch.empty(rows, shape[1], dtype=dtype, device="meta"),
        parts,
        torch.empty(shape[0], dtype=dtype, device="meta"),
    )


def rounding(capability):
    from thinbit.kernels.quantize import gptq_triton as tile

    values, kept = torch.empty(0), torch.empty(0, dtype=torch.bool)
    for element, zero, mask in ((UINT4, values, None), (E2M1, None, kept)):
        launcher = Launcher(tile.quantize_tile, **tile.constants(element), num_warps=1)
        compile_instead(capability, launcher, None, *[values] * 5, zero, mask, 1, 1, 1)


def main(capability):
    Launcher.__call__ = lambda *arguments: compile_instead(capability, *arguments)
    for scheme in ("int8", "fp8") if capability >= 89 else ("int8",):
        check("triton_gemv", scheme, 1)
        for rows in (16, 64):
            check("triton_few_rows", scheme, rows)
        for rows in (16, 64, 256, 4096):
            check("triton_dynamic", f"{scheme}+{scheme}", rows)
    rounding(capability)
    if capability < 89:
        return
    check("triton_few_rows", "fp8_e5m2", 16, torch.float32, (37, 100))
    check("triton_dynamic", "fp8:tensor+fp8_e5m2:tensor:acc32", 16, torch.float16, (37, 100))


def training(capability):
    """Every kernel of a step of llama-500m, in each kind of recipe."""
    from thinbit.kernels.attention import training as attention
    from thinbit.kernels.attention.training_reference import Heads
    from thinbit.kernels.elementwise import training as elementwise
    from thinbit.kernels.elementwise import training_adamw
    from thinbit.kernels.elementwise.training_reference import AdamWStep, HeadNorms, Moments, Quantizing
    from thinbit.kernels.gemm.lora import training as lora
    from thinbit.kernels.gemm.lora.training_reference import Dropout
    from thinbit.kernels.gemm.triton.training_gated import gated_product
    from thinbit.kernels.quantize import training as quantizer
    from thinbit.kernels.quantize.training_operands import AmaxHistory, allocate, format_of
    from thinbit.train.recipes import RECIPES

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    def quantize(prologue, inputs, name, save=False, seed=None):
        result = allocate(prologue, inputs, format_of(name), rowwise=True, columnwise=True, save=save)
        quantizer.quantize(prologue, inputs, format_of(name), result, seed, AmaxHistory())
        return result

    Launcher.__call__ = lambda *arguments: compile_instead(capability, *arguments)
    hidden, narrow, norm_weight = (
        empty(512, 1280, dtype=torch.float32),
        empty(512, 1280),
        empty(1280, dtype=torch.float32),
    )
    for recipe in (RECIPES[name] for name in ("fp8", "fp8:row", "mxfp4")):
        seed, gate_up = None if recipe.is_fp8 else empty(1, dtype=torch.int64), empty(512, 7168)
        saved = quantize("swiglu", [gate_up], recipe.values, recipe.is_fp8).saved
        quantize(
            "swiglu_backward", [empty(512, 3584), *(saved if recipe.is_fp8 else [gate_up])], recipe.gradients, seed=seed
        )
        if capability >= 90:
            quantize("norm_weight", [narrow, norm_weight], recipe.values)
            quantize("none", [hidden], recipe.gradients)
    codes = empty(512, 1280, dtype=torch.uint8)
    quantize("stack", [hidden, hidden], "fp8:tensor")
    quantizer.transpose([codes, codes], (norm_weight, norm_weight), empty(1280, 1024, dtype=torch.uint8))
    format = format_of("fp8:tensor")
    out = allocate("none", [narrow], format, rowwise=True, columnwise=True, save=False)
    into = Quantizing(format, out, None, AmaxHistory())
    elementwise.rms_norm(hidden, [narrow], (hidden, narrow, norm_weight), 1e-5, norm_weight, into)
    elementwise.rms_norm_backward((narrow, narrow, norm_weight, norm_weight), hidden, (hidden, norm_weight), into)
    qkv, parts = empty(512, 1792), [narrow, empty(512, 256), empty(512, 256)]
    norms = HeadNorms([norm_weight] * 2, 1e-6, qkv, empty(2, 128, dtype=torch.float32))
    elementwise.rope(qkv, parts, *[hidden[:, :64]] * 2, backward=False)
    elementwise.rope(qkv, parts, *[hidden[:, :128]] * 2, norms, backward=True)
    elementwise.cross_entropy(empty(512, 32000), empty(512, dtype=torch.int64), norm_weight, codes, -100, 0.0, 1024.0)
    training_adamw.adamw([Moments(hidden, hidden, narrow, narrow, 0)], AdamWStep(*[0.5] * 6))
    dropout, low_rank = Dropout(0.1, empty(1, dtype=torch.int64)), empty(512, 16, dtype=torch.float32)
    small = empty(1280, 16, dtype=torch.float32)
    lora.shrink(out.rowwise, small, 2.0, dropout, low_rank, over_rows=False)
    lora.shrink(out.rowwise, low_rank, 1.0, dropout, small, over_rows=True)
    lora.expand(low_rank, small, dropout, narrow, narrow)
    if capability >= 90:
        weight = allocate("none", [empty(7168, 1280)], format, rowwise=True, columnwise=False, save=False).rowwise
        results = allocate("swiglu", [gate_up], format, rowwise=True, columnwise=True, save=True)
        gated_product(out.rowwise, weight, 512, "swiglu", format, results, AmaxHistory())
    for length in (256, 250) if capability >= 90 else ():
        inputs = (empty(2 * length, 1792), *[hidden[:length, :64]] * 2, Heads(20, 4, length, 0.125))
        attention.attention(*inputs, narrow, norm_weight)
        attention.attention_backward(*inputs, narrow, norm_weight, narrow)


def prefill(capability):
    from thinbit.kernels.attention import delta_rule, delta_rule_chunked, paged_prefill, prefill
    from thinbit.kernels.attention.decoder import Heads
    from thinbit.kernels.attention.paging import Parts
    from thinbit.kernels.gemm.triton import grouped

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    Launcher.__call__ = lambda *arguments: compile_instead(capability, *arguments)
    prefill.has_large_shared_memory = delta_rule_chunked.has_large_shared_memory = lambda _: capability != 89
    indices, floats = empty(2, dtype=torch.int32), empty(2, dtype=torch.float32)
    for size, sinks, cap in ((64, empty(8), 0.0), (128, None, 0.0), (256, None, 50.0), (512, None, 0.0)):
        prefill.attend(*[empty(99, 8, size)] * 3, indices, 128 if size < 512 else None, sinks, scale=0.1, soft_cap=cap)
    paged_prefill.has_large_shared_memory = prefill.has_large_shared_memory
    for size, scales, sinks, cap in ((128, None, None, 0.0), (256, floats, empty(8), 50.0), (512, None, None, 0.0)):
        heads = Heads(count=8, kv_count=2, size=size, rotary_size=size, scale=0.1, dtype=torch.bfloat16, soft_cap=cap)
        cache, x = empty(2, 8, dtype=torch.bfloat16 if scales is None else torch.uint8), empty(99, 8, size)
        tensors = (cache, scales if scales is None else empty(2, 8, dtype=torch.float32), x, x if cap else None)
        paged_prefill.attend(heads, *tensors, Parts(indices, indices), x, window=None, sinks=sinks)
    layer = delta_rule.Layer(empty(1), floats, empty(8192), *[empty(32)] * 3, 1e-6)
    delta_rule_chunked.prefill(delta_rule.Sizes(16, 32, 128, 128, 4), layer, empty(99, 12352), *[indices] * 3)
    grouped.sorted_rows = lambda *_: (indices, indices)
    for rows, weights in ((8, empty(32, 1536, 2048)), (4096, empty(32, 2048, 2880).mT)):
        grouped.gemm(empty(rows, 2048), weights, empty(rows))

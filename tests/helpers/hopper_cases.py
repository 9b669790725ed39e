"""The schemes that the H100 kernels run, and a small run of them all for compute-sanitizer."""

import os
import re

import torch
from support import quantized_linear

import thinbit
from thinbit.formats.schemes import parse
from thinbit.kernels.gemm.kernel import Operand, Problem, Weight
from thinbit.kernels.gemm.sm90.config import Config, Tiling
from thinbit.kernels.gemm.sm90.launch import Gemm
from thinbit.kernels.gemm.sm90.tilings import PING_PONG
from thinbit.measure import cards

KERNEL_OF = {
    scheme: kernel
    for kernel, schemes in {
        "hopper_weight_only": "int8 int8:tensor int8:g32 fp8 fp8_e5m2 fp8:block fp8:g64 int4:g128 int4:g32 "
        "int4:g128:f32 int4:g32:sym:f32 int4:g64:sym int4:row mxfp8 mxfp8_e5m2 mxfp6 mxfp6_e3m2 mxfp4 nvfp4",
        "hopper_8bit": "int8+int8 int8:tensor+int8:tensor int8:g128+int8:g128 fp8+fp8 fp8+fp8:fast fp8+fp8:acc32 "
        "fp8:tensor+fp8:tensor fp8_e5m2+fp8 fp8+fp8_e5m2 fp8:block+fp8:block fp8:block+fp8:block:acc32 "
        "fp8:2of4+fp8 fp8:2of4+fp8:fast int8:2of4+int8",
        "hopper_int4_fp8": "int4:g128+fp8 int4:g32:sym+fp8 int4:g64+fp8:tensor",
        "hopper_rounded": "mxfp4+fp8 nvfp4+fp8 mxfp8+mxfp8 mxfp4+mxfp4 nvfp4+nvfp4 int4:g128+int8",
    }.items()
    for scheme in schemes.split()
}
NATIVE = [scheme for scheme, kernel in KERNEL_OF.items() if kernel != "hopper_rounded"]
TALL_TILINGS = [
    ("int4:g128", Tiling(152, 2, 1, multicast=2, stream_k=True)),
    ("fp8:block+fp8:block", Tiling(256, 2, 1, multicast=2, stream_k=True)),
    ("fp8:block+fp8:block", Tiling(192, 3, 1, multicast=2)),
    ("fp8+fp8", Tiling(128, 2, 2, stream_k=True)),
    ("fp8", Tiling(256, 2, 1, multicast=2, stream_k=True)),
    ("fp8+fp8:fast", PING_PONG),
    ("int8+int8", PING_PONG),
    ("int8", Tiling(248, 2, 1, split_k=2)),
    ("fp8+fp8:acc32", Tiling(192, 3, 1, multicast=2)),
    ("int8+int8", Tiling(256, 2, 1, multicast=2, stream_k=True)),
    ("mxfp6", Tiling(88, 3, 1, split_k=3)),
]
"""Each mainloop that the cost model tiles, and each way of sharing out K."""
CAST_FORMATS = [
    *("mxfp8", "mxfp8_e5m2", "mxfp6", "mxfp6_e3m2", "mxfp4", "mxfp8:ceil", "mxfp6:ceil", "mxfp4:ceil", "nvfp4"),
    *("fp8", "fp8_e5m2", "fp8:tensor", "fp8:g128", "int8", "int8:tensor", "int8:g32"),
]


def card():
    return cards.capability(torch.device("cuda", 0))


def on_hopper():
    return card() == cards.HOPPER


def skip_without_fp8(needs):
    if "fp8" in needs and card() < (8, 9):
        import pytest

        pytest.skip("needs FP8 instructions")


def on_this_card(kernel, scheme="int8"):
    """What takes the place of an H100 kernel."""
    if on_hopper():
        return kernel
    if card() < (8, 9) and re.search(r"\+(mx)?fp8", scheme):
        if "2of4" in scheme:
            return "reference"
        return "portable_grouped_no_fp8" if "grouped" in kernel else "portable_weight_only_no_fp8"
    return kernel.replace("hopper", "portable").replace("int4_fp8", "rounded")


def precision(scheme, dtype):
    """Hopper's FP8 accumulator keeps about 14 bits of its largest term."""
    return max(torch.finfo(dtype).eps, 1e-5, (2**-8 if "fast" in scheme else 2**-10) if "+fp8" in scheme else 0)


def problem_of(scheme, shape=(4096, 4096), dtype=torch.bfloat16):
    return Problem(parse(scheme), shape, dtype, torch.device("cuda", 0))


def some(cases, step, start=0):
    """Every `step`-th case, since a compilation takes about a second. `make test-kernels` takes them all."""
    cases = list(cases)
    return cases if os.environ.get("THINBIT_ALL_KERNELS") else cases[start % min(step, len(cases)) :: step]


def assert_compiles(source, architecture="sm_90a"):
    from thinbit.kernels.jit import compiler

    report = compiler.build(source.text, architecture)[1]
    assert " 0 bytes stack frame, 0 bytes spill stores" in report, source.text + report
    assert not re.search("serialized|warning|ignored", report), source.text + report


def _without_graphs_or_cublas():
    """A graph cannot be captured while every tensor has an allocation of its own.

    And racecheck faults on Hopper GEMMs that its filter leaves out, even if it checks no kernel.
    """
    from thinbit.llm import backend

    backend.Backend.replay = lambda self, graph, call: call()
    torch.nn.functional.linear = lambda x, weight, bias=None: (x[..., None, :] * weight).sum(-1)


def run_decoding():
    from families import build, random_prompts

    _without_graphs_or_cublas()
    for scheme, lengths, kv_cache in (
        ("int4", (300,), "float"),
        ("fp8+fp8", (3, 40), "fp8"),
        ("float", [2] * 17, "float"),
    ):
        model = build("smollm2", num_hidden_layers=1, intermediate_size=1152).to("cuda", torch.bfloat16)
        thinbit.quantize(model, scheme)
        generator = thinbit.Generator(model, kv_cache=kv_cache)
        generator.generate(random_prompts(*lengths), 2, temperature=1.0, top_k=9, top_p=0.9)


def run_families():
    """Only decoding steps, since Triton's prefill kernels are such GEMMs too."""
    from families import build

    from thinbit.llm.runner import Runner

    def from_zeros(self, prompts):
        cache = self.backend.cache
        for layer in (*cache.attention.values(), *cache.delta.values()):
            [tensor.zero_() for tensor in layer if tensor is not None]
        self.backend.sample(self.step)

    _without_graphs_or_cublas()
    Runner._prefill = from_zeros
    for family, scheme, rows in (("qwen3_5_moe", "int4:g32", 2), ("gpt_oss", "mxfp4", 1), ("gemma4_moe", "fp8", 1)):
        model = build(family, hidden_size=1152).to("cuda", torch.bfloat16)
        thinbit.quantize(model, scheme)
        thinbit.Generator(model).generate([[1] * 20] * rows, 2)
    # Wide enough for the GEMV, which takes the post-norms as its prologue.
    model = build("gemma2", hidden_size=1096, intermediate_size=1152).to("cuda", torch.bfloat16)
    thinbit.quantize(model, "int4:g32")
    thinbit.Generator(model).generate([[1] * 20], 2)


def run_small():
    for scheme in ("int4:g128", "mxfp6", "fp8+fp8", "fp8:block+fp8:block", "fp8:2of4+fp8", "int4:g128+fp8"):
        for outputs in (200, 37):
            kernel = on_this_card(KERNEL_OF[scheme], scheme)  # other cards would leave many rows to cuBLAS
            _, layer = quantized_linear(1152, outputs, scheme, torch.bfloat16, kernel=kernel, device="cuda")
            for rows in (3, 70, 300, 2100):
                layer(torch.randn(rows, 1152, device="cuda", dtype=torch.bfloat16))
    if on_hopper():
        run_tall()
        _, layer = quantized_linear(2184, 1993, "int4:g128", torch.bfloat16, device="cuda")
        for rows in (1, 5, 13):
            layer(torch.randn(rows, 2184, device="cuda", dtype=torch.bfloat16))
    _, layer = quantized_linear(200, 37, "int4:g32", torch.bfloat16, kernel=on_this_card("hopper_widen"), device="cuda")
    layer(torch.randn(3, 200, device="cuda", dtype=torch.bfloat16))
    for name in ("mxfp6", "mxfp4", "nvfp4", "int8"):
        thinbit.encode(torch.randn(7, 96, device="cuda"), name).decode()
    torch.cuda.synchronize()


def run_portable():
    """Each way in which the portable GEMM's warps and blocks meet, on any card."""
    from thinbit.kernels.gemm.kernel import CANONICAL, Operand, Weight
    from thinbit.kernels.gemm.portable.config import Config, Tiling
    from thinbit.kernels.gemm.portable.launch import Gemm
    from thinbit.kernels.gemm.sm90.epilogues import NORM, RESIDUAL, squares_for
    from thinbit.kernels.gemm.sm90.layout import TILED

    for scheme, tiling, options in (
        ("int4:g32", Tiling(1, 1, 2, slices=2, stages=2), {"epilogue": RESIDUAL}),
        ("mxfp6", Tiling(16, 2, 2, slices=2, parts=2, stages=2), {"epilogue": NORM, "splits": 2}),
        ("fp8", Tiling(64, 2, 3, parts=4), {"splits": 3}),
        ("int8:g128+int8:g128", Tiling(128, 4, 2, warps_m=2), {}),
        ("int8:2of4+int8", Tiling(4, 2, 1, slices=4), {}),
        ("int4", Tiling(32, 4, 2), {"experts": 1}),
    ):
        problem, rows = problem_of(scheme, (136, 1152)), max(1, tiling.block_m - 1)
        problem = Problem(problem.scheme, problem.shape, problem.dtype, problem.device, options.get("experts", 0))
        _, layer = quantized_linear(1152, 136, scheme, torch.bfloat16)
        parts = [part.cuda() for part in (CANONICAL if "+" in scheme else TILED).pack(layer.encoded())]
        gemm = Gemm(problem, Config(problem.scheme, problem.dtype, (8, 9), tiling, **options))
        x, y = (torch.randn(rows, size).bfloat16().cuda() for size in (1152, 136))
        weight, fields = Weight(136, parts, layer.bias.cuda()), {}
        if options.get("epilogue") is RESIDUAL:
            fields = {"norm_weight": weight.bias, "weighted": y.clone(), "squares": squares_for(y)}
            fields |= {"factor": 1.0, "norm_offset": 0.0}
        if problem.experts:
            gemm.grouped(x, weight, (torch.arange(rows) % 2).cuda(), y)
        else:
            gemm(Operand(x, squares=squares_for(x).fill_(1)), [weight], y, **fields)
    torch.cuda.synchronize()


def run_tall():
    """Stream-K, ping-pong and a borrowed stage over several tiles a block, and a layer's epilogues above 32 rows."""
    from thinbit.kernels.elementwise.activation import Activation
    from thinbit.llm import fused_layers
    from thinbit.llm.forward import Residual
    from thinbit.models.decoder import RMSNorm

    like = {"device": "cuda", "dtype": torch.bfloat16}
    for scheme, tiling in TALL_TILINGS[:6]:
        _, layer = quantized_linear(512, 4424, scheme, torch.bfloat16, device="cuda")
        gemm, weight = Gemm(Config(problem_of(scheme, (4424, 512)), tiling)), Weight(4424, layer.stored_parts(), None)
        gemm(Operand(torch.randn(850, 512, **like)), [weight], torch.empty(850, 4424, **like))
    for scheme, rows in (("int4", 50), ("fp8:block+fp8:block", 150)):
        _, layer = quantized_linear(256, 256, scheme, torch.bfloat16, device="cuda")
        x, hidden = torch.randn(2, rows, 256, **like)
        normed = fused_layers.add_linear(layer, x, Residual(hidden, RMSNorm(weight=x[0], epsilon=0.1)))
        fused_layers.gate_up([layer, layer], Activation(), normed)


def run_experts():
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    layer = Qwen3MoeExperts(Qwen3MoeConfig(hidden_size=656, moe_intermediate_size=80, num_experts=5))
    for weight in layer.parameters():
        torch.nn.init.normal_(weight, std=0.02)
    thinbit.quantize(layer.bfloat16(), "int4:g32")
    layer.cuda()
    for tokens in (1, 7, 20, 150):
        shares, chosen = torch.rand(tokens, 6, device="cuda").topk(2)
        layer(torch.randn(tokens, 656, device="cuda", dtype=torch.bfloat16), chosen, shares)
    torch.cuda.synchronize()


def run_eight_bit():
    from thinbit.formats.encoding import encode_weight
    from thinbit.kernels.attention.diffusion_fp8 import attend_fp8
    from thinbit.kernels.elementwise.activation import Activation
    from thinbit.nn.experts import QuantStack, gated
    from thinbit.nn.layers import Stored

    for head in (72, 64, 128):
        q, k, v = torch.randn(2, 1100, 6 * head, device="cuda", dtype=torch.bfloat16).chunk(3, -1)
        attend_fp8(q[:, :301], k, v, 2, torch.tensor([1100, 77], device="cuda", dtype=torch.int32))
    for name, hidden, inner in (("fp8+fp8", 656, 192), ("fp8:block+fp8:block", 640, 128)):
        scheme, stacks = parse(name), (QuantStack(), QuantStack())
        for stack, shape in zip(stacks, ((2 * inner, hidden), (hidden, inner)), strict=True):
            weight = encode_weight(torch.randn(5, *shape, device="cuda"), scheme.weights)
            stack.hold(Stored.of(weight, scheme, torch.bfloat16, ()), torch.bfloat16, owner=True)
        for tokens in (40, 1100):
            x = torch.randn(tokens, hidden, device="cuda", dtype=torch.bfloat16)
            gated(*stacks, Activation(), x, torch.randint(6, (2 * tokens,), device="cuda"))
    torch.cuda.synchronize()


def run_denoising():
    from thinbit.diffusion.attention import Heads, _in_own_kernel
    from thinbit.diffusion.layers import Layers
    from thinbit.diffusion.stream import Stream, weight_bound_of
    from thinbit.kernels.elementwise import diffusion as rows
    from thinbit.kernels.elementwise.diffusion_reference import Norm
    from thinbit.kernels.gemm.sm90.epilogues import GELU_FP8

    torch.set_grad_enabled(False)
    for width, heads in ((144, 2), (128, 1)):
        shapes = (width, 3 * width), (width, 208), (width + 208, width)
        qkv, up, down = (
            Layers(quantized_linear(*shape, "fp8+fp8", torch.bfloat16, device="cuda")[1]) for shape in shapes
        )
        x, (shift, scale, gate) = (
            torch.randn(size, device="cuda", dtype=torch.bfloat16) for size in ((2, 601, width), (3, 2, width))
        )
        stream = Stream(x, rows, 1)
        normed, bound = stream.read(Norm(shift, scale, 1e-6), qkv, up, weights=weight_bound_of(rows, [qkv, up], down))
        ready = Heads(_in_own_kernel, (*qkv(normed)[0].chunk(3, -1), heads, None))
        assert up.with_epilogue(GELU_FP8, normed)
        stream.add(down, stream.operand(down, bound, ready, (up, normed)), gate)
        assert stream.change is None
    torch.cuda.synchronize()

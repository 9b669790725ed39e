"""The CPU's own GEMMs and sampler, element by element, on each instruction set."""

import pytest
import torch
from cpu_cases import needs_compiler, on_every_isa, threads
from rounding_cases import check_tile
from sampling_cases import SETTINGS, assert_follows, transformers_probabilities

from thinbit.formats.encoding import encode, encode_activations
from thinbit.formats.schemes import parse
from thinbit.formats.stacked import Stacked
from thinbit.kernels.gemm import registry
from thinbit.kernels.gemm.cpu.launch import Output, add_float_gemm
from thinbit.kernels.gemm.cpu.panels import PANELS
from thinbit.kernels.gemm.kernel import Problem
from thinbit.kernels.jit.program import Program
from thinbit.kernels.sampling.cpu import Sampler
from thinbit.llm.sampling import NOT_FINITE, Sampling
from thinbit.nn.ops import Header

pytestmark = needs_compiler
CPU = torch.device("cpu")
SCHEMES = [
    *("int8", "int8:g32+fp8", "int8+int8", "int8:block+int8:tensor", "int4:g32", "int4:row+int8:g64", "int5:g64+fp8"),
    *("mxfp4+mxfp4:floor", "nvfp4+int8", "fp8", "fp8:block+fp8:block", "mxfp6_e3m2+mxfp8"),
]
SHAPES = [(1, 1, 1), (2, 31, 33), (3, 64, 160), (5, 33, 1291), (9, 130, 100), (70, 97, 2100)]


def own_kernels(problem):
    return [each for each in registry.able(problem) if each.layout == PANELS and each.grouped == bool(problem.experts)]


def outlying(rows, columns):
    return torch.randn(rows, columns) * torch.randn(columns).mul(1.5).exp() * torch.randn(rows, 1).mul(3).exp()


def assert_within_rounding(y, x, weight, bias, kernel, scheme):
    """The bound for each element is what the kernel's stated rounding could add up to."""
    x = (encode_activations(x, scheme.activations).decode() if scheme.dynamic else x).double()
    steps, group = (127, 32) if "int8, in groups" in (kernel.rounding or "") else (32512, 256)
    amax = torch.cat([part.abs().amax(1, keepdim=True).expand_as(part) for part in x.split(group, 1)], 1)
    error = x.abs() * 2**-8 if "bfloat16" in kernel.name else amax / steps / 2 * bool(kernel.rounding)
    expected = x @ weight.double().T + bias
    bound = (error + amax * 1e-6) @ weight.double().abs().T + expected.abs() * torch.finfo(y.dtype).eps + 1e-7
    assert ((y - expected).abs() <= bound).all(), kernel.name


@pytest.mark.parametrize("name", SCHEMES)
@on_every_isa
def test_every_element_is_within_the_stated_rounding_and_no_thread_count_changes_a_bit(name):
    scheme = parse(name)
    for (rows, *shape), dtype in zip(SHAPES, [torch.float32, torch.bfloat16, torch.float32] * 2, strict=True):
        weight, problem = encode(outlying(*shape), str(scheme.weights)), Problem(scheme, tuple(shape), dtype, CPU)
        x, bias, parts = outlying(rows, shape[1]).to(dtype), torch.randn(shape[0], dtype=dtype), PANELS.pack(weight)
        assert own_kernels(problem)
        for kernel in own_kernels(problem):
            run = kernel.bind(problem)
            y = run(x, parts, bias)
            assert_within_rounding(y, x, weight.decode(), bias, kernel, scheme)
            for count in (1, 2, 7):
                with threads(count):
                    assert torch.equal(run(x.clone(), parts, bias), y)
            if scheme.activations.cover != "tensor":
                assert torch.equal(run(x[-1:], parts, bias), y[-1:])


@pytest.mark.parametrize("name", ["int4:g32", "nvfp4+int8", "fp8"])
@pytest.mark.parametrize(("tokens", "top_k"), [(1, 2), (150, 1), (40, 3)])
@on_every_isa
def test_each_row_gets_its_own_expert_and_an_unknown_id_gives_zeros(name, tokens, top_k):
    scheme, shape = parse(name), (45, 70)
    weights = [encode(outlying(*shape), str(scheme.weights)) for _ in range(5)]
    parts = Header(scheme, shape, (), PANELS.name, 5).pack(Stacked.of(5, weights))
    x, ids = outlying(tokens, 70), torch.tensor([3, 3, 3, 3, 0, 4, 5, -1, 2**40])[torch.randint(9, (tokens * top_k,))]
    problem = Problem(scheme, shape, x.dtype, CPU, 5)
    for kernel in own_kernels(problem):
        y = kernel.bind_grouped(problem)(x, parts, ids)
        assert not y[(ids < 0) | (ids > 4)].any()
        for expert in {*ids.tolist()} & {0, 3, 4}:
            own = x.repeat_interleave(top_k, 0)[ids == expert]
            assert_within_rounding(y[ids == expert], own, weights[expert].decode(), 0, kernel, scheme)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@on_every_isa
def test_float_weights_are_multiplied_in_place(dtype):
    for rows, outputs, inputs in SHAPES:
        weight, bias = torch.randn(outputs, inputs + 3).to(dtype)[:, 3:], torch.randn(outputs).to(dtype)
        x, y, program = torch.randn(rows, inputs), torch.ones(rows, outputs), Program()
        add_float_gemm(program, x, weight, Output(y, bias, factor=0.5, accumulates=True))
        program.run()
        torch.testing.assert_close(y.double(), 1 + x.double() @ weight.double().T / 2 + bias, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["int4:g32", "int4:block", "int5:tensor", "int8:g64", "nvfp4", "mxfp6", "fp8:tensor"])
@pytest.mark.parametrize("shape", [(1, 1), (203, 421), (700, 2048)])
def test_the_layout_gives_back_every_bit_and_any_rows(name, shape):
    weight = encode(outlying(*shape), name)
    parts = PANELS.pack(weight)
    back = PANELS.unpack(parts, weight.spec, shape)
    assert list(back.parts) == list(weight.parts) and all(map(torch.equal, back.parts.values(), weight.parts.values()))
    for rows in (torch.randint(shape[0], (9,)), torch.zeros(0, dtype=torch.int64)):
        assert torch.equal(PANELS.unpack(parts, weight.spec, shape, rows).decode(), weight.decode()[rows])


def sampled(logits, **settings):
    sampler, program = Sampler(*logits.shape), Program()
    sampler.logits.copy_(logits)
    sampler.start([0] * len(logits), **Sampling(**settings).settings())
    sampler.add_to(program)
    program.run()
    return sampler.sampled


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@on_every_isa
def test_tokens_follow_the_distribution_of_transformers(settings):
    logits = torch.randn(41) * 2
    assert_follows(sampled(logits.expand(10_000, -1), **settings), transformers_probabilities(logits, **settings))


@on_every_isa
def test_greedy_takes_the_first_largest_logit_and_equal_logits_share_a_fate():
    logits = torch.randn(200, 5003).round()
    assert torch.equal(sampled(logits).long(), logits.argmax(1))
    tied = torch.tensor([1.0, 3.0, 1.0, 0.0, 1.0]).expand(2000, -1)
    for settings in ({"top_k": 2}, {"top_p": 0.75}):
        assert set(sampled(tied, temperature=1.0, **settings).tolist()) == {0, 1, 2, 4}


@pytest.mark.parametrize("settings", [{}, {"temperature": 1.0, "top_k": 2, "top_p": 0.5}])
@on_every_isa
def test_a_row_that_is_not_finite_is_marked(settings):
    logits = torch.tensor([[0, torch.nan, 1], [0, torch.inf, 1], [-torch.inf, 30, 1]])
    assert sampled(logits, **settings).tolist() == [NOT_FINITE, NOT_FINITE, 1]


@on_every_isa
def test_gptqs_inner_loop_gives_the_errors_of_plain_torch():
    check_tile("cpu", in_c=True)
